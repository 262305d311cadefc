"""Collectives whose ranks hold different numbers of rows, and may have to tell each other how many."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from commlayer.backend import DTYPES
from commlayer.core.operands import Operand, operand
from commlayer.core.transport import Transport
from commlayer.errors import MismatchError


class OutDoesNotFit(ValueError):
    """The caller's buffer proved wrong only once the ranks had exchanged their row counts."""


def elements(rows: Sequence[int], x: Operand) -> list[int]:
    """Turn counts of rows like those of ``x`` into counts of elements."""
    width = math.prod(x.shape[1:])
    return [count * width for count in rows]


def only(rank: int, count: int, world_size: int) -> list[int]:
    """Give the counts for an all_to_all with one peer alone."""
    return [count if peer == rank else 0 for peer in range(world_size)]


def primitive_for(call: str, rows: list[int], x: Operand) -> tuple[str, tuple[list[int], ...]]:
    """Choose the even or the uneven form of a primitive, and give the arguments that it takes."""
    if rows.count(rows[0]) == len(rows):
        return call, ()
    return f"{call}_uneven", (elements(rows, x),)


def all_gather(transport: Transport, x: Operand, out: Operand | None) -> Operand:
    rows = _everyones_rows(transport, "all_gather", x)
    target = out if out is not None and out.shape[0] == sum(rows) else x.new((sum(rows), *x.shape[1:]))
    primitive, arguments = primitive_for("all_gather", rows, x)
    transport.run(primitive, target, x, arguments)  # Even if out does not fit: the peers are in the call.
    if out is not None and out is not target:
        raise OutDoesNotFit(
            f"all_gather on rank {transport.rank}: out has {out.shape[0]} rows, but the ranks passed {rows}. "
            "Omit out, or pass splits."
        )
    return target


def gather(transport: Transport, x: Operand, dst: int) -> Operand | None:
    rows = _everyones_rows(transport, "gather", x)
    if transport.rank != dst:
        rows = [0] * len(rows)
    target = x.new((sum(rows), *x.shape[1:]))
    transport.run("all_to_all", target, x, (elements(rows, x), only(dst, x.shape.numel(), len(rows))))
    return target if transport.rank == dst else None


def all_to_all(transport: Transport, x: Operand, sent: list[int], expected: list[int] | None = None) -> Operand:
    """Exchange the counts, then the rows. Counts that the caller ``expected`` are checked on all ranks."""
    mine = torch.tensor([header(x, rows) for rows in sent], device=transport.device)
    theirs = torch.empty_like(mine)
    sizes = [mine.shape[1]] * len(sent)
    transport.run("all_to_all", operand(theirs), operand(mine), (sizes, sizes))
    arriving = rows_in(theirs.tolist(), "all_to_all")
    if expected is not None:
        for rank, counts in enumerate(transport.all_gather_integers(expected + arriving)):
            if counts[: len(sent)] != counts[len(sent) :]:
                raise MismatchError(
                    f"all_to_all differs between ranks: rank {rank} passed recv_splits {counts[: len(sent)]}, "
                    f"but is sent {counts[len(sent) :]} rows. Correct recv_splits, or leave it out."
                )
    target = x.new((sum(arriving), *x.shape[1:]))
    transport.run("all_to_all", target, x, (elements(arriving, x), elements(sent, x)))
    return target


def _everyones_rows(transport: Transport, call: str, x: Operand) -> list[int]:
    return rows_in(transport.all_gather_integers(header(x, x.shape[0] if x.shape else 1)), call)


def header(x: Operand, rows: int) -> list[int]:
    """The dtype and row width go with the row count, so that ranks which disagree raise and overrun no buffer."""
    return [rows, DTYPES.index(x.dtype), math.prod(x.shape[1:])]


def rows_in(headers: list[list[int]], call: str) -> list[int]:
    for rank, theirs in enumerate(headers):
        if theirs[1:] != headers[0][1:]:
            first, other = (f"{width} x {DTYPES[dtype]}" for _, dtype, width in (headers[0], theirs))
            raise MismatchError(
                f"{call} differs between ranks: a row is {first} on rank 0 and {other} on rank {rank}. "
                "Only the number of rows may differ; give a rank without rows the shape [0, ...]."
            )
    return [theirs[0] for theirs in headers]
