"""The correctness check: one untimed call on inputs that differ by rank and position, and a count of wrong elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from commlayer.backend import ReduceOp
from commlayer.bench.cases import Piece

#: Inputs repeat after this many elements. The number is prime, so that a misplaced piece is detected.
_PERIOD = 1021
#: At most this many ranks add to an element, so sums and products are exact in every dtype, in any order.
_CONTRIBUTORS = 6
_FOLDS: dict[ReduceOp, Callable[..., Tensor]] = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.AVG: torch.mean,
    ReduceOp.MAX: torch.amax,
    ReduceOp.MIN: torch.amin,
    ReduceOp.PROD: torch.prod,
}


def fill(t: Tensor, rank: int, world_size: int, op: ReduceOp | None) -> None:
    period = _like(t, _inputs(world_size, op, t.dtype is torch.bool)[rank])
    for block in _blocks(t):
        block.copy_(period[: block.shape[1]])


def count_wrong(result: Tensor, pieces: list[Piece], world_size: int, op: ReduceOp | None) -> int:
    inputs, wrong = _inputs(world_size, op, result.dtype is torch.bool), 0
    for part, (source, share) in zip(result.view(len(pieces), -1), pieces, strict=True):
        values = _FOLDS[op or ReduceOp.SUM](inputs, 0) if source is None else inputs[source]
        period = _like(result, values.roll(-share * len(part)))
        for block in _blocks(part):
            expected = period[: block.shape[1]]
            if op is ReduceOp.AVG:
                right = (block - expected).abs() <= _CONTRIBUTORS * torch.finfo(block.dtype).eps * expected.abs()
            else:
                right = block == expected
            wrong += block.numel() - int(right.count_nonzero())
    return wrong


@functools.lru_cache(maxsize=1)
def _inputs(world_size: int, op: ReduceOp | None, is_bool: bool) -> Tensor:
    """Return one period of every rank's input."""
    highest = 2 if op is ReduceOp.PROD else 20 if op in (ReduceOp.SUM, ReduceOp.AVG) else 120
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(1, highest + 1, (world_size, _PERIOD), generator=generator).double()
    if is_bool:
        values %= 2
    if op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PROD):
        turns = (torch.arange(world_size)[:, None] + torch.arange(_PERIOD)) % math.ceil(world_size / _CONTRIBUTORS)
        values[turns != 0] = float(op is ReduceOp.PROD)
    return values


def _like(t: Tensor, values: Tensor) -> Tensor:
    return (values * (1 + 2j) if t.is_complex() else values).to(t.dtype).to(t.device)


def _blocks(t: Tensor) -> list[Tensor]:
    """Cut a flat tensor into matrices with one period in each row. They are small, to keep temporaries small."""
    whole = len(t) // _PERIOD * _PERIOD
    return [*t[:whole].view(-1, _PERIOD).split(2048), t[whole:][None]]
