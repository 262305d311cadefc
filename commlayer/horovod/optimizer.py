"""An optimizer that reduces each gradient as the backward pass produces it, and waits for them in ``step()``."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo, shards
from commlayer.horovod import asynchronous
from commlayer.horovod.basics import Average, global_process_set, matcher
from commlayer.horovod.compression import Compression

_optimizers = itertools.count()
#: Keeps each wrapper alive with its optimizer. A program that drops the wrapper and steps the plain optimizer then gets
#: the hooks' error, instead of training unsynchronised.
_wrappers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Return an optimizer of ``optimizer``'s class and groups, whose ``step()`` uses the ranks' average gradient.

    Gradients that are ready together are fused anyway, so ``groups`` and ``num_groups`` change nothing. A head's shard
    is not averaged.
    """
    world_size = matcher(process_set).comm.world_size
    if asynchronous.chosen_op(op, None) != Average and gradient_predivide_factor != 1:
        raise ValueError("DistributedOptimizer: gradient_predivide_factor goes with op=hvd.Average alone.")
    if backward_passes_per_step < 1:
        raise ValueError(
            f"DistributedOptimizer: backward_passes_per_step is {backward_passes_per_step}, not 1 or more."
        )
    names, sharded = _names(optimizer, named_parameters), shards.divided()
    reduced = {p: name for p, name in names.items() if p.requires_grad and p not in sharded and world_size > 1}
    wrapped: Any = object.__new__(_distributed(type(optimizer)))  # type: ignore[arg-type]
    # Leave out a ``step`` that a scheduler has put on the instance, which would bypass the averaging.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped.backward_passes_per_step, wrapped.op = backward_passes_per_step, op
    wrapped.gradients = _Gradients(wrapped, reduced, compression, gradient_predivide_factor, sparse_as_dense)
    _wrappers[optimizer] = wrapped
    return wrapped


def _names(optimizer: torch.optim.Optimizer, given: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    parameters, number = [p for group in optimizer.param_groups for p in group["params"]], next(_optimizers)
    pairs = [(f"parameter {index}", p) for index, p in enumerate(parameters)] if given is None else list(given)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("DistributedOptimizer: named_parameters must be pairs, as model.named_parameters() gives.")
    if twice := [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"DistributedOptimizer: named_parameters has {', '.join(twice)} twice. Names must be unique.")
    names = {p: name for name, p in pairs}
    if unnamed := [list(p.shape) for p in parameters if p not in names]:
        raise ValueError(f"DistributedOptimizer: named_parameters lacks a parameter of shape {unnamed[0]}.")
    return {p: f"{names[p]} of optimizer {number}" for p in parameters}


class _Gradients:
    """Counts each parameter's backward passes, and reduces its gradient after the last."""

    def __init__(
        self, optimizer: Any, names: dict[Tensor, str], compression: Any, predivide: float, sparse_as_dense: bool
    ) -> None:
        self._optimizer, self._names = weakref.proxy(optimizer), names
        self._compression, self._predivide, self._sparse_as_dense = compression, predivide, sparse_as_dense
        #: The backward passes that have reached each parameter since the last `synchronize`.
        self.passes = collections.Counter[Tensor]()
        self._results: dict[Tensor, Callable[[], Tensor]] = {}
        self.is_synchronized = self.is_skipped = False
        for p in names:  # Remove the hooks with the optimizer, since a program may make a new one for the same model.
            weakref.finalize(optimizer, p.register_post_accumulate_grad_hook(self._arrive).remove)

    @dynamo.untraced
    def _arrive(self, p: Tensor) -> None:
        if p in self._results:
            raise AssertionError(
                f"{self._names[p]} got more than backward_passes_per_step gradients before step(). To add them up "
                "first, raise backward_passes_per_step."
            )
        self.passes[p] += 1
        if self.passes[p] >= self._optimizer.backward_passes_per_step:
            self._start(p)

    def _start(self, p: Tensor) -> None:
        grad = p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        name, op = self._names[p], self._optimizer.op
        if grad.is_sparse and not self._sparse_as_dense:
            self._results[p] = asynchronous.sparse_allreduce_async(grad, name, op)
            return
        compressed, context = self._compression.compress(grad.to_dense())
        handle = asynchronous.allreduce_async_(compressed, None, name, op, 1 / self._predivide, self._predivide)
        self._results[p] = lambda: self._compression.decompress(handle.wait(), context)

    @dynamo.untraced
    def synchronize(self) -> None:
        """Wait for all reductions. A parameter that got no gradient on this rank counts as zeros."""
        for p in self._names:
            if p not in self._results:
                self._start(p)
        results, self._results = self._results, {}
        self.passes.clear()
        for p, result in results.items():
            assert p.grad is not None
            if p.grad.is_sparse:
                p.grad = result().to_sparse(p.grad.sparse_dim())
            elif (value := result()) is not p.grad:
                p.grad.detach().copy_(value)
        self.is_synchronized = True


class _Distributed:
    """A mixin that overrides the optimizer's own methods."""

    gradients: _Gradients

    def synchronize(self) -> None:
        """Wait for the gradients now, for instance to clip them. Then step under `skip_synchronize`."""
        self.gradients.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self.gradients.is_skipped = True
        try:
            yield
        finally:
            self.gradients.is_skipped = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes
        self.gradients.passes.clear()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.gradients.is_skipped:
            if self.gradients.is_synchronized:
                warnings.warn(
                    "step() reduces the gradients again after synchronize(). Call it under skip_synchronize().",
                    stacklevel=2,
                )
            self.synchronize()
        self.gradients.is_synchronized = False
        return self.local_step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]  # Otherwise torch would run the step hooks around this method too.

    def local_step(self, *args: Any, **kwargs: Any) -> Any:
        """Step with the gradients as they are."""
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.gradients.passes:
            raise AssertionError(
                "zero_grad() came after backward() and before step() or synchronize(), while gradients are under way."
            )
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def _distributed(kind: type) -> type:
    return type(kind.__name__, (_Distributed, kind), {"__module__": __name__})
