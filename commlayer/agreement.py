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
#: The elements that share a fingerprint.
CHUNK = 2**16
_CPU_ROWS, _GPU_ROWS = 4, 64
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
    """Cut a tensor into matrices whose rows have up to `CHUNK` elements. A block may be copied to float32."""
    t = torch.view_as_real(t.detach().resolve_conj()) if t.is_complex() else t.detach()
    if t.numel() <= CHUNK:
        return [t.reshape(1, t.numel())]
    t, whole = t.reshape(-1), t.numel() - t.numel() % CHUNK
    blocks = t[:whole].view(-1, CHUNK).split(_CPU_ROWS if t.is_cpu else _GPU_ROWS)
    return [*blocks, t[None, whole:]] if whole < len(t) else list(blocks)


def fingerprints(blocks: list[Tensor], offset: int) -> Tensor:
    """Return each row's product with fixed random weights."""
    device = blocks[0].device
    with torch.autocast(device.type, enabled=False):
        products = [block.float().mv(_weights(block.device)[offset : offset + block.shape[1]]) for block in blocks]
    return torch.cat([each.to(device) for each in products])


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Return values between 0.5 and 1.5 with random signs, so that every element counts."""
    drawn = np.random.default_rng(0).random(CHUNK + _OFFSETS, np.float32) * 2 - 1
    return torch.from_numpy(drawn + np.copysign(np.float32(0.5), drawn)).to(device, non_blocking=True)


def summary(parameters: Mapping[str, Tensor], steps: int) -> Tensor | None:
    """Return the numbers that `require_equal` would compare now."""
    blocks = [block for _, block in _pieces(parameters)]
    return fingerprints(blocks, steps % _OFFSETS) if blocks else None


def require_equal(
    who: str,
    parameters: Mapping[str, Tensor],
    steps: int,
    all_gather: Callable[[Tensor], Tensor],
    causes: str = "",
    earlier: Tensor | None = None,
) -> None:
    """Raise on all ranks if a parameter differs between them beyond rounding. ``causes`` extends the usual ones.

    A parameter must also have differed at an ``earlier`` `summary`, since a program may perturb it for one pass.
    """
    if (now := summary(parameters, steps)) is None:
        return
    products = all_gather(torch.stack([now, now if earlier is None else earlier])[None]).cpu().numpy()
    if (products == products[0]).all():
        return
    pieces = _pieces(parameters)
    norms = torch.cat([torch.linalg.vector_norm(block.float(), dim=1).to(now.device) for _, block in pieces])
    rows = [(name, block) for name, block in pieces for _ in range(len(block))]
    differs = _differ(products, all_gather(norms[None])[0].cpu().numpy(), [block for _, block in rows], steps)
    if names := list(dict.fromkeys(rows[index][0] for index in np.flatnonzero(differs.any(0)))):
        ranks = np.flatnonzero(differs[:, [name == names[0] for name, _ in rows]].any(1)).tolist()
        raise MismatchError(
            f"{who}: after step {steps}, {names[0]} differs between rank 0 and {named(ranks)}, so the ranks train "
            f"different models. {len(names)} of {len(parameters)} parameters differ. The usual causes are {causes}a "
            "scheduler, an optimizer step or a checkpoint's load on some ranks only; a learning rate, a clip or a loss "
            "scale that depends on the rank's own data; and code that writes to a parameter. If the replicas are meant "
            "to differ, set compare_replicas = false."
        )


def _pieces(parameters: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return [(name, block) for name, p in parameters.items() if _is_plain(p) for block in blocks_of(p)]


def _is_plain(p: Tensor) -> bool:
    """Leave out what has no values to compare, or holds them in a form of its own, as a quantised weight does."""
    has_values = not p.is_meta and p.layout is torch.strided and (p.is_floating_point() or p.is_complex())
    return has_values and type(p.data) is Tensor and p.numel() > 0


def _differ(products: np.ndarray, norms: np.ndarray, blocks: list[Tensor], steps: int) -> np.ndarray:
    """Return for each rank and row whether it differs from rank 0's. Products differ by about the rows' distance."""
    walk = 16 * torch.finfo(torch.float32).eps * steps**0.5  # Rounding errors add up like a random walk.
    shares = np.array([max(_TOLERANCE, walk, 2 * torch.finfo(block.dtype).eps) for block in blocks])
    limits = shares * np.maximum(norms, _LEAST_SIZE * np.sqrt([block.shape[1] for block in blocks]))
    products = np.where(is_finite := np.isfinite(products), products, 0)
    result: np.ndarray = ((abs(products - products[0]) > limits) | (is_finite != is_finite[0])).all(1)
    return result
