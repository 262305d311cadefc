"""Passes over the rows of a parameter that have a gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from commlayer import compat, kernels
from commlayer.core import streams
from commlayer.errors import UnsupportedError

#: The elements in a tile. On the CPU, those of the parameter, its gradient and its state should all stay in cache.
_CPU_TILE, _DEVICE_TILE = 2**16, 2**25


def summed(gradient: Tensor) -> Tensor:
    """Like ``coalesce()``, but with no copy if the rows are already sorted. Checking that waits for the GPU."""
    if not gradient.is_coalesced() and streams.is_capturing():
        raise UnsupportedError(
            "A sparse gradient that may repeat rows cannot be captured in a CUDA graph, since merging them needs the "
            "host. Make one backward pass for each step, after zero_grad(), or use sparse=False."
        )
    if not gradient.is_coalesced() and gradient.sparse_dim() == 1:
        rows = compat.sparse_indices(gradient)[0]
        if (rows[1:] > rows[:-1]).all():
            return compat.as_coalesced(gradient)
    return gradient.coalesce()


def values_of(gradient: Tensor) -> Tensor:
    return compat.sparse_values(gradient) if gradient.is_sparse else gradient


def fits_kernels(t: Tensor) -> bool:
    return t.is_cuda and t.dtype in (torch.float32, torch.bfloat16) and t.is_contiguous()


@torch.no_grad()
def rescale(gradient: Tensor, factor: Tensor, overflow: Tensor | None = None) -> None:
    """Multiply a gradient by ``factor``, and set ``overflow`` to 1 unless the gradient is finite."""
    t = values_of(gradient)
    factor, is_beside = factor.to(t.device), overflow is None or overflow.device == t.device
    if fits_kernels(t) and is_beside and kernels.launch("updates.rescale", t.numel(), t, factor, overflow, t.numel()):
        torch.autograd.graph.increment_version(t)
        return
    if overflow is not None:
        overflow.masked_fill_(~t.isfinite().all().to(overflow.device), 1)
    t.mul_(factor)


def gains_from_tiles(parameter: Tensor) -> bool:
    """Return whether to tile a dense parameter. On the CPU, torch's optimizers make several passes and temporaries."""
    is_plain = type(parameter) in (Tensor, torch.nn.Parameter) and parameter.is_floating_point()
    return is_plain and parameter.is_cpu and parameter.numel() > 16 * _CPU_TILE * torch.get_num_threads()


def tiles(gradient: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield a tile of a dense or summed gradient, and the same rows of ``tensors``. Writes to those rows are kept."""
    elements = _CPU_TILE * torch.get_num_threads() if gradient.is_cpu else _DEVICE_TILE
    step = max(elements // max(gradient.shape[1:].numel(), 1), 1)
    if not gradient.is_sparse:
        for piece, *pieces in zip(*(t.split(step) for t in (gradient, *tensors)), strict=True):
            yield piece, pieces
        return
    for rows, piece in zip(gradient.indices()[0].split(step), gradient.values().split(step), strict=True):
        pieces = [t.index_select(0, rows) for t in tensors]
        yield piece, pieces
        for t, changed in zip(tensors, pieces, strict=True):
            t.index_copy_(0, rows, changed)


@contextlib.contextmanager
def in_float32(tensors: list[Tensor], generator: torch.Generator) -> Iterator[list[Tensor]]:
    """Yield float32 copies of bfloat16 tensors of one shape, and then round them back stochastically.

    bfloat16 is float32 without its low 16 bits. Adding noise to those bits before they are dropped rounds up with the
    probability that makes the mean exact, so updates below bfloat16's precision still add up.
    """
    yield (copies := [t.float() for t in tensors])
    shape, width = tensors[0].shape, tensors[0].shape[1:].numel()
    # Each row has random words of its own, so the noise does not depend on the size of the tiles.
    words = tensors[0].new_empty(shape[:1].numel(), -(-width // 4), dtype=torch.int64)
    noise = words.random_(-(2**63), None, generator=generator).view(torch.uint16)[:, :width].int().view(shape)
    for t, exact in zip(tensors, copies, strict=True):
        # This makes every NaN the one whose bits no noise can carry over into a number.
        exact.nan_to_num_(torch.nan, torch.inf, -torch.inf).view(torch.int32).add_(noise).bitwise_and_(-(2**16))
        t.copy_(exact)
