"""An optimizer that reduces each gradient as the backward pass produces it, and waits for them in ``step()``."""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from commlayer.core.settings import ALGORITHMS
from commlayer.errors import ConfigError
from commlayer.horovod import asynchronous, blocking
from commlayer.horovod.basics import Average, global_process_set, matcher
from commlayer.horovod.compression import Compression
from commlayer.horovod.gradients import Gradients
from commlayer.shards import parameters_of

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
    is not averaged. Code that uses a gradient before ``step()`` waits for its average. Replicas that have drifted apart
    raise `commlayer.MismatchError`.
    """
    if (algorithm := matcher(process_set).comm.context.settings["algorithm"]) != ALGORITHMS[0]:
        raise ConfigError(
            f"algorithm is {algorithm!r}, but Horovod's DistributedOptimizer can only average gradients. Remove the "
            "setting, or train with DistributedDataParallel. For 16 bits, pass compression=hvd.Compression.fp16."
        )
    if asynchronous.chosen_op(op, None) != Average and gradient_predivide_factor != 1:
        raise ValueError("DistributedOptimizer: gradient_predivide_factor goes with op=hvd.Average alone.")
    if backward_passes_per_step < 1:
        raise ValueError(
            f"DistributedOptimizer: backward_passes_per_step is {backward_passes_per_step}, not 1 or more."
        )
    names = _names(optimizer, named_parameters)
    wrapped: Any = object.__new__(_distributed(type(optimizer)))  # type: ignore[arg-type]
    # Leave out a ``step`` that a scheduler has put on the instance, which would bypass the averaging.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped.backward_passes_per_step, wrapped.op = backward_passes_per_step, op
    wrapped.gradients = Gradients(wrapped, names, compression, gradient_predivide_factor, sparse_as_dense)
    _wrappers[optimizer] = wrapped
    # The two optimizers share their hooks, so this runs whichever of them loads.
    wrapped.register_load_state_dict_post_hook(
        functools.partial(_after_load, weakref.ref(optimizer), weakref.ref(wrapped))
    )
    return wrapped


def _after_load(plain: weakref.ref[Any], wrapped: weakref.ref[Any], loaded: torch.optim.Optimizer) -> None:
    """Share the new groups and state, since a scheduler may hold the other optimizer."""
    for each in filter(None, (plain(), wrapped())):
        each.param_groups, each.state = loaded.param_groups, loaded.state


def _names(optimizer: torch.optim.Optimizer, given: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    if given is None:
        return {}
    pairs = list(given)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("DistributedOptimizer: named_parameters must be pairs, as model.named_parameters() gives.")
    if twice := [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"DistributedOptimizer: named_parameters has {', '.join(twice)} twice. Names must be unique.")
    names = {p: name for name, p in pairs}
    if unnamed := [list(p.shape) for p in parameters_of(optimizer) if p not in names]:
        raise ValueError(f"DistributedOptimizer: named_parameters lacks a parameter of shape {unnamed[0]}.")
    return names


class _Distributed:
    """A mixin that overrides the optimizer's own methods."""

    gradients: Gradients
    op: int

    def synchronize(self) -> None:
        """Wait for all gradients now. Then step under `skip_synchronize`."""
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

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        gradients = self.gradients
        if closure is not None:
            args = (closure if gradients.is_skipped else functools.partial(self._reducing, closure), *args)
        elif args:
            args = (None, *args)
        if not gradients.is_skipped and (closure is None or gradients.passes):
            if gradients.is_synchronized:
                warnings.warn(
                    "step() reduces the gradients again after synchronize(). Call it under skip_synchronize().",
                    stacklevel=2,
                )
            self.synchronize()
        try:
            return self.local_step(*args, **kwargs)
        finally:
            gradients.is_synchronized = False

    step.hooked = True  # type: ignore[attr-defined]  # Otherwise torch would run the step hooks around this method too.

    def _reducing(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if not self.gradients.is_synchronized:
            self.synchronize()
        if isinstance(self, torch.optim.LBFGS):  # It decides by the loss how far to go, and when to stop.
            return blocking.allreduce(torch.as_tensor(loss).detach(), op=self.op)
        return loss

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.gradients.discard()
        super().load_state_dict(*args, **kwargs)  # type: ignore[misc]

    def local_step(self, *args: Any, **kwargs: Any) -> Any:
        """Step with the gradients as they are."""
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.gradients.were_used:  # A loss scaler has looked at the gradients, and skipped the step.
            self.synchronize()
        if self.gradients.passes:
            raise AssertionError(
                "zero_grad() came after backward() and before step() or synchronize(), while gradients are under way."
            )
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def _distributed(kind: type) -> type:
    return type(kind.__name__, (_Distributed, kind), {"__module__": __name__})
