"""Raises when a program treats the head's shards as replicas, or the ranks scale its loss differently.

Each rank holds other classes. So two equal shards or gradients show that something has broadcast or averaged them.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from commlayer import agreement, dynamo
from commlayer.core import streams
from commlayer.errors import MismatchError
from commlayer.optim.rows import values_of
from commlayer.shards import Sharded, parameters_of

#: The heads whose next gradient is to be recorded, each with its check.
_recording: weakref.WeakKeyDictionary[Sharded, ShardCheck] = weakref.WeakKeyDictionary()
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
        #: Whether a label has named one of this rank's classes. Equal shards get equal updates until then.
        self._is_labelled = False
        #: The first gradient and factor since the last comparison, and `_is_labelled` at that gradient.
        self._recorded: dict[str, Tensor] = {}
        self._was_labelled = self._wants_factor = False

    def start_from(self, head: Sharded) -> None:
        if head.comm.world_size > 1 and not head.weight.is_meta:
            self._origin = _fingerprint(head.weight, whole=False)

    def note(self, head: Sharded) -> list[float] | None:
        """Begin a call. If the ranks compare in it, return the nine numbers that `compare` reads for each rank."""
        calls, self._calls = self._calls, self._calls + 1
        # The first call finds a broadcast that has followed a load.
        if head.comm.world_size == 1 or not agreement.is_due(max(calls, 1)):
            return None
        start, recorded = _fingerprint(head.weight, whole=False), self._recorded
        self._origin, unknown = start if self._origin is None else self._origin, torch.full_like(start, torch.nan)
        self._recorded, self._wants_factor, _recording[head] = {}, True, self
        parts = [start, self._origin, recorded.get("gradient", unknown), recorded.get("factor", unknown[:1])]
        return [*torch.cat([part.to(start) for part in parts]).tolist(), self._is_labelled, self._was_labelled]

    def end_call(self, head: Sharded, labels: np.ndarray | None, shared_loss: Tensor | None) -> None:
        """Note the labels, and the factor by which this rank will multiply a loss that all ranks share."""
        if not self._is_labelled and labels is not None and head.comm.world_size > 1:
            self._is_labelled = bool(((labels >= head.class_range.start) & (labels < head.class_range.stop)).any())
        if self._wants_factor and shared_loss is not None and shared_loss.requires_grad and not streams.is_capturing():
            shared_loss.register_hook(dynamo.untraced(lambda factor: self._recorded.update(factor=factor.repeat(1))))
        self._wants_factor = False

    def record_gradient(self, gradient: Tensor) -> None:
        self._recorded["gradient"] = _fingerprint(values_of(gradient), whole=True)
        self._was_labelled = self._is_labelled

    def compare(self, head: Sharded, notes: np.ndarray) -> None:
        starts, origins, gradients = (notes[:, first : first + 2].tolist() for first in (0, 2, 4))
        factors, are_labelled, were_labelled = notes[:, 6:].T.tolist()
        updated = [
            start != origin and bool(is_labelled or origins.count(origin) == 1)
            for start, origin, is_labelled in zip(starts, origins, are_labelled, strict=True)
        ]
        # The first rows are equal if the shards started equal and no label has reached them, so look at all rows.
        if _equal_pair(starts, updated):
            wholes = head.comm.all_gather(_fingerprint(head.weight, whole=True)[None]).tolist()
            if pair := _equal_pair(wholes, updated):
                raise MismatchError(f"PartialFC: the centres on ranks {pair} are copies of each other. {_CURE}")
        if pair := _equal_pair(gradients, were_labelled):
            raise MismatchError(f"PartialFC: the centres on ranks {pair} got the same gradient. {_CURE}")
        known = {rank: factor for rank, factor in enumerate(factors) if math.isfinite(factor)}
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


@dynamo.untraced
def record_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Look at a gradient as the optimizer gets it, which is after any averaging."""
    if not _recording or streams.is_capturing():
        return
    parameters = set(parameters_of(optimizer))
    for head in list(_recording):
        if head.weight in parameters and head.weight.grad is not None:
            _recording.pop(head).record_gradient(head.weight.grad)
