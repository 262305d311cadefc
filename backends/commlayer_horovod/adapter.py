"""Horovod's collectives."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import (
    Backend,
    CommError,
    CommTimeoutError,
    Group,
    MismatchError,
    Option,
    PeerLostError,
    ReduceOp,
    UnsupportedError,
    one_of,
    word,
)
from commlayer_horovod import library

# Horovod refuses to reduce 8- and 16-bit integers. On its Gloo controller, the float16 sum of 1 and 15360 is 1.
_SUMMED = (torch.int32, torch.int64, torch.float32, torch.float64)
# Horovod's max and min drop a NaN, so they are used for integers only.
_COMPARED = (torch.int32, torch.int64)
# Horovod passes counts and offsets as C ints.
_MOST_ELEMENTS = 2**31 - 1
_SPINS = 2000
_yield_core = ctypes.CDLL(None).sched_yield  # Unlike os.sched_yield before Python 3.12, this releases the GIL.


def _milliseconds(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(word(value).removesuffix("ms"))) < math.inf:
            return number
    raise ValueError("expected a number of milliseconds, 0 or more")


def _pieces(t: Tensor) -> Sequence[Tensor]:
    return (t,) if t.numel() <= _MOST_ELEMENTS else t.split(2**30)


def _fit_in_ints(counts: list[int]) -> bool:
    return max(sum(counts[:-1]), counts[-1]) <= _MOST_ELEMENTS


class Horovod(Backend):
    """Horovod's adapter.

    The core supplies send, recv and subgroups, since Horovod has no messages and its process sets need all ranks. The
    adapter is not `asynchronous`, because Horovod runs pending calls in any order.
    """

    interruptible = True
    options = {  # noqa: RUF012
        "controller": Option("auto", one_of("auto", "mpi", "gloo")),
        "cycle_time_ms": Option(None, _milliseconds),
    }
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.float16, *_SUMMED)
    # Horovod's average truncates integers and overflows float16, so the core divides a sum instead.
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _SUMMED,
        ReduceOp.PROD: _SUMMED,
        ReduceOp.MAX: _COMPARED,
        ReduceOp.MIN: _COMPARED,
    }

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._hvd = hvd = library.load()
        self._everyone = hvd.global_process_set
        self._ops = {ReduceOp.SUM: hvd.Sum, ReduceOp.PROD: hvd.Product, ReduceOp.MAX: hvd.Max, ReduceOp.MIN: hvd.Min}
        # Horovod matches calls by name. Its automatic names would also count the user's own calls, which may differ by
        # rank.
        self._names = (f"commlayer.{group.name}.{number}" for number in itertools.count())
        self._session = contextlib.ExitStack()
        self._shutdown_seconds = group.timeout.total_seconds()
        self._session.enter_context(group.using_interface("NCCL_SOCKET_IFNAME"))  # NCCL connects at its first call.
        self._session.enter_context(library.running(hvd, group, lambda: self._shutdown_seconds))

    @classmethod
    def probe(cls) -> str:
        controllers = library.controllers(library.load())
        return f"Horovod {version('horovod')}, with controllers: {', '.join(controllers)}"

    @classmethod
    def needs_mpiexec(cls, options: Mapping[str, Any]) -> bool:
        return library.controller_for(options, under_mpiexec=True) == "mpi"

    @classmethod
    def classify(cls, error: Exception) -> type[CommError]:
        text = str(error).lower()
        if "mismatched" in text:
            return MismatchError
        if "timed out" in text:
            return CommTimeoutError
        return PeerLostError if "shut down" in text or "connection" in text else CommError

    def reaches(self, device: torch.device) -> bool:
        """Reach one kind of memory, since Horovod refuses a call with CPU tensors on some ranks only."""
        on_gpu = self.group.device.type == "cuda" and bool(self._hvd.nccl_built())
        return device == self.group.device if on_gpu else device.type == "cpu"

    def reduces(self, primitive: str, dtype: torch.dtype, op: ReduceOp) -> bool:
        return super().reduces(primitive, dtype, op) and (primitive != "reduce_scatter" or op is ReduceOp.SUM)

    def _finish(self, handle: int) -> None:
        """Wait for a call by polling. Horovod's own wait spins with no timeout, and blocks signals."""
        start, poll = time.monotonic(), self._hvd.mpi_lib.horovod_torch_poll
        # Keep this loop minimal, since it may share a core with Horovod's thread.
        for _ in itertools.repeat(None, _SPINS):
            if poll(handle):
                break
            _yield_core()
        while not poll(handle):
            if self.interruption is not None:
                raise self.interruption
            time.sleep(min((time.monotonic() - start) / 100, 0.01))
        self._hvd.synchronize(handle)

    # The gathers, reduce_scatter and all_to_all use private functions. The public ones allocate a result to be copied.

    def broadcast(self, t: Tensor, src: int) -> None:
        for piece in _pieces(t):
            self._finish(self._hvd.broadcast_async_(piece, src, next(self._names)))

    def all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        for piece in _pieces(t):
            self._finish(self._hvd.allreduce_async_(piece, name=next(self._names), op=self._ops[op]))

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self.all_gather_uneven(out, t, [t.numel()] * self.group.world_size)

    def all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> None:
        if out.numel() <= _MOST_ELEMENTS:
            self._finish(self._hvd._allgather_async(t, out, next(self._names), self._everyone))  # noqa: SLF001
            return
        for rank, part in enumerate(out.split(counts)):
            if part.numel():
                self.broadcast(part.copy_(t) if rank == self.group.rank else part, rank)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self._finish(self._hvd._reducescatter_async(t, out, next(self._names), self._ops[op], self._everyone, 1.0, 1.0))  # noqa: SLF001

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> None:
        if max(out.numel(), t.numel()) > _MOST_ELEMENTS and not all(map(_fit_in_ints, (recv_counts, send_counts))):
            raise UnsupportedError(
                "Horovod cannot exchange 2^31 elements or more. Divide the tensor among several calls"
            )
        arrived = torch.empty(len(recv_counts), dtype=torch.int32, device="cpu")
        self._finish(self._hvd._alltoall_async(t, send_counts, out, arrived, next(self._names), self._everyone))  # noqa: SLF001

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        hvd, how = self._hvd, self._ops[op or ReduceOp.SUM]
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: hvd.allreduce_(t, op=how),
            "all_gather": lambda: hvd.allgather(t),
            "broadcast": lambda: hvd.broadcast_(t, 0),
            "all_to_all": lambda: hvd.alltoall(t),
        }
        if op is ReduceOp.SUM:
            calls["reduce_scatter"] = lambda: hvd.reducescatter(t, op=how)
        return calls.get(collective)

    def close(self) -> None:
        """Shut down Horovod. That ends it on every rank, but only after the calls that this rank has finished."""
        self._session.close()

    def abort(self) -> None:
        self._shutdown_seconds = 2.0
        self.close()
