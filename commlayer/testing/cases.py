"""One call with inputs that differ by rank, checked against a computation in one process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator
from commlayer.testing.layouts import Placed, on_host, same_bits

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
MOVEMENTS = ("broadcast", "all_gather", "all_to_all", "gather", "scatter")
_IN_PLACE = ("broadcast", "all_reduce", "reduce")


@dataclass(frozen=True)
class Case:
    """A complete description of a call. Every rank gets the same case, and can compute all ranks' inputs from it."""

    call: str
    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = (6, 2)
    op: str = "sum"
    root: int = 0
    #: ``rows[r]`` replaces ``shape[0]``: rank r's rows of all_gather, gather and reduce_scatter.
    #: In all_to_all, rank s sends ``rows[(r + 2 * s) % world_size]`` rows to rank r.
    rows: tuple[int, ...] | None = None
    #: Whether the call is given the row counts, instead of exchanging them.
    tell_rows: bool = True
    #: Rank r takes entry ``r % len(layouts)``.
    layouts: tuple[str, ...] = ("contiguous",)
    out_layout: str | None = None
    kind: str = "torch"
    async_op: bool = False
    seed: int = 0


@contextlib.contextmanager
def raises(kind: type[Exception], *words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
    assert all(word in message for word in words), f"{message!r} lacks one of {words}"


def rank_sum(comm: Communicator) -> int:
    return sum(range(comm.world_size))


def ops_for(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_complex:
        return ("sum", "avg")
    return ("sum", "max", "min", "prod", *(["avg"] if dtype.is_floating_point else []))


def values(case: Case, rank: int, shape: tuple[int, ...]) -> Tensor:
    """Make one rank's input: any bit pattern where the result must be exact, NaNs and overflow included."""
    generator = torch.Generator().manual_seed(case.seed * 1009 + rank)
    if case.dtype is torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if case.call in REDUCTIONS and (case.dtype.is_floating_point or case.dtype.is_complex):
        wide = torch.complex128 if case.dtype.is_complex else torch.float64
        return torch.randn(shape, generator=generator, dtype=wide).to(case.dtype)
    raw = torch.randint(256, (math.prod(shape) * case.dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return raw.view(case.dtype).view(shape) if len(raw) else torch.empty(shape, dtype=case.dtype)


def reduced(inputs: list[Tensor], op: str) -> Tensor:
    """Reduce in the widest type. Narrowing the result wraps integers as torch's own arithmetic does."""
    dtype = inputs[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    reducers = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "prod": torch.prod}
    result: Tensor = reducers[op](torch.stack([t.to(wide) for t in inputs]), 0)  # type: ignore[operator]
    return result.to(dtype)


def check_cases(comm: Communicator, cases: Iterable[Case]) -> None:
    for case in cases:
        try:
            check_case(comm, case)
        except Exception as error:
            raise AssertionError(f"{case} failed") from error


def check_case(comm: Communicator, case: Case) -> None:
    result = start_case(comm, case)()
    if case.call == "all_reduce" and result is not None:
        assert all(torch.equal(result, other) for other in comm.all_gather(result[None])), "the ranks' results differ"


def start_case(comm: Communicator, case: Case) -> Callable[[], Tensor | None]:
    """Make the call. Return a function that waits for it if it is async, checks it, and returns its result."""
    inputs = [values(case, rank, _input_shape(case, rank, comm.world_size)) for rank in range(comm.world_size)]
    expected = _expected(case, inputs, comm.rank)
    given = Placed(inputs[comm.rank], case.layouts[comm.rank % len(case.layouts)], case.kind, comm.device)
    arguments = _arguments(case, comm.rank, comm.world_size)
    out = None
    if case.out_layout is not None and case.call not in _IN_PLACE and expected is not None:
        out = Placed(torch.zeros_like(expected), case.out_layout, case.kind, comm.device)
        arguments["out"] = out.array

    returned = getattr(comm, case.call)(given.array, **arguments, async_op=case.async_op)
    mine = inputs[comm.rank]

    def finish() -> Tensor | None:
        result = returned.wait() if case.async_op else returned
        if case.async_op:
            assert returned.wait() is result or case.kind == "cupy", "a second wait() gave another result"
        if case.call in _IN_PLACE:
            assert result is given.array, "an in-place call must return its argument"
        else:
            assert same_bits(on_host(given.array), mine), "the input changed"
        assert given.surroundings_intact(), "memory outside the input's view changed"
        if out is not None:
            assert result is out.array, "the call must return out"
            assert out.surroundings_intact(), "memory outside the view of out changed"
        if expected is None:
            assert result is None, "only dst gets a result"
            return None
        assert type(result) is type(given.array), f"a {type(given.array)} went in, and a {type(result)} came out"
        assert getattr(result, "device", None) == getattr(given.array, "device", None), "the result has another device"
        _compare(case, actual := on_host(result), expected, comm)
        return actual

    return finish


def _compare(case: Case, actual: Tensor, expected: Tensor, comm: Communicator) -> None:
    untouched = case.call == "reduce" and comm.rank != case.root
    rounds = case.call in REDUCTIONS and case.op in ("sum", "avg", "prod") and not untouched
    if rounds and (case.dtype.is_floating_point or case.dtype.is_complex):
        tolerance = 4 * comm.world_size * torch.finfo(case.dtype).eps
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert same_bits(actual, expected), f"got {actual}, expected {expected}"


def _sent(case: Case, src: int, size: int) -> list[int]:
    if case.rows is None:
        return [len(part) for part in torch.empty(case.shape[0]).tensor_split(size)]
    return [case.rows[(dst + 2 * src) % size] for dst in range(size)]


def _input_shape(case: Case, rank: int, size: int) -> tuple[int, ...]:
    if case.rows is not None and case.call in ("all_gather", "gather"):
        return (case.rows[rank], *case.shape[1:])
    if case.rows is not None and case.call in ("reduce_scatter", "all_to_all"):
        return (sum(case.rows), *case.shape[1:])
    return case.shape


def _arguments(case: Case, rank: int, size: int) -> dict[str, Any]:
    arguments: dict[str, Any] = {"op": case.op} if case.call in REDUCTIONS else {}
    if case.call in ("broadcast", "scatter"):
        arguments["src"] = case.root
    elif case.call in ("reduce", "gather"):
        arguments["dst"] = case.root
    elif case.call == "all_to_all":
        arguments["splits"] = None if case.rows is None else _sent(case, rank, size)
        arguments["recv_splits"] = [_sent(case, src, size)[rank] for src in range(size)] if case.tell_rows else None
    elif case.call == "all_gather" and not case.tell_rows:
        arguments["uneven"] = True
    elif case.call in ("all_gather", "reduce_scatter"):
        arguments["splits"] = case.rows
    return arguments


def _expected(case: Case, inputs: list[Tensor], rank: int) -> Tensor | None:
    size = len(inputs)
    match case.call:
        case "broadcast":
            return inputs[case.root]
        case "all_reduce":
            return reduced(inputs, case.op)
        case "reduce":
            return reduced(inputs, case.op) if rank == case.root else inputs[rank]
        case "reduce_scatter":
            total = reduced(inputs, case.op)
            return total.tensor_split(size)[rank] if case.rows is None else total.split(list(case.rows))[rank]
        case "all_to_all":
            return torch.cat([t.split(_sent(case, src, size))[rank] for src, t in enumerate(inputs)])
        case "scatter":
            return inputs[case.root].tensor_split(size)[rank]
    joined = torch.cat([torch.atleast_1d(t) for t in inputs])
    return None if case.call == "gather" and rank != case.root else joined
