"""Raises when the replicas of a DistributedDataParallel have drifted apart, or are about to.

A step is a backward pass that averages, and the comparison ends that pass. A forward pass would not do, since one rank
may make some alone.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor

from commlayer import agreement, compat, dynamo
from commlayer.errors import UnsupportedError
from commlayer.nn.ranks import Ranks


class DriftCheck:
    """Compares the parameters of ``ddp.module``, apart from those that ``ignored`` names."""

    def __init__(self, ddp: Any, ignored: Collection[str], ranks: Ranks, *, all_are_used: bool) -> None:
        self._module, self._ignored, self._ranks = ddp.module, ignored, ranks
        #: False where the replicas may differ.
        self.compares = not ddp.averages_weights
        self._steps, self._is_expected = 0, False
        self._earlier: Tensor | None = None
        replicated = self._replicated()
        self._frozen = [(name, p) for name, p in replicated.items() if not p.requires_grad]
        trained = [p for p in replicated.values() if p.requires_grad]
        for p in trained[:1] if all_are_used else trained:
            weakref.finalize(ddp, p.register_post_accumulate_grad_hook(self._on_gradient).remove)

    @dynamo.untraced
    def before_forward(self, averages: bool) -> None:
        """``averages`` is whether this pass's backward pass would."""
        if not averages:
            # Sharpness-aware training perturbs each replica by its own gradient, and then makes the pass that averages.
            if self._earlier is None and self.compares and agreement.is_due(self._steps):
                self._earlier = agreement.summary(self._replicated(), self._steps)
            return
        for name, p in self._frozen:
            if p.requires_grad:
                raise UnsupportedError(
                    f"DistributedDataParallel: {name} was frozen when the model was wrapped, so its gradient would "
                    "not be averaged. Wrap .module again after unfreezing."
                )
        self._is_expected = True

    @dynamo.untraced
    def _on_gradient(self, _parameter: Tensor) -> None:
        if self._is_expected:
            self._is_expected = False
            steps, earlier, self._earlier = self._steps, self._earlier, None
            self._steps += 1
            if self.compares and agreement.is_due(steps):
                compat.after_averaging(functools.partial(self._compare, steps, earlier))

    @dynamo.untraced
    def _compare(self, steps: int, earlier: Tensor | None) -> None:
        all_gather = self._ranks.all_gather
        agreement.require_equal("DistributedDataParallel", self._replicated(), steps, all_gather, earlier=earlier)

    def _replicated(self) -> dict[str, Tensor]:
        ignored = {p for name, p in self._module.named_parameters(remove_duplicate=False) if name in self._ignored}
        return {name: p for name, p in self._module.named_parameters() if p not in ignored}
