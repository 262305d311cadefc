"""Raises when a program treats the head's shards as replicas, or the ranks scale its loss differently.

Each rank holds other classes. So two equal shards or gradients show that something has broadcast or averaged them.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from commlayer import agreement, dynamo
from commlayer.core import streams
from commlayer.errors import MismatchError
from commlayer.optim.rows import values_of
from commlayer.shards import Sharded

#: The heads that compare after their present step, each with what it has recorded of that step.
_recording: weakref.WeakKeyDictionary[Sharded, dict[str, Tensor]] = weakref.WeakKeyDictionary()
_CURE = (
    "Each rank holds other classes, so leave head.weight out of every broadcast and average of parameters or "
    "gradients. nn.broadcast_parameters and nn.average_gradients do that."
)


class ShardCheck:
    """Counts a head's calls. Before some, each rank sends the others a note, in the header of its batch."""

    def __init__(self) -> None:
        self._calls = 0
        #: A fingerprint from the first call or the last load. Shards may start equal, as under one seed.
        self._origin: Tensor | None = None
        _watch_optimizers()

    def start_from(self, head: Sharded) -> None:
        if head.comm.world_size > 1 and not head.weight.is_meta:
            self._origin = _fingerprint(head.weight, whole=False)

    def note(self, head: Sharded) -> list[float] | None:
        """Begin a call. If the ranks compare in it, return this rank's `NOTE_WORDS` numbers."""
        calls, self._calls = self._calls, self._calls + 1
        if head.comm.world_size == 1:
            return None
        recorded = _recording.pop(head, {}) if _recording else {}
        if agreement.is_due(calls + 1):
            _recording[head] = {}
        if not agreement.is_due(max(calls, 1)):  # The first call finds a broadcast that has followed a load.
            return None
        start = _fingerprint(head.weight, whole=False)
        self._origin, unknown = start if self._origin is None else self._origin, torch.full_like(start, torch.nan)
        rows = [start, self._origin, recorded.get("gradient", unknown), recorded.get("factor", unknown)]
        return torch.cat([row.to(start) for row in rows]).tolist()

    def watch_factor(self, head: Sharded, loss: Tensor) -> None:
        """Record the factor by which this rank multiplies a loss that all ranks share."""
        if _recording and (recorded := _recording.get(head)) is not None and loss.requires_grad:
            loss.register_hook(dynamo.untraced(lambda factor: recorded.update(factor=factor.repeat(2))))

    def compare(self, head: Sharded, notes: np.ndarray) -> None:
        starts, origins, gradients, factors = notes.reshape(len(notes), -1, 2).transpose(1, 0, 2).tolist()
        updated = [start != origin for start, origin in zip(starts, origins, strict=True)]
        # The first rows are equal if the shards started equal and no label has reached them, so look at all rows.
        if _equal_pair(starts, updated):
            wholes = head.comm.all_gather(_fingerprint(head.weight, whole=True)[None]).tolist()
            if pair := _equal_pair(wholes, updated):
                raise MismatchError(f"PartialFC: the centres on ranks {pair} are copies of each other. {_CURE}")
        if pair := _equal_pair(gradients, [True] * len(gradients)):
            raise MismatchError(f"PartialFC: the centres on ranks {pair} got the same gradient. {_CURE}")
        known = {rank: factor for rank, (factor, _) in enumerate(factors) if math.isfinite(factor)}
        for rank, factor in known.items():
            if not math.isclose(factor, known[first := min(known)], rel_tol=1e-4):
                raise MismatchError(
                    f"PartialFC: rank {first} multiplies the loss by {known[first]:g}, but rank {rank} by {factor:g}, "
                    "which gives wrong gradients. Use one factor, as commlayer.optim.GradScaler does. To weigh the "
                    'ranks\' samples differently, pass reduction="none".'
                )


def _fingerprint(t: Tensor, *, whole: bool) -> Tensor:
    blocks = agreement.blocks_of(t if whole else t[: max(1, agreement.CHUNK // t.shape[1])])
    # One number could be equal by chance, among the pairs of many ranks.
    return torch.stack([agreement.fingerprints(blocks, offset).sum(dtype=torch.float64) for offset in (0, 1)])


def _equal_pair(fingerprints: Sequence[list[float]], counts: list[bool]) -> str | None:
    """Name two ranks with the same values, of which one `counts`. Zeros and overflows may be equal by themselves."""
    firsts: dict[tuple[float, ...], int] = {}
    for rank, numbers in enumerate(fingerprints):
        first = firsts.setdefault(tuple(numbers), rank)
        if first != rank and 0 < abs(numbers[0]) < math.inf and (counts[first] or counts[rank]):
            return f"{first} and {rank}"
    return None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_record_gradients)


@dynamo.untraced
def _record_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Look at a gradient as the optimizer gets it, which is after any averaging."""
    if not _recording or streams.is_capturing():
        return
    parameters = {p for group in optimizer.param_groups for p in group["params"]}
    for head, recorded in list(_recording.items()):
        if head.weight in parameters and head.weight.grad is not None:
            recorded["gradient"] = _fingerprint(values_of(head.weight.grad), whole=True)
