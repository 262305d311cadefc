"""torch's forms of the collectives, which fill the caller's buffers and lists, as blocking calls on a Communicator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import compat
from commlayer.backend import ReduceOp
from commlayer.core import collectives
from commlayer.core.arguments import BitwiseOp
from commlayer.core.communicator import Communicator
from commlayer.core.operands import operand

# Maps the hash of torch's op to ours. torch makes a new op object for each call, and its hash is far quicker to get
# than its name.
_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, "PRODUCT" if op is ReduceOp.PROD else op.name))): op
    for op in (*ReduceOp, *BitwiseOp)
}


class _PremultipliedSum(NamedTuple):
    factor: Any


def our_op(opts: Any) -> Any:
    """Translate one of torch's ops, or the op in its options. The Communicator refuses an unknown one later."""
    op = getattr(opts, "reduceOp", opts)
    found = _OPS.get(hash(op))
    if found is None and getattr(op, "op", None) == dist.ReduceOp.PREMUL_SUM:
        return _PremultipliedSum(compat.premultiplier(op))
    return found or (ReduceOp.SUM if op is None else op)


def _premultiplied(t: Tensor, op: Any) -> tuple[Tensor, Any]:
    if type(op) is not _PremultipliedSum:
        return t, op
    return t.detach().clone().mul_(op.factor.squeeze() if isinstance(op.factor, Tensor) else op.factor), ReduceOp.SUM


def all_reduce(comm: Communicator, t: Tensor, op: Any) -> None:
    if type(op) is _PremultipliedSum:
        _fill([t], comm.all_reduce(*_premultiplied(t, op)).reshape(-1))
    elif not t.is_sparse:
        comm.context.call(collectives.all_reduce, t, None, op, False)
    elif op is ReduceOp.SUM:
        collectives.all_reduce_sparse(comm.context, t)
    else:
        raise comm.context.checks["all_reduce"].wrong_value("a sparse tensor can only be summed.")


def all_reduce_many(comm: Communicator, tensors: Sequence[Tensor], op: Any) -> None:
    if type(op) is not _PremultipliedSum:
        comm.all_reduce_many(tensors, op)
        return
    for t in tensors:
        all_reduce(comm, t, op)


def reduce(comm: Communicator, t: Tensor, dst: int, op: Any) -> None:
    scaled, op = _premultiplied(t, op)
    if comm.reduce(scaled, dst, op) is not t and comm.rank == dst:
        _fill([t], scaled.reshape(-1))


def all_gather(comm: Communicator, outputs: Sequence[Tensor], t: Tensor) -> None:
    _fill(outputs, comm.all_gather(_joined([t]), splits=_sizes(comm, "all_gather", outputs)))


def all_gather_single(comm: Communicator, output: Tensor, t: Tensor) -> None:
    """Accept an output of any shape, as NCCL does. torch's SyncBatchNorm relies on that."""
    if output.numel() != comm.world_size * t.numel():
        raise comm.context.checks["all_gather"].wrong_value(
            f"the output has {output.numel()} elements, but needs {comm.world_size} times the input's {t.numel()}."
        )
    _into(output, lambda out: comm.all_gather(_joined([t]), out=out))


def gather(comm: Communicator, outputs: Sequence[Tensor], t: Tensor, dst: int) -> None:
    """Gather into ``outputs`` on rank ``dst``. The list is empty on the other ranks."""
    joined = comm.gather(_joined([t]), dst)
    if joined is not None:
        if sum(_sizes(comm, "gather", outputs)) != len(joined):
            raise comm.context.checks["gather"].wrong_value(
                f"gather_list does not fit the {len(joined)} elements that came."
            )
        _fill(outputs, joined)


def scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], src: int) -> None:
    """Scatter ``inputs`` from rank ``src``. The list is empty on the other ranks."""
    if comm.rank != src:
        whole = output.new_empty(comm.world_size * output.numel(), device="meta")
    elif set(_sizes(comm, "scatter", inputs)) == {output.numel()}:
        whole = _joined(inputs)
    else:
        raise comm.context.checks["scatter"].wrong_value(
            f"each tensor in scatter_list needs {output.numel()} elements."
        )
    _into(output, lambda out: comm.scatter(whole, src, out=out))


def reduce_scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    sizes = _sizes(comm, "reduce_scatter", inputs)
    if sizes[comm.rank] != output.numel():
        raise comm.context.checks["reduce_scatter"].wrong_value(
            f"the output has {output.numel()} elements, but this rank's entry in the list has {sizes[comm.rank]}."
        )
    _fill([output], comm.reduce_scatter(*_premultiplied(_joined(inputs), op), splits=sizes))


def reduce_scatter_single(comm: Communicator, output: Tensor, t: Tensor, op: Any) -> None:
    if t.numel() != comm.world_size * output.numel():
        raise comm.context.checks["reduce_scatter"].wrong_value(
            f"the input has {t.numel()} elements, but needs {comm.world_size} times the output's {output.numel()}."
        )
    t, op = _premultiplied(t, op)
    _into(output, lambda out: comm.reduce_scatter(_joined([t]), op, out=out))


def all_to_all(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    sent, expected = _sizes(comm, "all_to_all", inputs), _sizes(comm, "all_to_all", outputs)
    _fill(outputs, comm.all_to_all(_joined(inputs), sent, recv_splits=expected))


def all_to_all_single(
    comm: Communicator, output: Tensor, t: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    """Empty lists of row counts stand for equal shares."""

    def elements(x: Tensor, rows: Sequence[int]) -> list[int]:
        check = comm.context.checks["all_to_all"]
        if not len(rows) and check.rows(operand(x)) % comm.world_size:
            raise check.wrong_value(f"{len(x)} rows do not divide among {comm.world_size} ranks. Pass split sizes.")
        return [count * x.shape[1:].numel() for count in check.splits(rows if len(rows) else None, operand(x))]

    sent, expected = elements(t, input_rows), elements(output, output_rows)
    _into(output, lambda out: comm.all_to_all(_joined([t]), sent, recv_splits=expected, out=out))


def _sizes(comm: Communicator, call: str, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != comm.world_size:
        raise comm.context.checks[call].wrong_value(
            f"the list has {len(tensors)} tensors, but needs one for each of the {comm.world_size} ranks."
        )
    return [t.numel() for t in tensors]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [t if t.dim() == 1 and len(tensors) == 1 else t.detach().reshape(-1) for t in tensors]
    # Passing out keeps autocast from changing the dtype.
    return flat[0] if len(flat) == 1 else torch.cat(flat, out=flat[0].new_empty(0))


def _into(output: Tensor, collective: Callable[[Tensor | None], Tensor]) -> None:
    """Run a collective on flat tensors, and put its result in ``output``. A contiguous output needs no copy."""
    if output.is_contiguous():
        collective(_joined([output]))
    else:
        _fill([output], collective(None))


def _fill(outputs: Sequence[Tensor], flat: Tensor) -> None:
    for output, piece in zip(outputs, operand(flat).tensor.split([output.numel() for output in outputs]), strict=True):
        operand(output).write_from(piece)
