"""Collectives whose ranks hold different numbers of rows, and have to tell each other how many."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from commlayer import compat
from commlayer.core.call import Route
from commlayer.core.operands import ALL_DTYPES, Operand, operand
from commlayer.core.transport import Transport
from commlayer.errors import MismatchError

# Up to this many ranks, an all_gather of all row counts is faster than an all_to_all.
_GATHERED_HEADERS = 8

#: Takes the peers' row counts. Returns the result's rows (None for no result), the primitive and its arguments.
Plan = Callable[[list[int]], tuple[int | None, str, tuple[Any, ...]]]


class OutDoesNotFit(ValueError):
    """The caller's ``out`` has the wrong number of rows, which shows only once the ranks have exchanged counts."""


def elements(rows: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Convert row counts into element counts, for a tensor of this shape."""
    width = math.prod(shape[1:])
    return tuple(count * width for count in rows)


def counts_for_peer(rank: int, count: int, world_size: int) -> tuple[int, ...]:
    """Return the counts for an all_to_all that exchanges data with one peer only."""
    return tuple(count if peer == rank else 0 for peer in range(world_size))


def primitive_for(call: str, rows: list[int], shape: Sequence[int]) -> tuple[str, tuple[tuple[int, ...], ...]]:
    """Choose the even or the uneven form of a primitive, and return the arguments that it takes."""
    return (call, ()) if rows.count(rows[0]) == len(rows) else (f"{call}_uneven", (elements(rows, shape),))


def all_gather(transport: Transport, x: Operand) -> Callable[..., Route]:
    shape = x.shape
    return _after_counts(
        transport, "all_gather", x, None, lambda rows: (sum(rows), *primitive_for("all_gather", rows, shape))
    )


def gather(transport: Transport, x: Operand, dst: int) -> Callable[..., Route]:
    shape, sent = x.shape, counts_for_peer(dst, x.shape.numel(), transport.world_size)

    def plan(rows: list[int]) -> tuple[int | None, str, tuple[Any, ...]]:
        if transport.rank != dst:
            return None, "all_to_all", ((0,) * len(rows), sent)
        return sum(rows), "all_to_all", (elements(rows, shape), sent)

    return _after_counts(transport, "gather", x, None, plan)


def all_to_all(
    transport: Transport, x: Operand, sent: list[int], expected: list[int] | None = None
) -> Callable[..., Route]:
    """If the caller gave the ``expected`` row counts, all ranks check them against the counts that arrive."""
    shape = x.shape

    def plan(arriving: list[int]) -> tuple[int | None, str, tuple[Any, ...]]:
        for rank, counts in enumerate([] if expected is None else transport.all_gather_integers(expected + arriving)):
            if counts[: len(sent)] != counts[len(sent) :]:
                raise MismatchError(
                    f"all_to_all differs between ranks: rank {rank} passed recv_splits {counts[: len(sent)]}, "
                    f"but is sent {counts[len(sent) :]} rows. Correct recv_splits, or leave it out."
                )
        return sum(arriving), "all_to_all", (elements(arriving, shape), elements(sent, shape))

    return _after_counts(transport, "all_to_all", x, sent, plan, plan_each_time=expected is not None)


def all_reduce_sparse(transport: Transport, t: Tensor) -> None:
    """Sum a sparse tensor in place, by joining the ranks' entries."""
    mine = t.detach().coalesce()
    parts = operand(mine.indices().T), operand(mine.values())
    indices, values = (all_gather(transport, part)(part).run(part).tensor for part in parts)
    joined = compat.sparse_tensor(indices.T, values, t.shape)
    t.detach_().copy_(joined.coalesce())


def _after_counts(
    transport: Transport, name: str, x: Operand, sent: list[int] | None, plan: Plan, *, plan_each_time: bool = False
) -> Callable[..., Route]:
    """Return a `Call.choose_route` whose route exchanges the row counts, and then the rows.

    Each peer learns this rank's number of rows, or its own entry of ``sent`` if that is given.
    """
    headers, row = [header(x, rows) for rows in sent or [x.shape[0] if x.shape else 1]], x.shape[1:]
    mine, width = [number for each in headers for number in each], len(headers[0])
    is_gathered = len(headers) <= _GATHERED_HEADERS
    # An all_gather brings each rank the headers for all peers, so the rank picks out its own.
    start = width * transport.rank if is_gathered and sent else 0

    def choose_route(*_: Any) -> Route:
        exchange = transport.exchange_integers(*(("all_gather", len(mine)) if is_gathered else ("all_to_all", width)))
        move: Any
        planned_for = counts = total = shape = move = None  # The plan is kept while the same headers arrive.

        def run(*tensors: Any) -> Any:
            nonlocal planned_for, counts, total, shape, move
            arrived, t = exchange(mine), tensors[-1]
            needs_plan = arrived != planned_for or plan_each_time
            if needs_plan:
                counts = rows_in([theirs[start : start + width] for theirs in arrived], name)
                total, primitive, arguments = plan(counts)
                shape = (total or 0, *row)
            fits = len(tensors) == 2 and tensors[0].shape == shape
            # Finish the call even if out does not fit, since the peers are waiting in it.
            out = tensors[0] if fits else t.new_empty(shape)
            if needs_plan:
                planned_for, move = arrived, transport.route_chooser(primitive, arguments)(out, t).run
            move(out, t)
            if len(tensors) == 2 and not fits:
                raise OutDoesNotFit(
                    f"{name} on rank {transport.rank}: out has {tensors[0].shape[0]} rows, but the ranks passed "
                    f"{counts}. Give out their sum, or leave it out."
                )
            return None if total is None else out

        return Route(run)

    return choose_route


def header(x: Operand, rows: int) -> list[int]:
    """Send the dtype and row width with the row count, so that ranks which disagree raise instead of overrunning."""
    return [rows, ALL_DTYPES.index(x.dtype), math.prod(x.shape[1:])]


def rows_in(headers: list[list[int]], call: str) -> list[int]:
    for rank, theirs in enumerate(headers):
        if theirs[1:] != headers[0][1:]:
            first, other = (f"{width} x {ALL_DTYPES[dtype]}" for _, dtype, width in (headers[0], theirs))
            raise MismatchError(
                f"{call} differs between ranks: a row is {first} on rank 0 and {other} on rank {rank}. "
                "Only the number of rows may differ; give a rank without rows the shape [0, ...]."
            )
    return [theirs[0] for theirs in headers]
