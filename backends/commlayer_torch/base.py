"""What gloo and NCCL share: torch's interface to them."""

from __future__ import annotations

import contextlib
import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from commlayer.backend import Backend, CommError, CommTimeoutError, Group, PeerLostError, Pending, ReduceOp

_OPS = {
    ReduceOp.SUM: dist.ReduceOp.SUM,
    ReduceOp.AVG: dist.ReduceOp.AVG,
    ReduceOp.MAX: dist.ReduceOp.MAX,
    ReduceOp.MIN: dist.ReduceOp.MIN,
    ReduceOp.PROD: dist.ReduceOp.PRODUCT,
}


class TorchBackend(Backend):
    """The base of gloo's and NCCL's adapters. Each has a connection of its own, apart from torch's default group.

    On a shared connection, calls from the Communicator's thread and from DDP could interleave differently on each rank.
    """

    asynchronous = True
    #: The variable that tells the library which network interface to use.
    interface_variable: ClassVar[str]
    #: The fields that are set in the options of every call.
    call_options: ClassVar[Mapping[str, object]]

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        # The variable stays set until close(), for the groups that torch makes meanwhile.
        self._environment = contextlib.ExitStack()
        self._environment.enter_context(group.using_interface(self.interface_variable))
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

    @classmethod
    @functools.cache
    def _options(cls, kind: Any, op: ReduceOp | None = None, root: int | None = None) -> Any:
        """Fill in one of torch's option classes."""
        filled = kind()
        for name, value in cls.call_options.items():
            setattr(filled, name, value)
        if op is not None:
            filled.reduceOp = _OPS[op]
        if root is not None:
            filled.rootRank = root
        return filled

    def _pending(self, work: Pending) -> Pending:
        return work

    def broadcast(self, t: Tensor, src: int) -> Pending:
        return self._pending(self._library.broadcast([t], self._options(dist.BroadcastOptions, root=src)))

    def all_reduce(self, t: Tensor, op: ReduceOp) -> Pending:
        return self._pending(self._library.allreduce([t], self._options(dist.AllreduceOptions, op)))

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> Pending:
        chosen = self._options(dist.AllToAllOptions)
        return self._pending(self._library.alltoall_base(out, t, recv_counts, send_counts, chosen))

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        pieces = list(max(out, t, key=len).chunk(self.group.world_size)) if self.group.rank == 0 else None
        how = _OPS[op or ReduceOp.SUM]
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(t, how),
            "all_gather": lambda: gather(out, t),
            "reduce_scatter": lambda: scatter(out, t, how),
            "broadcast": lambda: dist.broadcast(t, 0),
            "reduce": lambda: dist.reduce(t, 0, how),
            "all_to_all": lambda: dist.all_to_all_single(out, t),
            "gather": lambda: dist.gather(t, pieces),
            "scatter": lambda: dist.scatter(out, pieces),
        }
        try:
            calls[collective]()
        except RuntimeError as error:  # What gloo lacks depends on the version of torch, and on the device.
            if re.search("support|implement", str(error)):
                return None
            raise
        return calls[collective]

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return type(self)(self.group.subgroup(ranks, name))

    def close(self) -> None:
        if self._library is not None:
            self._library.shutdown()
        self._library = None
        self._environment.close()
