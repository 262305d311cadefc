"""The samples' own classes: their cosines, the margin's logits for them, and their gradients."""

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
    """Applies the margin to the samples whose class is in this shard.

    The margin gets an entry for every global sample, so a margin that draws random numbers draws equally many on all
    ranks. Only the result on the rank that holds a sample's class is used. ``learned`` holds the margin's parameters,
    or is None if no backward pass follows.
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
        #: `cosines` and `logits` are 0 where another rank holds the class.
        self.cosines = units.new_zeros(len(units)).index_copy_(0, selection.owners, self._cosines)
        self.logits: Tensor

        self._seen, norms = self.cosines.clone(), torch.linalg.vector_norm(batch.embeddings, dim=1)
        if isinstance(margin, AdaptiveMargin):
            if margin.needs_all_cosines:
                batch.comm.all_reduce(self._seen)
            if margin.training:
                margin.update(self._seen, norms)
        # Differentiate detached aliases of the parameters, so that their hooks run only once, on the whole gradient.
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
        """Return the function to apply to the other classes' cosines, or None."""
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
        self, grad_logits: Tensor, grad_units: Tensor | None, grad_rows: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Add to ``grad_units`` and ``grad_rows``, if given.

        Return this rank's gradients of the norms and parameters.
        """
        found = torch.autograd.grad(self._logits, self._leaves, grad_logits, retain_graph=True, allow_unused=True)
        grad_cosines, grad_norms, *grad_learned = (
            torch.zeros_like(leaf) if grad is None else grad.contiguous()
            for leaf, grad in zip(self._leaves, found, strict=True)
        )
        selection = self._selection
        grad_scores = grad_cosines.index_select(0, selection.owners)[:, None]
        if grad_units is not None:
            grad_units.index_add_(0, selection.owners, grad_scores * self._directions)
        if grad_rows is not None:
            across = (self._units - self._cosines[:, None] * self._directions) * (grad_scores * self._inverses[:, None])
            rows = selection.positions.index_select(0, selection.owners) * selection.sub_centers + self._nearest
            grad_rows.index_add_(0, rows, across.to(grad_rows.dtype))
        return grad_norms, grad_learned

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
