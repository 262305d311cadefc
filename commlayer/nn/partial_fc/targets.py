"""The samples' own classes: their cosines, what the margin makes of them, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from commlayer.nn.margins import AdaptiveMargin, Margin
from commlayer.nn.partial_fc.batch import GlobalBatch
from commlayer.nn.partial_fc.centres import Selection, inverse_norms


class Targets:
    """The margin gets an entry for every sample, so one that draws random numbers draws as many on all ranks.

    What counts for a sample is the result of the rank that has its class. ``learned`` are the margin's parameters, or
    None if no backward pass follows.
    """

    def __init__(
        self,
        weight: Tensor,
        units: Tensor,
        batch: GlobalBatch,
        selection: Selection,
        margin: Margin | AdaptiveMargin,
        learned: Mapping[str, Tensor] | None,
    ) -> None:
        self._selection, self._margin, self._units = selection, margin, units.index_select(0, selection.owners)
        centres = weight.index_select(0, selection.own_rows.flatten()).to(units.dtype)
        inverses, shape = inverse_norms(centres), selection.own_rows.shape
        directions = (centres * inverses).view(*shape, units.shape[1])
        self._cosines, self._nearest = (directions * self._units[:, None]).sum(2).max(1)
        chosen = torch.arange(shape[0], device=units.device), self._nearest
        self._directions, self._inverses = directions[chosen], inverses.view(shape)[chosen]
        #: These two have 0 where another rank has the class.
        self.cosines = units.new_zeros(len(units)).index_copy_(0, selection.owners, self._cosines)
        self.logits: Tensor

        self._seen, norms = self.cosines.clone(), torch.linalg.vector_norm(batch.embeddings, dim=1)
        if isinstance(margin, AdaptiveMargin):
            if margin.needs_all_cosines:
                batch.comm.all_reduce(self._seen)
            if margin.training:
                margin.update(self._seen, norms)
        # These stand in for the parameters, whose hooks are to run once, on the whole gradient.
        stand_ins = {name: p.detach().requires_grad_() for name, p in (learned or {}).items()}
        inputs = self._seen.clone().requires_grad_(), norms.requires_grad_()
        self._leaves = *inputs, *stand_ins.values()
        with torch.set_grad_enabled(learned is not None):
            lowered = (
                functional_call(margin, stand_ins, inputs) if isinstance(margin, AdaptiveMargin) else margin(inputs[0])
            )
            self._logits = (lowered * margin.scale).where(selection.positions >= 0, 0)
        if learned is not None:
            self._refuse_other_leaves(self._logits, self._leaves)
            self._refuse_other_leaves(torch.as_tensor(margin.scale), ())
        self.logits = self._logits.detach().to(units.dtype)

    def change_of_others(self, threshold: float | None) -> Callable[[Tensor], Tensor] | None:
        """Give what happens to the other classes' cosines, if anything."""
        change = self._margin.others(self._seen) if isinstance(self._margin, AdaptiveMargin) else None
        if change is not None:
            with torch.enable_grad():
                self._refuse_other_leaves(change(self._seen[None]), ())
        if threshold is None:
            return change

        def filtered(cosines: Tensor) -> Tensor:
            cosines = cosines.masked_fill(cosines > threshold, 0)
            return cosines if change is None else change(cosines)

        return filtered

    def add_gradients(
        self, for_logits: Tensor, for_units: Tensor | None, for_rows: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Add to the two that are wanted. Give this rank's part of the norms' gradient, and of the parameters'."""
        found = torch.autograd.grad(self._logits, self._leaves, for_logits, retain_graph=True, allow_unused=True)
        for_cosines, for_norms, *for_learned = (
            torch.zeros_like(leaf) if grad is None else grad.contiguous()
            for leaf, grad in zip(self._leaves, found, strict=True)
        )
        selection = self._selection
        slopes = for_cosines.index_select(0, selection.owners)[:, None]
        if for_units is not None:
            for_units.index_add_(0, selection.owners, slopes * self._directions)
        if for_rows is not None:
            across = (self._units - self._cosines[:, None] * self._directions) * (slopes * self._inverses[:, None])
            rows = selection.positions.index_select(0, selection.owners) * selection.sub_centers + self._nearest
            for_rows.index_add_(0, rows, across.to(for_rows.dtype))
        return for_norms, for_learned

    def _refuse_other_leaves(self, result: Tensor, leaves: Sequence[Tensor]) -> None:
        nodes: list[Any] = [result.grad_fn]
        seen, found = {None}, {result} if result.is_leaf and result.requires_grad else set()
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                found.update([node.variable] if hasattr(node, "variable") else [])
                nodes += [parent for parent, _ in node.next_functions]
        if found.difference(leaves):
            raise TypeError(
                f"PartialFC: the margin {type(self._margin).__name__} uses a tensor that requires a gradient, which "
                "the head does not compute. Detach it, or make it a parameter that an nn.AdaptiveMargin uses in "
                "forward() alone. The scale cannot be learned."
            )
