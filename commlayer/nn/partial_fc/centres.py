"""Selects the class centres that take part in a step, and cuts them into tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from commlayer.nn.partial_fc.products import product

#: The elements in a tile of centres or logits. A CPU tile should stay in cache, and a GPU tile should fill the device.
_CPU_TILE, _DEVICE_TILE = 2**19, 2**26
#: A product with fewer rows is slow, however large the batch.
_LEAST_ROWS = 256
_ZERO_NORM = 1e-12


def inverse_norms(vectors: Tensor) -> Tensor:
    """Return a column with the reciprocal of each row's norm. A zero row gets 1, which keeps its gradient small."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return norms.masked_fill_(norms < _ZERO_NORM, 1).reciprocal_()


def tile_rows(batch: Tensor, sub_centers: int) -> int:
    """Return the number of rows in a tile, which holds whole classes."""
    rows = max((_CPU_TILE if batch.is_cpu else _DEVICE_TILE) // max(batch.shape), _LEAST_ROWS)
    return max(rows // sub_centers, 1) * sub_centers


def tiles(weight: Tensor, rows: Tensor | None, batch: Tensor, sub_centers: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield tiles of the selected ``rows`` of ``weight``, or of all rows, in ``batch``'s dtype.

    Each tile comes with its slice within the selection. A tile may be overwritten by the next one.
    """
    count, step = len(weight if rows is None else rows), tile_rows(batch, sub_centers)
    gathered = weight.new_empty(0 if rows is None else min(count, step), weight.shape[1])
    for start in range(0, count, step):
        span = slice(start, min(start + step, count))
        if rows is None:
            yield span, weight[span].to(batch.dtype)
        else:
            yield span, torch.index_select(weight, 0, rows[span], out=gathered[: span.stop - start]).to(batch.dtype)


@dataclass(frozen=True)
class Selection:
    """The rows of a shard that take part in a step, and the positions of the samples' own classes among them."""

    #: The selected rows in ascending order, or None for all rows.
    rows: Tensor | None
    #: The number of selected rows, which is ``sub_centers`` for each class.
    count: int
    sub_centers: int
    #: The samples whose class is in this shard, and that class's rows as ``[samples, sub_centers]``.
    owners: Tensor
    own_rows: Tensor
    #: For every sample, its class's position among the selected classes, or -1 if another shard has it.
    positions: Tensor


def select(
    labels: Tensor,
    classes: range,
    device: torch.device,
    sub_centers: int = 1,
    rate: float = 1.0,
    generator: torch.Generator | None = None,
) -> Selection:
    """Select the classes in ``labels``, which are on the CPU, and add random ones up to ``rate`` of the shard."""

    def rows_of(chosen: Tensor) -> Tensor:
        return chosen[:, None] * sub_centers + torch.arange(sub_centers, device=device)

    owners = ((labels >= classes.start) & (labels < classes.stop)).nonzero()[:, 0]
    own = labels[owners] - classes.start
    count = max(int(rate * len(classes)), len(own.unique()))
    owners, own = (t.to(device, non_blocking=True) for t in (owners, own))
    rows, found = None, own
    if count < len(classes):
        priority = torch.rand(len(classes), dtype=torch.float32, device=device, generator=generator)
        drawn = priority.index_fill_(0, own, 2).topk(count, sorted=False).indices.sort().values
        rows, found = rows_of(drawn).flatten(), torch.searchsorted(drawn, own)
    positions = own.new_full((len(labels),), -1).index_copy_(0, owners, found)
    return Selection(rows, count * sub_centers, sub_centers, owners, rows_of(own), positions)


def nearest(embeddings: Tensor, weight: Tensor, k: int, sub_centers: int) -> tuple[Tensor, Tensor]:
    """Return each embedding's ``k`` highest cosines and their classes, padded with -inf if there are fewer classes."""
    units = embeddings * inverse_norms(embeddings)
    best = units.new_full((len(units), k), -torch.inf)
    classes = torch.zeros_like(best, dtype=torch.int64)
    for span, tile in tiles(weight, None, units, sub_centers):
        cosines = product(units, tile.T).mul_(inverse_norms(tile).T)
        cosines = cosines if sub_centers == 1 else cosines.unflatten(1, (-1, sub_centers)).amax(2)
        cosines, found = cosines.topk(min(k, cosines.shape[1]))
        best, order = torch.cat([best, cosines], 1).topk(k)
        classes = torch.cat([classes, found + span.start // sub_centers], 1).gather(1, order)
    return best, classes
