"""Finds out whether the ranks' tensors agree, from a few numbers for each, at steps that grow rarer.

Many causes make replicas drift apart, and most stay for good. So a rare comparison of the outcome catches them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from commlayer.core import streams
from commlayer.errors import MismatchError
from commlayer.watch.reports import named

_LONGEST_INTERVAL = 1024
#: The elements that share a fingerprint. They stay in a core's cache while it is computed.
CHUNK = 2**16
_GPU_ROWS = 64
#: Each step starts its weights at another offset, so a difference that cancels once is unlikely to cancel again.
_OFFSETS = 61
#: Replicas may differ by this share of their size. float32's rounding stays far below it for thousands of steps.
_TOLERANCE = 1e-4
#: A smaller root mean square counts as this one, since a value near 0 keeps the rounding errors of its larger past.
_LEAST_SIZE = 0.01


def is_due(steps: int) -> bool:
    """Return whether the ranks compare after this many steps: 1, 2, 4, 8, ..., and then every 1,024."""
    is_scheduled = steps & (steps - 1) == 0 or steps % _LONGEST_INTERVAL == 0
    return is_scheduled and steps > 0 and not streams.is_capturing()


def blocks_of(t: Tensor) -> list[Tensor]:
    """Cut a tensor into matrices whose rows have up to `CHUNK` elements. A CPU takes one row at a time."""
    t = t.detach().reshape(-1)
    t = torch.view_as_real(t.resolve_conj()).view(-1) if t.is_complex() else t
    if len(t) <= CHUNK:
        return [t[None]]
    whole = len(t) - len(t) % CHUNK
    return [*t[:whole].view(-1, CHUNK).split(1 if t.is_cpu else _GPU_ROWS), t[None, whole:]]


def fingerprints(blocks: list[Tensor], offset: int = 0) -> Tensor:
    """Return two rows: for each row of the blocks, its product with fixed random weights, and its norm."""
    products, norms, device = [], [], blocks[0].device
    for block in blocks:
        values = block.float()
        products.append((values * _weights(block.device)[offset : offset + block.shape[1]]).sum(1).to(device))
        norms.append(torch.linalg.vector_norm(values, dim=1).to(device))
    return torch.cat(products + norms).view(2, -1)


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Return values between 0.5 and 1.5 with random signs, so that every element counts."""
    drawn = np.random.default_rng(0).random(CHUNK + _OFFSETS, np.float32) * 2 - 1
    return torch.from_numpy(drawn + np.copysign(np.float32(0.5), drawn)).to(device, non_blocking=True)


def require_equal(
    who: str, parameters: Mapping[str, Tensor], steps: int, all_gather: Callable[[Tensor], Tensor], causes: str = ""
) -> None:
    """Raise on all ranks if a parameter differs between them beyond rounding. ``causes`` extends the usual ones."""
    pieces = [(name, block) for name, p in parameters.items() if _is_plain(p) for block in blocks_of(p)]
    if not pieces:
        return
    everyone = all_gather(fingerprints([block for _, block in pieces], steps % _OFFSETS)[None]).cpu().numpy()
    if (everyone == everyone[0]).all():
        return
    rows = [(name, block) for name, block in pieces for _ in range(len(block))]
    differs = _differ(everyone, [block for _, block in rows], steps)
    if names := list(dict.fromkeys(rows[index][0] for index in np.flatnonzero(differs.any(0)))):
        ranks = np.flatnonzero(differs[:, [name == names[0] for name, _ in rows]].any(1)).tolist()
        raise MismatchError(
            f"{who}: after step {steps}, {names[0]} differs between rank 0 and {named(ranks)}, so the ranks train "
            f"different models. {len(names)} of {len(parameters)} parameters differ. The usual causes are {causes}a "
            "scheduler, an optimizer step or a checkpoint's load on some ranks only; a learning rate, a clip or a loss "
            "scale that depends on the rank's own data; and code that writes to a parameter. If the replicas are meant "
            "to differ, set compare_replicas = false."
        )


def _is_plain(p: Tensor) -> bool:
    """Leave out what has no values to compare, or holds them in a form of its own, as a quantised weight does."""
    has_values = not p.is_meta and p.layout is torch.strided and (p.is_floating_point() or p.is_complex())
    return has_values and type(p.data) is Tensor and p.numel() > 0


def _differ(everyone: np.ndarray, blocks: list[Tensor], steps: int) -> np.ndarray:
    """Return for each rank and row whether it differs from rank 0's. Products differ by about the rows' distance."""
    walk = 16 * torch.finfo(torch.float32).eps * steps**0.5  # Rounding errors add up like a random walk.
    shares = np.array([max(_TOLERANCE, walk, 2 * torch.finfo(block.dtype).eps) for block in blocks])
    is_finite = np.isfinite(everyone).all(1)
    products, norms = np.where(is_finite[:, None], everyone, 0).transpose(1, 0, 2)
    limits = shares * np.maximum(norms[0], _LEAST_SIZE * np.sqrt([block.shape[1] for block in blocks]))
    result: np.ndarray = (abs(products - products[0]) > limits) | (is_finite != is_finite[0])
    return result
