"""The compiled core's collectives on torch's memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from commlayer.backend import DTYPES, Backend, BackendUnavailableError, ConfigError, Group, MismatchError, ReduceOp
from commlayer_shm import library
from commlayer_shm.segment import shared_file

if TYPE_CHECKING:
    from commlayer_shm._core import Channel

# The order of these three tuples must match the enums in kernels.h.
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_OPS = (ReduceOp.SUM, ReduceOp.PROD, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG)
_NUMBERS = _INTEGERS + _FLOATS


class Shm(Backend):
    interruptible = compares_calls = True
    binds = (*Backend.binds, "all_to_all")
    dtypes = DTYPES
    reductions = {op: _FLOATS if op is ReduceOp.AVG else _NUMBERS for op in _OPS}  # noqa: RUF012

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        core = library.load()
        if not group.one_host:
            raise BackendUnavailableError(
                "Backend 'shm' connects the ranks of one host, and this job has several hosts.",
                "choose a backend that crosses hosts: shm+gloo, shm+mpi, gloo, nccl, mpi, horovod or bagua",
            )
        if group.world_size > core.MAX_RANKS:
            raise ConfigError(f"Backend 'shm' takes {core.MAX_RANKS} ranks at most, not {group.world_size}. Use gloo.")
        self._every_rank: int = core.EVERY_RANK
        self._sending, self._receiving = ([threading.Lock() for _ in group.ranks] for _ in range(2))
        with shared_file(group, core.segment_bytes) as (fd, layout):
            self._channel: Channel = core.Channel(
                fd, group.rank, group.world_size, *layout, core.kernels()[0], self._check, MismatchError, ConfigError
            )

    @classmethod
    def probe(cls) -> str:
        return f"shared memory, with {library.load().kernels()[0]} reductions"

    def _check(self) -> None:
        if self.interruption is not None:
            raise self.interruption

    def broadcast(self, t: Tensor, src: int) -> None:
        self._channel.broadcast(self.signature, t.nbytes, src, t.data_ptr())

    def all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        self.reduce(t, self._every_rank, op)

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> None:
        self._channel.reduce(self.signature, *_codes(t, op), t.nbytes, dst, t.data_ptr())

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self._channel.all_gather(self.signature, out.data_ptr(), t.data_ptr(), [t.nbytes] * self.group.world_size)

    def all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> None:
        self._channel.all_gather(self.signature, out.data_ptr(), t.data_ptr(), _in_bytes(counts, t))

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self.reduce_scatter_uneven(out, t, [len(out)] * self.group.world_size, op)

    def reduce_scatter_uneven(self, out: Tensor, t: Tensor, counts: list[int], op: ReduceOp) -> None:
        self._channel.reduce_scatter(self.signature, *_codes(t, op), out.data_ptr(), t.data_ptr(), _in_bytes(counts, t))

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> None:
        self._bind_all_to_all(t, recv_counts, send_counts)(out, t)

    def _bind_all_to_all(self, like: Tensor, recv_counts: list[int], send_counts: list[int]) -> Callable[..., None]:
        channel, signature = self._channel, self.signature
        received, sent = _in_bytes(recv_counts, like), _in_bytes(send_counts, like)

        def all_to_all(out: Tensor, t: Tensor) -> None:
            try:
                channel.all_to_all(signature, out.data_ptr(), t.data_ptr(), received, sent)
            except BufferError:
                raise self._count_mismatch(recv_counts, send_counts) from None

        return all_to_all

    def _count_mismatch(self, recv_counts: list[int], send_counts: list[int]) -> MismatchError:
        """Exchange all counts, to name the wrong one. Every rank calls this, since all have seen the mismatch."""
        counts = torch.empty(self.group.world_size, 2, self.group.world_size, dtype=torch.int64, device="cpu")
        self.all_gather(counts, torch.tensor([recv_counts, send_counts], device="cpu"))
        expected, sent = counts[:, 0], counts[:, 1].T
        dst, src = (expected != sent).nonzero()[0].tolist()
        return MismatchError(
            f"all_to_all differs between ranks: rank {dst} expects {expected[dst, src]} elements from rank {src}, "
            f"which sends {sent[dst, src]}. Correct recv_splits, or leave it out."
        )

    def bind(self, primitive: str, *arguments: Any) -> Callable[..., None]:
        channel, signature, size = self._channel, self.signature, arguments[0].nbytes
        if primitive == "broadcast":
            src = arguments[1]
            return lambda t: channel.broadcast(signature, size, src, t.data_ptr())
        if primitive == "all_gather":
            sizes = [arguments[1].nbytes] * self.group.world_size
            return lambda out, t: channel.all_gather(signature, out.data_ptr(), t.data_ptr(), sizes)
        if primitive == "all_to_all":
            return self._bind_all_to_all(*arguments[1:])
        (dtype, op), everyone = _codes(arguments[0], arguments[-1]), self._every_rank
        if primitive == "all_reduce":
            return lambda t: channel.reduce(signature, dtype, op, size, everyone, t.data_ptr())
        sizes = [size] * self.group.world_size
        return lambda out, t: channel.reduce_scatter(signature, dtype, op, out.data_ptr(), t.data_ptr(), sizes)

    def send(self, t: Tensor, dst: int) -> None:
        envelope, channel = _envelope(t), self._channel
        with self._sending[dst]:
            channel.write(dst, envelope.ctypes.data, envelope.nbytes)
            channel.write(dst, t.data_ptr(), t.nbytes)

    def recv(self, t: Tensor, src: int) -> None:
        envelope, channel = _envelope(t), self._channel
        expected = envelope.tolist()
        with self._receiving[src]:
            channel.read(src, envelope.ctypes.data, envelope.nbytes)
            if envelope.tolist() != expected:
                raise MismatchError(
                    f"the buffer holds {len(t)} x {t.dtype}, but rank {self.group.ranks[src]} sent {envelope[1]} x "
                    f"{DTYPES[envelope[0]]}. Give both the same size and dtype."
                )
            channel.read(src, t.data_ptr(), t.nbytes)

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return type(self)(self.group.subgroup(ranks, name))

    def close(self) -> None:
        self.interruption = self.interruption or ConfigError("the communicator was closed meanwhile")
        del self._channel


def _codes(t: Tensor, op: ReduceOp) -> tuple[int, int]:
    return _NUMBERS.index(t.dtype), _OPS.index(op)


def _in_bytes(counts: list[int], t: Tensor) -> list[int]:
    width = t.element_size()
    return [count * width for count in counts]


def _envelope(t: Tensor) -> np.ndarray[Any, Any]:
    return np.array([DTYPES.index(t.dtype), len(t)], np.int64)
