"""Data parallelism: torch's, or a backend's own engine behind the same interface."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from commlayer import bridge, compat
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import UnsupportedError
from commlayer.nn.engine import EngineRunner, NoEngine
from commlayer.nn.partial_fc import PartialFC


class DistributedDataParallel(TorchDDP):
    """torch's DDP, with its arguments, on the ranks and backend of ``comm``.

    A backend with an engine of its own runs that where it can; ``algorithm`` and ``optimizers`` go to it.
    ``device_ids`` and ``output_device`` are ignored for a module on the CPU, so one script serves both. The shard of
    a `PartialFC` inside ``module`` is neither broadcast nor averaged.
    """

    _runner: EngineRunner | None = None

    def __init__(
        self,
        module: torch.nn.Module,
        *args: Any,
        comm: Communicator | None = None,
        algorithm: Any = None,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        **kwargs: Any,
    ) -> None:
        options = _changed_options(args, kwargs)
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            options = {name: value for name, value in options.items() if name not in ("device_ids", "output_device")}
        _exclude_heads(module)
        if "process_group" in options or "device_mesh" in options:
            if comm is not None or algorithm is not None:
                raise TypeError("DistributedDataParallel: torch's process_group goes with neither comm nor algorithm.")
            super().__init__(module, **options)
            return
        comm = comm or current()
        runner = _start_engine(module, comm, options, algorithm, optimizers)
        if runner is None:
            super().__init__(module, process_group=bridge.process_group(comm), **options)
        else:
            torch.nn.Module.__init__(self)
            self.module, self._runner = module, runner
            self.device_ids, self.require_backward_grad_sync = options.get("device_ids"), True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._runner is None:
            return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        return self._runner.forward(inputs, kwargs, synchronise=self.require_backward_grad_sync)

    def __getstate__(self) -> Any:
        if self._runner is not None:
            raise TypeError(
                "This DistributedDataParallel cannot be copied. Deep-copy .module, or save the state_dict()."
            )
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._runner is None or name.startswith("_"):
                raise
            if name in ("reducer", "logger", "process_group"):  # What torch's comm hooks and join() reach for.
                raise UnsupportedError(
                    f"This DistributedDataParallel has no {name}: it runs the backend's own engine, or has nothing to "
                    "average. For comm hooks and join(), pass process_group=torch.distributed.group.WORLD."
                ) from None
            return getattr(self._runner.engine, name)


def _changed_options(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give, by name, those of torch's arguments that differ from their defaults."""
    signature = inspect.signature(TorchDDP.__init__)
    given = signature.bind(None, None, *args, **kwargs).arguments
    return {name: value for name, value in list(given.items())[2:] if value is not signature.parameters[name].default}


def _exclude_heads(module: torch.nn.Module) -> None:
    if isinstance(module, PartialFC):
        raise TypeError("DistributedDataParallel: a PartialFC is sharded, not replicated. Wrap the backbone only.")
    heads = [name for name, part in module.named_modules(remove_duplicate=False) if isinstance(part, PartialFC)]
    if heads:
        compat.exclude_from_ddp(module, [f"{name}.weight" for name in heads])


def _start_engine(
    module: torch.nn.Module,
    comm: Communicator,
    options: dict[str, Any],
    algorithm: Any,
    optimizers: Sequence[torch.optim.Optimizer],
) -> EngineRunner | None:
    """Give None where torch's DDP has to do the work."""
    has_engine = comm.context.adapter.defines("data_parallel")
    if algorithm is not None and not has_engine:
        raise UnsupportedError(
            f"DistributedDataParallel: backend {comm.backend!r} has no algorithms to choose from. Leave "
            "algorithm= out, or make the choice in that backend's settings, which other backends ignore."
        )
    excluded = compat.excluded_from_ddp(module)
    if excluded and not any(p.requires_grad for name, p in module.named_parameters() if name not in excluded):
        return EngineRunner(module, comm, options, algorithm, optimizers, NoEngine)
    if not has_engine:
        return None
    try:
        return EngineRunner(module, comm, options, algorithm, optimizers, comm.context.adapter.data_parallel)
    except UnsupportedError as reason:
        if comm.rank == 0:
            _log_once(f"The {comm.backend} engine cannot run this model: {reason}. torch's DDP averages the gradients.")
        return None


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("commlayer").warning(message)
