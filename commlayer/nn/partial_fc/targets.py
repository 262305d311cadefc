"""The samples' own classes: their cosines, the margin's logits for them, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from commlayer import compat
from commlayer.nn.margins import AdaptiveMargin, Margin, closed_form
from commlayer.nn.partial_fc.batch import GlobalBatch
from commlayer.nn.partial_fc.centres import Selection, lengths_of, rows_of


class Targets:
    """Applies the margin to the samples whose class is in this shard.

    Every tensor has an entry for each global sample, so no shape depends on the labels, and a margin that draws random
    numbers draws equally many on all ranks. A sample whose class is elsewhere gets some centre of this shard, and its
    results are masked. ``learned`` holds the margin's parameters, or is None if no backward pass follows.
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
        self._is_elsewhere, self._margin, self._units = selection.is_elsewhere, margin, units
        self._rows = rows_of(selection.places, count := selection.sub_centers)
        if selection.size:
            rows = self._rows if selection.rows is None else selection.rows.index_select(0, self._rows)
            centres = weight.index_select(0, rows).to(units.dtype)
        else:
            centres = units.new_zeros(len(self._rows), units.shape[1])
        self._lengths = lengths_of(centres)
        self._directions = centres.div_(self._lengths)
        if count == 1:
            cosines = (self._directions * units).sum(1)
        else:
            cosines, nearest = (self._directions.view(len(units), count, units.shape[1]) * units[:, None]).sum(2).max(1)
            chosen = torch.arange(len(units), device=units.device) * count + nearest
            self._rows, self._lengths, self._directions = self._rows[chosen], self._lengths[chosen], centres[chosen]
        #: `cosines` and `lowered` are 0 where another rank holds the class. `lowered` has the margin, but no scale.
        self.cosines = cosines.masked_fill_(self._is_elsewhere, 0)
        self._slopes: Tensor | float | None
        lowered, self._slopes = closed_form(margin, self.cosines) or (self._with_autograd(batch, learned), None)
        self.lowered = lowered.masked_fill_(self._is_elsewhere, 0)

    def change_of_others(self) -> Callable[[Tensor], Tensor] | None:
        """Return the function that the margin applies to the other classes' cosines, or None."""
        change = self._margin.others(self._seen) if isinstance(self._margin, AdaptiveMargin) else None
        if change is not None:
            with torch.enable_grad():
                self._refuse_other_leaves(change(self._seen[None]), ())
        return change

    def add_gradients(
        self, grad_lowered: Tensor, grad_units: Tensor | None, grad_rows: Tensor | None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Add to ``grad_units`` and ``grad_rows``, if given.

        Return this rank's gradients of the embeddings' norms, if the margin uses those, and of its parameters.
        """
        grad_norms, grad_learned = None, []
        if self._slopes is not None:
            grad_cosines = grad_lowered.mul_(self._slopes)
        else:
            grad_lowered = grad_lowered.masked_fill_(self._is_elsewhere, 0).to(self._result.dtype)
            found = torch.autograd.grad(
                self._result, self._leaves, grad_lowered, retain_graph=True, materialize_grads=True
            )
            grad_cosines, grad_norms, *grad_learned = (grad.contiguous() for grad in found)
        grad_cosines = grad_cosines.masked_fill(self._is_elsewhere, 0)[:, None]
        if grad_units is not None:
            grad_units.addcmul_(self._directions, grad_cosines)
        if grad_rows is not None and len(grad_rows):
            across = torch.addcmul(self._units, self._directions, self.cosines[:, None], value=-1)
            _add_rows(grad_rows, self._rows, across.mul_(grad_cosines / self._lengths))
        return grad_norms, grad_learned

    def _with_autograd(self, batch: GlobalBatch, learned: Mapping[str, Tensor] | None) -> Tensor:
        """Apply a margin that has no closed form, and keep the graph of its result."""
        margin, self._seen = self._margin, self.cosines.clone()
        norms = torch.linalg.vector_norm(batch.embeddings, dim=1)
        if isinstance(margin, AdaptiveMargin):
            if margin.needs_all_cosines:
                batch.comm.all_reduce(self._seen)
            if margin.training and not compat.is_in_backward():  # Activation checkpointing repeats the call there.
                margin.update(self._seen, norms)
        # Differentiate detached aliases of the parameters, so that their hooks run only once, on the whole gradient.
        stand_ins = {name: p.detach().requires_grad_() for name, p in (learned or {}).items()}
        inputs = self._seen.clone().requires_grad_(), norms.requires_grad_()
        self._leaves = *inputs, *stand_ins.values()
        with torch.set_grad_enabled(learned is not None):
            self._result: Tensor = (
                functional_call(margin, stand_ins, inputs) if isinstance(margin, AdaptiveMargin) else margin(inputs[0])
            )
        if learned is not None:
            self._refuse_other_leaves(self._result, self._leaves)
            self._refuse_other_leaves(torch.as_tensor(margin.scale), ())
        return self._result.detach().to(self._units.dtype, copy=True)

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


def _add_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """Like ``index_add_``. A narrower ``target`` gets each row's sum, as rounding after each term loses some."""
    if target.dtype is not values.dtype:
        ordered = rows.sort().values
        values, rows = torch.zeros_like(values).index_add_(0, torch.searchsorted(ordered, rows), values), ordered
    target.index_add_(0, rows, values.to(target.dtype))
