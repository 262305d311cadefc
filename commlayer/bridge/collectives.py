"""torch's forms of the collectives, which fill the caller's buffers and lists, as blocking calls on a Communicator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator
from commlayer.core.operands import operand

_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def all_reduce(comm: Communicator, t: Tensor, op: Any) -> None:
    if t.is_sparse:
        _all_reduce_sparse(comm, t, op)
    elif (bits := _reduced_bitwise(comm, t, op)) is not None:
        _fill([t], bits)
    else:
        comm.all_reduce(t, op)


def reduce(comm: Communicator, t: Tensor, dst: int, op: Any) -> None:
    if (bits := _reduced_bitwise(comm, t, op)) is None:
        comm.reduce(t, dst, op)
    elif comm.rank == dst:
        _fill([t], bits)


def _all_reduce_sparse(comm: Communicator, t: Tensor, op: Any) -> None:
    check = comm._checks["all_reduce"]
    if check.op(op, t.dtype) != "sum":
        raise check.wrong_value("a sparse tensor can only be summed.")
    mine = t.detach().coalesce()
    indices, values = (comm.all_gather(part, uneven=True) for part in (mine.indices().T, mine.values()))
    t.detach_().copy_(
        torch.sparse_coo_tensor(indices.T, values, t.shape, device=t.device, check_invariants=False).coalesce()
    )


def _reduced_bitwise(comm: Communicator, t: Tensor, op: Any) -> Tensor | None:
    """Give None for the ops that a Communicator has."""
    combine = _BITWISE.get(getattr(getattr(op, "op", op), "name", ""))
    if combine is None:
        return None
    if t.is_floating_point() or t.is_complex():
        raise comm._checks["all_reduce"].wrong_type(f"a bitwise op needs integers or bools, not {t.dtype}.")
    return functools.reduce(combine, comm.all_gather(t.reshape(1, -1)).unbind())


def all_gather(comm: Communicator, outputs: Sequence[Tensor], t: Tensor) -> None:
    _fill(outputs, comm.all_gather(_joined([t]), splits=_sizes(comm, "all_gather", outputs)))


def all_gather_single(comm: Communicator, output: Tensor, t: Tensor) -> None:
    """Like NCCL, it takes an output of any shape. torch's SyncBatchNorm relies on that."""
    if output.numel() != comm.world_size * t.numel():
        raise comm._checks["all_gather"].wrong_value(
            f"the output has {output.numel()} elements, but needs {comm.world_size} times the input's {t.numel()}."
        )
    if output.is_contiguous():
        comm.all_gather(_joined([t]), out=output.detach().view(-1))
    else:
        _fill([output], comm.all_gather(_joined([t])))


def gather(comm: Communicator, outputs: Sequence[Tensor], t: Tensor, dst: int) -> None:
    """``outputs`` is empty on the other ranks."""
    joined = comm.gather(_joined([t]), dst)
    if joined is not None:
        if sum(_sizes(comm, "gather", outputs)) != len(joined):
            raise comm._checks["gather"].wrong_value(f"gather_list does not fit the {len(joined)} elements that came.")
        _fill(outputs, joined)


def scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], src: int) -> None:
    """``inputs`` is empty on the other ranks."""
    if comm.rank != src:
        whole = output.new_empty(comm.world_size * output.numel(), device="meta")
    elif set(_sizes(comm, "scatter", inputs)) == {output.numel()}:
        whole = _joined(inputs)
    else:
        raise comm._checks["scatter"].wrong_value(f"each tensor in scatter_list needs {output.numel()} elements.")
    _fill([output], comm.scatter(whole, src))


def reduce_scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    sizes = _sizes(comm, "reduce_scatter", inputs)
    if sizes[comm.rank] != output.numel():
        raise comm._checks["reduce_scatter"].wrong_value(
            f"the output has {output.numel()} elements, but this rank's entry in the list has {sizes[comm.rank]}."
        )
    _fill([output], comm.reduce_scatter(_joined(inputs), op, splits=sizes))


def reduce_scatter_single(comm: Communicator, output: Tensor, t: Tensor, op: Any) -> None:
    if t.numel() != comm.world_size * output.numel():
        raise comm._checks["reduce_scatter"].wrong_value(
            f"the input has {t.numel()} elements, but needs {comm.world_size} times the output's {output.numel()}."
        )
    comm.reduce_scatter(t.reshape(comm.world_size, *output.shape), op, out=output[None])


def all_to_all(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    sent, expected = _sizes(comm, "all_to_all", inputs), _sizes(comm, "all_to_all", outputs)
    _fill(outputs, comm.all_to_all(_joined(inputs), sent, recv_splits=expected))


def all_to_all_single(
    comm: Communicator, output: Tensor, t: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    """Empty lists of row counts stand for equal shares."""

    def elements(x: Tensor, rows: Sequence[int]) -> list[int]:
        check = comm._checks["all_to_all"]
        if not len(rows) and check.rows(operand(x)) % comm.world_size:
            raise check.wrong_value(f"{len(x)} rows do not divide among {comm.world_size} ranks. Pass split sizes.")
        return [count * x.shape[1:].numel() for count in check.splits(rows if len(rows) else None, operand(x))]

    _fill([output], comm.all_to_all(_joined([t]), elements(t, input_rows), recv_splits=elements(output, output_rows)))


def _sizes(comm: Communicator, call: str, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != comm.world_size:
        raise comm._checks[call].wrong_value(
            f"the list has {len(tensors)} tensors, but needs one for each of the {comm.world_size} ranks."
        )
    return [t.numel() for t in tensors]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [t.detach().reshape(-1) for t in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def _fill(outputs: Sequence[Tensor], flat: Tensor) -> None:
    for output, piece in zip(outputs, flat.split([output.numel() for output in outputs]), strict=True):
        operand(output).write_from(piece)
