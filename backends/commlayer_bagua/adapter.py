"""Bagua's collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import Backend, Engine, Group, ReduceOp, Replica
from commlayer_bagua import algorithms, library

_INTEGERS = (torch.uint8, torch.int64)
_NUMBERS = (*_INTEGERS, torch.float16, torch.float32)  # Bagua supports no other dtypes.


class Bagua(Backend):
    """Bagua's adapter.

    The core supplies send and recv. Bagua holds the GIL while a pair of ranks connects, so a ring would deadlock.
    """

    runs_on = ("cuda",)
    options = algorithms.OPTIONS
    algorithms = ("bytegrad", "decentralized")
    dtypes = _NUMBERS
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _NUMBERS,
        ReduceOp.PROD: _NUMBERS,
        ReduceOp.MAX: _INTEGERS,  # NCCL promises nothing about a NaN in max and min.
        ReduceOp.MIN: _INTEGERS,
    }

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._bagua = bagua = library.load()
        # Bagua numbers its ops differently from torch, and would silently misread torch's.
        ops = bagua.ReduceOp
        self._ops = {ReduceOp.SUM: ops.SUM, ReduceOp.PROD: ops.PRODUCT, ReduceOp.MAX: ops.MAX, ReduceOp.MIN: ops.MIN}
        self._comm = library.connect(group, range(group.world_size), "collectives")
        self._engines = count()

    @classmethod
    def probe(cls) -> str:
        library.load()
        import bagua

        return f"Bagua {bagua.__version__}"

    def reaches(self, device: torch.device) -> bool:
        return device == self.group.device

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with torch.cuda.device(self.group.device):  # Bagua orders its call after the current device's stream.
            function(*arguments, comm=self._comm)

    def broadcast(self, t: Tensor, src: int) -> None:
        self._call(self._bagua.broadcast, t, src)

    def all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        self._call(self._bagua.allreduce_inplace, t, self._ops[op])

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> None:
        self._call(self._bagua.reduce_inplace, t, dst, self._ops[op])

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self._call(self._bagua.allgather, t, out)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self._call(self._bagua.reduce_scatter, t, out, self._ops[op])

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> None:
        self._call(self._bagua.alltoall_v, *_pieces(t, send_counts), *_pieces(out, recv_counts))

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        bagua, comm, how = self._bagua, self._comm, self._ops[op or ReduceOp.SUM]
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: bagua.allreduce_inplace(t, how, comm=comm),
            "all_gather": lambda: bagua.allgather(t, out, comm=comm),
            "reduce_scatter": lambda: bagua.reduce_scatter(t, out, how, comm=comm),
            "broadcast": lambda: bagua.broadcast(t, 0, comm=comm),
            "reduce": lambda: bagua.reduce_inplace(t, 0, how, comm=comm),
            "all_to_all": lambda: bagua.alltoall(t, out, comm=comm),
        }
        return calls.get(collective)

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return type(self)(self.group.subgroup(ranks, name))

    def data_parallel(self, replica: Replica) -> Engine:
        from commlayer_bagua.engine import BaguaEngine  # This module imports Bagua, so it is loaded late.

        everyone = range(self.group.world_size)
        return BaguaEngine(self.group.subgroup(everyone, f"engine-{next(self._engines)}"), replica)


def _pieces(t: Tensor, counts: list[int]) -> tuple[Tensor, list[int], list[int]]:
    """Return a buffer, counts and offsets for alltoall_v. Bagua needs an address, so an empty tensor is replaced."""
    return t if len(t) else t.new_empty(1), counts, [0, *accumulate(counts[:-1])]
