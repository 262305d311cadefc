"""MPI's collectives on torch's memory."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import DTYPES, Backend, Group, LaunchError, Option, ReduceOp, boolean, word
from commlayer_mpi import library

# MPI has no portable half types. Open MPI's vector code saturates small integers, where torch wraps.
_SUMMED = (torch.int32, torch.int64, torch.float32, torch.float64)
# MPI's max and min of a NaN differ between ranks, so they are used for integers only.
_COMPARED = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TYPE_NAMES = {
    torch.uint8: "UINT8_T",
    torch.int8: "INT8_T",
    torch.int16: "INT16_T",
    torch.int32: "INT32_T",
    torch.int64: "INT64_T",
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
}
# A dtype that is only sent, and never reduced, can use any MPI type of the same width.
_CARRIERS = {1: "UINT8_T", 2: "INT16_T", 4: "INT32_T", 8: "INT64_T", 16: "C_DOUBLE_COMPLEX"}


def _auto_or_boolean(value: object) -> bool | None:
    return None if word(value) == "auto" else boolean(value)


def _offsets(counts: list[int]) -> list[int]:
    return [0, *accumulate(counts[:-1])]


class Mpi(Backend):
    """MPI's adapter. It uses blocking calls, since nonblocking ones make no progress while the caller computes."""

    options = {"cuda_aware": Option(None, _auto_or_boolean)}  # noqa: RUF012
    mpiexec_only = True
    binds = (*Backend.binds, "all_to_all")
    dtypes = DTYPES
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _SUMMED,
        ReduceOp.PROD: _SUMMED,
        ReduceOp.MAX: _COMPARED,
        ReduceOp.MIN: _COMPARED,
    }

    def __init__(self, group: Group, connected: Any = None) -> None:
        super().__init__(group)
        self._mpi = mpi = library.start()
        self._cuda_aware = library.takes_device_memory(mpi, group.options["cuda_aware"])
        self._comm = self._world() if connected is None else connected
        self._in_place = mpi.IN_PLACE
        self._memory_at = mpi.buffer.fromaddress
        self._types = {dtype: getattr(mpi, _TYPE_NAMES.get(dtype, _CARRIERS[dtype.itemsize])) for dtype in DTYPES}
        self._ops = {ReduceOp.SUM: mpi.SUM, ReduceOp.PROD: mpi.PROD, ReduceOp.MAX: mpi.MAX, ReduceOp.MIN: mpi.MIN}

    def _world(self) -> Any:
        """Return a private copy of the world, so that the user's own MPI messages cannot mix with ours."""
        world, group = self._mpi.COMM_WORLD, self.group
        if group.world_size == 1:
            return self._mpi.COMM_SELF.Dup()
        if world.Get_size() != group.world_size:
            raise LaunchError(
                f"The launcher started {group.world_size} ranks, but MPI's world has {world.Get_size()} on rank "
                f"{group.rank}. Start the job with commlayer run -n {group.world_size} --backend mpi, or with the "
                f"mpiexec of {self._mpi.get_vendor()[0]}, or with srun --mpi=pmi2."
            )
        return world.Split(0, group.rank)

    @classmethod
    def probe(cls) -> str:
        return library.describe()

    @classmethod
    def needs_mpiexec(cls, options: Mapping[str, Any]) -> bool:
        return True

    def reaches(self, device: torch.device) -> bool:
        return device.type == "cpu" or (self._cuda_aware and device == self.group.device)

    def _buffer(self, t: Tensor) -> tuple[Any, Any]:
        """Describe a tensor by its address. mpi4py takes longer to inspect a tensor than a small call lasts."""
        if t.is_cuda:
            torch.cuda.current_stream(t.device).synchronize()  # MPI knows nothing of streams.
        return self._memory_at(t.data_ptr(), t.nbytes), self._types[t.dtype]

    def _pieces(self, t: Tensor, counts: list[int]) -> tuple[Any, ...]:
        memory, datatype = self._buffer(t)
        return memory, counts, _offsets(counts), datatype

    # A user's collective on CPU tensors runs through `bind`. These methods serve GPU tensors, buckets and messages.

    def broadcast(self, t: Tensor, src: int) -> None:
        self._comm.Bcast(self._buffer(t), src)

    def all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        self._comm.Allreduce(self._in_place, self._buffer(t), self._ops[op])

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> None:
        if dst == self.group.rank:
            self._comm.Reduce(self._in_place, self._buffer(t), self._ops[op], dst)
        else:
            self._comm.Reduce(self._buffer(t), None, self._ops[op], dst)

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self._comm.Allgather(self._buffer(t), self._buffer(out))

    def all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> None:
        self._comm.Allgatherv(self._buffer(t), self._pieces(out, counts))

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self._comm.Reduce_scatter_block(self._buffer(t), self._buffer(out), self._ops[op])

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> None:
        self._comm.Alltoallv(self._pieces(t, send_counts), self._pieces(out, recv_counts))

    def bind(self, primitive: str, *arguments: Any) -> Callable[..., None]:
        comm, in_place = self._comm, self._in_place
        if primitive == "all_to_all":
            target, source = map(self._describer, arguments[:2], arguments[2:])
            return lambda out, t: comm.Alltoallv(source(t.data_ptr()), target(out.data_ptr()))
        target = self._describer(arguments[0])
        if primitive == "broadcast":
            src = arguments[1]
            return lambda t: comm.Bcast(target(t.data_ptr()), src)
        if primitive == "all_reduce":
            op = self._ops[arguments[1]]
            return lambda t: comm.Allreduce(in_place, target(t.data_ptr()), op)
        source = self._describer(arguments[1])
        if primitive == "all_gather":
            return lambda out, t: comm.Allgather(source(t.data_ptr()), target(out.data_ptr()))
        op = self._ops[arguments[2]]
        return lambda out, t: comm.Reduce_scatter_block(source(t.data_ptr()), target(out.data_ptr()), op)

    def _describer(self, like: Tensor, counts: list[int] | None = None) -> Callable[[int], tuple[Any, ...]]:
        """Return a cached function from an address to mpi4py's buffer description. Training reuses its addresses."""
        at, size = self._memory_at, like.nbytes
        datatype = self._types[like.dtype]
        rest = (datatype,) if counts is None else (counts, _offsets(counts), datatype)
        return functools.lru_cache(4)(lambda address: (at(address, size), *rest))

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        if not t.is_cpu or t.dtype not in _TYPE_NAMES:
            return None
        comm, in_place, how = self._comm, self._in_place, self._ops[op or ReduceOp.SUM]
        is_root = self.group.rank == 0
        return {
            "all_reduce": lambda: comm.Allreduce(in_place, t.numpy(), how),
            "all_gather": lambda: comm.Allgather(t.numpy(), out.numpy()),
            "reduce_scatter": lambda: comm.Reduce_scatter_block(t.numpy(), out.numpy(), how),
            "broadcast": lambda: comm.Bcast(t.numpy()),
            "reduce": lambda: comm.Reduce(in_place, t.numpy(), how) if is_root else comm.Reduce(t.numpy(), None, how),
            "all_to_all": lambda: comm.Alltoall(t.numpy(), out.numpy()),
            "gather": lambda: comm.Gather(t.numpy(), out.numpy()),
            "scatter": lambda: comm.Scatter(t.numpy(), out.numpy()),
        }[collective]

    def send(self, t: Tensor, dst: int) -> None:
        self._comm.Send(self._buffer(t), dst)

    def recv(self, t: Tensor, src: int) -> None:
        self._comm.Recv(self._buffer(t), src, 0)

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        everyone = self._comm.Get_group()
        members = everyone.Incl(list(ranks))
        connected = self._comm.Create_group(members, 1 + zlib.crc32(name.encode()) % 32767)  # Tag 0 is for send.
        members.Free()
        everyone.Free()
        return type(self)(self.group.subgroup(ranks, name), connected)

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._comm.Free()
