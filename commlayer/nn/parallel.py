"""Data parallelism: torch's, or a backend's own engine behind the same interface."""

from __future__ import annotations

import functools
import inspect
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from commlayer import compat, shards
from commlayer.bridge import process_group
from commlayer.core.communicator import Communicator
from commlayer.core.settings import ALGORITHMS, load_settings
from commlayer.core.world import current, is_open
from commlayer.errors import ConfigError, UnsupportedError
from commlayer.nn import algorithms
from commlayer.nn.drift import DriftCheck
from commlayer.nn.engine import EngineRunner, NoEngine
from commlayer.nn.partial_fc import PartialFC
from commlayer.nn.ranks import Ranks, TorchGroup

_PLAIN = ALGORITHMS[0]
#: torch's comm hooks that leave each rank its own gradients.
_HOOKS_WITHOUT_AVERAGE = ("post_localSGD_hook", "noop_hook")
#: torch's own methods. `patches.ddp` may replace them with this module's, so ``super()`` could lead back here.
_TORCH: Any = types.SimpleNamespace(**vars(TorchDDP))


class DistributedDataParallel(TorchDDP):
    """torch's DDP, on the ranks and backend of ``comm``.

    The shard of a `PartialFC` inside ``module`` is neither broadcast nor averaged. A backend with an engine of its own,
    such as Bagua, runs that engine where it can. Replicas that have drifted apart raise `MismatchError` in
    ``backward()``.

    Args:
        module: The model to replicate.
        *args: torch's arguments. ``device_ids`` and ``output_device`` are ignored for a module on the CPU.
        comm: The communicator. The default is `commlayer.current`.
        algorithm: Overrides the ``algorithm`` setting. An engine may also take its own algorithm objects.
        optimizers: The optimizers, for those of an engine's algorithms that need them.
        **kwargs: torch's arguments.
    """

    _runner: EngineRunner | None = None
    _drift: DriftCheck | None = None
    _algorithm_name: str | None = None
    #: `algorithm`, under a name that a program's own subclass of torch's class does not use.
    commlayer_algorithm: algorithms.Algorithm | None = None
    #: Whether the replicas may differ between two averages of their weights.
    averages_weights = False

    def __init__(
        self,
        module: torch.nn.Module,
        *args: Any,
        comm: Communicator | None = None,
        algorithm: Any = None,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        **kwargs: Any,
    ) -> None:
        options = changed_options(args, kwargs)
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            options = {name: value for name, value in options.items() if name not in ("device_ids", "output_device")}
        if "process_group" not in options and "device_mesh" not in options:
            self.set_up_replication(super().__init__, module, options, comm or current(), algorithm, optimizers)
        elif comm is None and algorithm is None:
            self.set_up_replication(super().__init__, module, options, None)
        else:
            raise TypeError("DistributedDataParallel: torch's process_group goes with neither comm nor algorithm.")

    def set_up_replication(
        self,
        torchs_init: Callable[..., None],
        module: torch.nn.Module,
        options: dict[str, Any],
        comm: Communicator | None,
        algorithm: Any = None,
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        """Do the constructor's work. Without ``comm``, the group in torch's ``options`` averages the gradients.

        :meta private:
        """
        _exclude_heads(module)
        if comm is None:
            settings = current().context.settings if is_open() else load_settings({})
            if settings["algorithm"] != _PLAIN:
                _log_once(
                    "A DistributedDataParallel with torch's process_group averages gradients, and ignores "
                    f"{settings['algorithm']}."
                )
            name: str | None = _PLAIN
            torchs_init(module, **options)
        else:
            settings, name = comm.context.settings, _chosen(comm, algorithm)
            if "mixed_precision" in options:
                _refuse_a_hook_beside(name)
            if (runner := _start_engine(module, comm, options, algorithm, optimizers, name or _PLAIN)) is None:
                torchs_init(module, **options | {"process_group": options.get("process_group") or process_group(comm)})
                if name not in (None, _PLAIN):
                    self.commlayer_algorithm = algorithms.attach(name, self, comm)
            else:
                torch.nn.Module.__init__(self)
                self.module, self._runner = module, runner
                self.device_ids, self.require_backward_grad_sync = options.get("device_ids"), True
                self.static_graph = self.find_unused_parameters = False  # Frameworks read these.
        shards.wrappers[id(module)], self._algorithm_name = self, name
        self.averages_weights = name is None or not algorithms.keeps_replicas_equal(name)
        if settings["compare_replicas"]:
            self._drift = self._drift_check(comm, options)

    @property
    def algorithm(self) -> algorithms.Algorithm | None:
        """The algorithm that replaces torch's averaging. It is None for plain averaging and for a backend's engine."""
        return self.commlayer_algorithm

    @property
    def runs_an_engine(self) -> bool:
        """Whether the backend's own engine runs in place of torch's."""
        return self._runner is not None

    def _drift_check(self, comm: Communicator | None, options: dict[str, Any]) -> DriftCheck | None:
        """Compare through the channel that the wrapper uses anyway, so that the program's calls keep their order."""
        ranks: Ranks
        if comm is not None and self._runner is not None:
            ranks, ignored = comm, compat.excluded_from_ddp(self.module)
        else:
            ranks, ignored = TorchGroup(self.process_group), self.parameters_to_ignore
        all_are_used = options.keys().isdisjoint({"find_unused_parameters", "static_graph"})
        return DriftCheck(self, ignored, ranks, all_are_used=all_are_used) if ranks.world_size > 1 else None

    def _let_replicas_differ(self) -> None:
        if self._drift is not None:
            self._drift.compares = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._drift is not None and torch.is_grad_enabled():
            self._drift.before_forward(self.require_backward_grad_sync)
        if self.commlayer_algorithm is not None and self.training and torch.is_grad_enabled():
            self.commlayer_algorithm.before_forward()
        if self._runner is None:
            return _TORCH.forward(self, *inputs, **kwargs)
        return self._runner.forward(inputs, kwargs, synchronise=self.require_backward_grad_sync)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        _refuse_a_hook_beside(self._algorithm_name)
        _TORCH.register_comm_hook(self, state, hook)
        if hook.__name__ in _HOOKS_WITHOUT_AVERAGE:
            self.averages_weights = True
            self._let_replicas_differ()

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        _refuse_a_hook_beside(self._algorithm_name)
        _TORCH._register_builtin_comm_hook(self, comm_hook_type)  # noqa: SLF001

    def _get_ddp_logging_data(self) -> Any:
        """Lightning asks for this when training ends."""
        return {} if self._runner is not None else _TORCH._get_ddp_logging_data(self)  # noqa: SLF001

    @property
    def join_process_group(self) -> Any:
        """torch's ``Join`` reads this as it is made."""
        group = self.process_group
        if compat.is_in_join(self):
            if self.commlayer_algorithm is not None:
                raise UnsupportedError(
                    "DistributedDataParallel: join() works with gradient_allreduce only. Use that algorithm, or give "
                    "every rank the same number of steps, as commlayer.data.TrainSampler does."
                )
            self._let_replicas_differ()  # A rank that has joined misses steps, so its optimizer's state differs.
        return group

    def __getstate__(self) -> Any:
        if self._runner is not None or self.commlayer_algorithm is not None:
            raise TypeError(
                "This DistributedDataParallel cannot be copied. Deep-copy .module, or save the state_dict()."
            )
        return _TORCH.__getstate__(self) | {"_drift": None}

    def __getattr__(self, name: str) -> Any:
        try:
            return torch.nn.Module.__getattr__(self, name)
        except AttributeError:
            if self._runner is None or name.startswith("_"):
                raise
            if name in ("reducer", "logger", "process_group"):  # torch's comm hooks and join() use these attributes.
                raise UnsupportedError(
                    f"This DistributedDataParallel has no {name}: it runs the backend's own engine, or has nothing to "
                    "average. For comm hooks and join(), set no algorithm, and pass "
                    "process_group=torch.distributed.group.WORLD."
                ) from None
            return getattr(self._runner.engine, name)


def _refuse_a_hook_beside(algorithm: str | None) -> None:
    if algorithm not in (None, _PLAIN):
        raise ConfigError(
            "DistributedDataParallel: the program asks for a comm hook, or for mixed_precision, which is one. But "
            f"{algorithm} decides how the gradients travel. Remove the hook, or the choice of that algorithm."
        )


def _chosen(comm: Communicator, argument: Any) -> str | None:
    """Return the name of commlayer's algorithm, or None for one of an engine's own, which the engine checks."""
    if argument is None:
        return str(comm.context.settings["algorithm"])
    own = comm.context.group.options.get("algorithm", _PLAIN)
    if comm.context.adapter.algorithms and own not in (_PLAIN, argument):
        raise ConfigError(
            f"DistributedDataParallel: algorithm is {argument!r}, but the setting {comm.backend}.algorithm is "
            f"{own!r}. Remove one."
        )
    if isinstance(argument, str) and argument in ALGORITHMS:
        return argument
    if not comm.context.adapter.defines("data_parallel"):
        raise UnsupportedError(
            f"DistributedDataParallel: backend {comm.backend!r} has no algorithm {argument!r}. Pass one of "
            f"{', '.join(ALGORITHMS)}, or make the choice in a backend's own settings, which other backends ignore."
        )
    return None


def changed_options(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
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
    name: str,
) -> EngineRunner | None:
    """Start the backend's engine, or return None if torch's DDP must run instead."""
    adapter = comm.context.adapter
    excluded = compat.excluded_from_ddp(module)
    if excluded and not any(p.requires_grad for key, p in module.named_parameters() if key not in excluded):
        return EngineRunner(module, comm, options, algorithm, optimizers, NoEngine)
    if not adapter.defines("data_parallel") or name not in (_PLAIN, *adapter.algorithms):
        return None
    setting = None if name == _PLAIN else (name, comm.context.settings["communication_interval"])
    try:
        return EngineRunner(module, comm, options, algorithm, optimizers, adapter.data_parallel, setting)
    except UnsupportedError as reason:
        instead = "torch's DDP averages the gradients" if name == _PLAIN else f"commlayer's own {name} runs"
        if comm.rank == 0:
            _log_once(f"The {comm.backend} engine cannot run this model: {reason}. {instead}.")
        return None


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("commlayer").warning(message)
