"""Runs an in-place primitive on many tensors in few calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from commlayer.core.arguments import Op
from commlayer.core.operands import Operand, operand
from commlayer.core.transport import Transport

# From this size on, copying a tensor into a bucket and back costs more than a call of its own.
_ALONE_BYTES = 1 << 20
_BUCKET_BYTES = 16 << 20


def all_reduce(transport: Transport, operands: list[Operand], op: Op) -> list[Operand]:
    # Memory that is listed twice, as tied weights are, must be reduced only once. Ranks may differ in which tensors
    # overlap, so every tensor is sent. Overlapping ones are copied first, before any is overwritten.
    copies = {x: x.copy() for x in _overlapping(operands)}
    _run(transport, "all_reduce", [copies.get(x, x) for x in operands], op=op)
    for x, copy in copies.items():
        x.write_from(copy.tensor.view(-1))
    return operands


def broadcast(transport: Transport, operands: list[Operand], src: int) -> list[Operand]:
    _run(transport, "broadcast", operands, (src,))
    return operands


def _run(
    transport: Transport, primitive: str, operands: list[Operand], arguments: tuple[Any, ...] = (), op: Op | None = None
) -> None:
    reads, writes = transport.access(primitive, arguments)
    # A call without tensors must still be compared with the other ranks'.
    for bucket in _buckets(operands or [operand(torch.empty(0, dtype=torch.float32, device=transport.device))]):
        if len(bucket) == 1:
            transport.run(primitive, (bucket[0],), arguments, op)
            continue
        sizes = [x.shape.numel() for x in bucket]
        with torch.inference_mode(False):
            packed = bucket[0].tensor.new_empty(sum(sizes))
        pieces = list(zip(bucket, packed.split(sizes), strict=True))
        if reads:
            for x, piece in pieces:
                x.read_into(piece)
        transport.run(primitive, (Operand(None, packed.view(bucket[0].dtype)),), arguments, op)
        if writes:
            for x, piece in pieces:
                x.write_from(piece)


def _overlapping(operands: list[Operand]) -> Iterator[Operand]:
    """Yield the operands that overlap an earlier one. The remaining operands share no memory with each other."""
    end = 0  # Host and GPU memory share one address space, so their addresses can be compared.
    for (start, stop), x in sorted(((x.span(), x) for x in operands), key=lambda entry: entry[0]):
        if start < end:
            yield x
        else:
            end = stop


def _buckets(operands: list[Operand]) -> Iterator[list[Operand]]:
    """Group operands into buckets by dtype and size only, so that all ranks form the same buckets."""
    filling: dict[torch.dtype, tuple[list[Operand], int]] = {}
    for x in operands:
        if x.nbytes >= _ALONE_BYTES:
            yield [x]
            continue
        bucket, nbytes = filling.pop(x.dtype, ([], 0))
        bucket.append(x)
        if nbytes + x.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[x.dtype] = bucket, nbytes + x.nbytes
    for bucket, _ in filling.values():
        yield bucket
