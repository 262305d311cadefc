"""Selects the class centres that take part in a step, and cuts them into tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer.nn.partial_fc.products import product

#: The elements in a tile of centres or logits. A CPU tile should stay in cache, and a GPU tile should fill the device.
_CPU_TILE, _DEVICE_TILE = 2**18, 2**26
#: A product with fewer rows is slow, however large the batch.
_LEAST_ROWS = 256
_ZERO_NORM = 1e-12


def lengths_of(vectors: Tensor) -> Tensor:
    """Return a column with each row's norm, to divide by. A zero row gets 1, which keeps its gradient small."""
    return torch.threshold_(torch.linalg.vector_norm(vectors, dim=1, keepdim=True), _ZERO_NORM, 1)


def tile_rows(batch: Tensor, sub_centers: int) -> int:
    """Return the number of rows in a tile, which holds whole classes."""
    elements = _CPU_TILE * min(torch.get_num_threads(), 2) if batch.is_cpu else _DEVICE_TILE
    rows = max(elements // max(batch.shape), _LEAST_ROWS)
    return max(rows // sub_centers, 1) * sub_centers


def tiles(weight: Tensor, rows: Tensor | None, step: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield the selected ``rows`` of ``weight``, or all rows, ``step`` at a time.

    Each tile comes with its slice within the selection. A tile may be overwritten by the next one.
    """
    count = len(weight if rows is None else rows)
    gathered = weight.new_empty(0 if rows is None else min(count, step), weight.shape[1])
    for start in range(0, count, step):
        span = slice(start, min(start + step, count))
        if rows is None:
            yield span, weight[span].to(dtype)
        else:
            yield span, torch.index_select(weight, 0, rows[span], out=gathered[: span.stop - start]).to(dtype)


class Selection(NamedTuple):
    """The rows of a shard that take part in a step, and the positions of the samples' own classes among them."""

    #: The selected rows in ascending order, or None for all rows.
    rows: Tensor | None
    #: The number of selected rows, which is ``sub_centers`` for each class.
    size: int
    sub_centers: int
    #: For every sample, whether another shard has its class.
    is_elsewhere: Tensor
    #: For every sample, its class's position among the selected classes, or -1 if it is elsewhere.
    positions: Tensor
    #: Like `positions`, with some valid position in place of -1.
    places: Tensor


def select(labels: Tensor, classes: range, sub_centers: int, count: int, draw: Callable[[], Tensor]) -> Selection:
    """Select ``count`` classes: those in ``labels``, and random others. No shape depends on a tensor's values.

    ``draw`` returns a random number below 1 for each class, and one more, for the labels of other shards to land on.
    """
    own = labels - classes.start
    places = own.clamp(0, max(len(classes) - 1, 0))
    is_elsewhere = places != own
    rows, positions = None, own.masked_fill_(is_elsewhere, -1)
    if count < len(classes):
        drawn = draw().index_fill_(0, positions, 2)[:-1].topk(count, sorted=False).indices.sort().values
        rows, places = rows_of(drawn, sub_centers), torch.searchsorted(drawn, positions)
        positions = places.masked_fill(is_elsewhere, -1)
    return Selection(rows, count * sub_centers, sub_centers, is_elsewhere, positions, places)


def rows_of(classes: Tensor, sub_centers: int) -> Tensor:
    if sub_centers == 1:
        return classes
    return (classes[:, None] * sub_centers + torch.arange(sub_centers, device=classes.device)).flatten()


def nearest(embeddings: Tensor, weight: Tensor, k: int, sub_centers: int) -> tuple[Tensor, Tensor]:
    """Return each embedding's ``k`` highest cosines and their classes, padded with -inf if there are fewer classes."""
    units = embeddings / lengths_of(embeddings)
    best = units.new_full((len(units), k), -torch.inf)
    classes = torch.zeros_like(best, dtype=torch.int64)
    for span, tile in tiles(weight, None, tile_rows(units, sub_centers), units.dtype):
        cosines = product(units, tile.T).div_(lengths_of(tile).T)
        cosines = cosines if sub_centers == 1 else cosines.unflatten(1, (-1, sub_centers)).amax(2)
        cosines, found = cosines.topk(min(k, cosines.shape[1]))
        best, order = torch.cat([best, cosines], 1).topk(k)
        classes = torch.cat([classes, found + span.start // sub_centers], 1).gather(1, order)
    return best, classes
