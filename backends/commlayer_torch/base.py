"""What gloo and NCCL share: torch's interface to them."""

from __future__ import annotations

import functools
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from commlayer.backend import (
    Backend,
    CommError,
    CommTimeoutError,
    Group,
    PeerLostError,
    Pending,
    ReduceOp,
    loopback_interface,
)

_OPS = {
    ReduceOp.SUM: dist.ReduceOp.SUM,
    ReduceOp.AVG: dist.ReduceOp.AVG,
    ReduceOp.MAX: dist.ReduceOp.MAX,
    ReduceOp.MIN: dist.ReduceOp.MIN,
    ReduceOp.PROD: dist.ReduceOp.PRODUCT,
}


@functools.cache
def options(kind: Any, op: ReduceOp | None = None, root: int | None = None) -> Any:
    """Fill in one of torch's option classes."""
    filled = kind()
    if op is not None:
        filled.reduceOp = _OPS[op]
    if root is not None:
        filled.rootRank = root
    return filled


class TorchBackend(Backend):
    """Has a connection of its own, apart from torch's default group.

    On a shared one, calls from the Communicator's thread and from DDP could interleave differently on each rank.
    """

    asynchronous = True
    #: The variable that tells the library which network interface to use.
    interface_variable: ClassVar[str]

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        # Left set until close(), for the groups that torch makes meanwhile.
        self._chose_interface = group.one_host and not os.environ.get(self.interface_variable)
        if self._chose_interface:
            os.environ[self.interface_variable] = loopback_interface()
        self._library = self._connect(dist.PrefixStore("library", group.store))

    @abstractmethod
    def _connect(self, store: dist.Store) -> Any: ...

    @classmethod
    def classify(cls, error: Exception) -> type[CommError]:
        text = str(error).lower()
        if "timed out" in text or "timeout" in text:
            return CommTimeoutError
        if re.search("connection (closed|reset)|broken pipe|remote process exited", text):
            return PeerLostError
        return CommError

    def broadcast(self, t: Tensor, src: int) -> Pending:
        work: Pending = self._library.broadcast([t], options(dist.BroadcastOptions, root=src))
        return work

    def all_reduce(self, t: Tensor, op: ReduceOp) -> Pending:
        work: Pending = self._library.allreduce([t], options(dist.AllreduceOptions, op))
        return work

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> Pending:
        work: Pending = self._library.alltoall_base(out, t, recv_counts, send_counts, options(dist.AllToAllOptions))
        return work

    def send(self, t: Tensor, dst: int) -> Pending:
        work: Pending = self._library.send([t], dst, 0)
        return work

    def recv(self, t: Tensor, src: int) -> Pending:
        work: Pending = self._library.recv([t], src, 0)
        return work

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return type(self)(self.group.subgroup(ranks, name))

    def close(self) -> None:
        if hasattr(self._library, "shutdown"):
            self._library.shutdown()
        self._library = None
        if self._chose_interface:
            os.environ.pop(self.interface_variable, None)
