"""Reduces an optimizer's gradients as the backward pass produces them."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from commlayer import agreement, compat, dynamo, shards
from commlayer.errors import CommTimeoutError, UnsupportedError
from commlayer.horovod import asynchronous, blocking, in_flight
from commlayer.horovod.basics import matcher
from commlayer.shards import parameters_of

_optimizers = itertools.count()
_CURE = "Call optimizer.synchronize() first, and then step under optimizer.skip_synchronize()."


class Gradients:
    """Counts each parameter's backward passes, and reduces its gradient after the last."""

    def __init__(
        self, optimizer: Any, names: dict[Tensor, str], compression: Any, predivide: float, sparse_as_dense: bool
    ) -> None:
        self._optimizer, self._given_names, self._number = weakref.ref(optimizer), names, next(_optimizers)
        self._compression, self._predivide, self._sparse_as_dense = compression, predivide, sparse_as_dense
        #: The replicated parameters, and those of them that have a hook.
        self._names: dict[Tensor, str] = {}
        self._hooked: set[Tensor] = set()
        self._seen: set[Tensor] = set()
        #: The backward passes that have reached each parameter since the last `synchronize`.
        self.passes = collections.Counter[Tensor]()
        #: The gradient of each reduction that has started, and its version once the result is in it.
        self._started: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        self.is_synchronized = self.is_skipped = False
        self._rounds = 0
        self._find_parameters()

    @property
    def were_used(self) -> bool:
        """Whether the program has waited for a reduction by using its gradient, as a loss scaler does."""
        return bool(self._versions)

    def _find_parameters(self) -> None:
        """Take on the parameters that have been added or unfrozen, which Horovod would leave unreduced."""
        optimizer: Any = self._optimizer()
        parameters = parameters_of(optimizer)
        if not self._seen.issuperset(parameters) and matcher().comm.world_size > 1:
            sharded, self._seen = shards.divided(), set(parameters)
            names = (self._given_names.get(p, f"parameter {index}") for index, p in enumerate(parameters))
            self._names = {p: name for p, name in zip(parameters, names, strict=True) if p not in sharded}
        for p in self._names.keys() - self._hooked:
            if p.requires_grad:  # The hook goes with the optimizer, since a program may make a new one for the model.
                self._hooked.add(p)
                weakref.finalize(optimizer, p.register_post_accumulate_grad_hook(self._arrive).remove)

    @dynamo.untraced
    def _arrive(self, p: Tensor) -> None:
        optimizer: Any = self._optimizer()
        if p in self._started:
            raise AssertionError(
                f"{self._names[p]} got more than backward_passes_per_step gradients before step() or synchronize(). To "
                "add them up first, raise backward_passes_per_step. If a loss scaler has skipped the step, call the "
                "optimizer's zero_grad(), and not the model's."
            )
        self.is_synchronized = False
        self.passes[p] += 1
        if p in self._names and self.passes[p] >= optimizer.backward_passes_per_step:
            self._start(p, optimizer.op)

    def _start(self, p: Tensor, op: int) -> None:
        grad = p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        in_flight.land(grad)  # Another optimizer may have the parameter too.
        name, alias = f"{self._names[p]} of optimizer {self._number}", grad.detach()
        result: Callable[[], Tensor]
        if grad.is_sparse and not self._sparse_as_dense:
            result = asynchronous.sparse_allreduce_async(alias, name, op)
        else:
            compressed, context = self._compression.compress(alias.to_dense())
            handle = asynchronous.allreduce_async_(compressed, None, name, op, 1 / self._predivide, self._predivide)
            result = lambda: self._compression.decompress(handle.wait(), context)  # noqa: E731

        def finish() -> None:
            try:
                value = result()
            except CommTimeoutError as error:
                raise CommTimeoutError(f"{error} If a parameter gets no gradient on some ranks: {_CURE}") from None
            if value is not alias:
                with torch.no_grad():
                    grad.copy_(value.to_sparse(grad.sparse_dim()) if grad.is_sparse else value)
            self._versions[p] = compat.version_of(grad)

        self._started[p] = grad
        in_flight.hold(grad, finish)

    @dynamo.untraced
    def synchronize(self) -> None:
        """Wait for all reductions. A parameter that got no gradient on this rank counts as zeros."""
        optimizer: Any = self._optimizer()
        used = self._versions.keys()
        was_changed = any(compat.version_of(self._started[p]) != self._versions[p] for p in used)
        replaced = [
            p for p, grad in self._started.items() if p.grad is not None and p.grad is not grad and p not in used
        ]
        self._find_parameters()
        late = [p for p in self._names if p not in self._started and (p.requires_grad or p in self.passes)]
        for p in late:
            self._start(p, optimizer.op)
        self.discard()
        self.is_synchronized = True
        # The program has changed some gradients after their reduction, and so has missed those that were not reduced.
        missed = [p for p in late if was_changed and p.grad is not None and p.grad.to_dense().any()]
        if wrong := replaced + missed:
            raise UnsupportedError(
                f"DistributedOptimizer: gradients were changed before that of {self._names[wrong[0]]} was reduced. "
                + _CURE
            )
        if self._names and agreement.is_due(self._rounds) and matcher().comm.context.settings["compare_replicas"]:
            frozen = {p: name for p, name in self._given_names.items() if not p.requires_grad}
            sharded = shards.divided()
            named = {name: p for p, name in (self._names | frozen).items() if p not in sharded}
            causes = "a missing hvd.broadcast_parameters or hvd.broadcast_optimizer_state; "
            agreement.require_equal("DistributedOptimizer", named, self._rounds, self._all_gather, causes)
        self._rounds += 1

    def discard(self) -> None:
        """Wait for the reductions that have started, and count the passes anew."""
        started, self._started = self._started, {}
        self.passes.clear()
        self.is_synchronized = False
        try:
            for grad in started.values():
                in_flight.land(grad)
                in_flight.land(compat.base_of(grad))
        finally:
            self._versions = {}

    def _all_gather(self, row: Tensor) -> Tensor:
        return blocking.allgather(row, f"replicas of optimizer {self._number}")
