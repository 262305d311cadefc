"""Wraps a backend's data-parallel engine so that it behaves like torch's DDP."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from commlayer import compat, dynamo
from commlayer.backend import Engine, Replica
from commlayer.core.communicator import Communicator
from commlayer.core.context import Context
from commlayer.errors import MismatchError
from commlayer.nn.replicas import require_alike
from commlayer.profile.timings import Call

_WAIT = "DistributedDataParallel.backward"
# torch's options that this module implements, or that do not change the result.
_HONOURED = frozenset(
    {"device_ids", "output_device", "dim", "broadcast_buffers", "bucket_cap_mb", "gradient_as_bucket_view"}
)


class NoEngine:
    """An engine that does nothing, for a model whose replicated parameters are all frozen. torch's DDP refuses one."""

    def __init__(self, _replica: Replica) -> None: ...
    def listen(self, on: bool) -> None: ...
    def start_step(self) -> None: ...
    def last_gradient_is_ready(self) -> None: ...
    def close(self) -> None: ...


class EngineRunner:
    """Does DDP's work other than averaging: the first broadcast, buffers, moving inputs, and unused parameters.

    The constructor raises `UnsupportedError`, before any hook is set, if the engine cannot run the model.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        comm: Communicator,
        options: dict[str, Any],
        algorithm: Any,
        optimizers: Sequence[torch.optim.Optimizer],
        start: Callable[[Replica], Engine],
        setting: tuple[str, int | None] | None = None,
    ) -> None:
        self._module, self._comm = module, comm
        self._excluded = compat.excluded_from_ddp(module)
        self._moves_inputs = "device_ids" in options
        self._broadcasts_buffers = options.get("broadcast_buffers", True)
        replicated = {name: p for name, p in module.named_parameters() if name not in self._excluded}
        trained = {name: parameter for name, parameter in replicated.items() if parameter.requires_grad}
        require_alike("DistributedDataParallel", replicated, comm)
        comm.broadcast_many([*replicated.values(), *self._buffers()])

        bucket_bytes = int((options.get("bucket_cap_mb") or 25) * 2**20)
        optimizers = [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else optimizers
        obstacle = _obstacle(module, options)
        replica = Replica(list(trained.values()), algorithm, optimizers, bucket_bytes, obstacle, setting)
        self.engine = start(replica)
        self._gradients = _Gradients(trained, self.engine, comm.context)
        self._last_forward_synchronised = True
        weakref.finalize(self, self._gradients.close).atexit = False

    def forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any], *, synchronise: bool) -> Any:
        inputs, kwargs = self._before_forward(inputs, kwargs, synchronise)
        return self._module(*inputs, **kwargs)

    @dynamo.untraced
    def _before_forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any], synchronise: bool) -> tuple[Any, Any]:
        if missing := self._gradients.missing():
            raise MismatchError(
                f"DistributedDataParallel on rank {self._comm.rank}: {', '.join(missing[:5])} got no gradient in the "
                "last backward pass, so the replicas would drift apart. Pass find_unused_parameters=True."
            )
        if self._last_forward_synchronised and (buffers := self._buffers()):
            self._comm.broadcast_many(buffers)
        self._last_forward_synchronised = synchronise and torch.is_grad_enabled()
        if self._last_forward_synchronised:
            # In eval mode, start the step only when a gradient arrives. A step with no backward pass would block the
            # peers.
            self._gradients.expect(start_now=self._module.training)
        return compat.moved_like_ddp(inputs, kwargs, self._comm.device) if self._moves_inputs else (inputs, kwargs)

    def _buffers(self) -> list[torch.Tensor]:
        named = self._module.named_buffers() if self._broadcasts_buffers else ()
        return [buffer for name, buffer in named if name not in self._excluded]


class _Gradients:
    """Tracks a step from its first forward pass to its last gradient. As in torch, only that span synchronises.

    This is a class of its own because the parameters' hooks keep it alive, and must not keep the runner alive.
    """

    def __init__(self, parameters: dict[str, torch.nn.Parameter], engine: Engine, context: Context) -> None:
        self._expected = self._started = False
        self._names = list(parameters)
        self._arrived: set[str] = set()
        self._engine, self._context = engine, context
        self._timed = Call.of(
            (_WAIT, *(p.dtype for p in parameters.values())), sum(p.nbytes for p in parameters.values())
        )
        #: Open while the end of the backward pass waits for the engine.
        self._wait = contextlib.ExitStack()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, name))
            for name, parameter in parameters.items()
        ]

    def expect(self, *, start_now: bool) -> None:
        self._wait.close()  # The wait is still open if the last backward pass raised.
        self._expected = True
        self._engine.listen(True)
        if start_now:
            self._start()

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._engine.start_step()

    @dynamo.untraced
    def _arrive(self, name: str, parameter: torch.Tensor) -> None:
        if not self._expected:
            return
        self._start()
        self._arrived.add(name)
        if len(self._arrived) == len(self._names):
            self._arrived.clear()
            self._expected = self._started = False
            self._engine.last_gradient_is_ready()
            # Start the timeout now, since handing over the last gradient can block on a running bucket.
            self._wait.callback(self._context.monitor.end, self._context.monitor.begin((_WAIT,)))
            self._wait.enter_context(self._context.executor.span(self._timed, parameter, "engine"))
            compat.after_backward(self._end_step)

    @dynamo.untraced
    def _end_step(self) -> None:
        """End the timed wait in a later callback, because the engine waits for the peers in the next one."""
        self._engine.listen(False)
        compat.after_backward(self._wait.close)

    def missing(self) -> list[str]:
        return [name for name in self._names if name not in self._arrived] if self._arrived else []

    def close(self) -> None:
        self._wait.close()
        for hook in self._hooks:
            hook.remove()
        self._engine.close()


def _obstacle(module: torch.nn.Module, options: dict[str, Any]) -> str | None:
    if unsupported := sorted(options.keys() - _HONOURED):
        return f"it has no {unsupported[0]}"
    if any(isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.sparse for part in module.modules()):
        return "it takes no sparse gradients"
    return None
