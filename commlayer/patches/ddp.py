"""Makes torch's own DistributedDataParallel follow the ``algorithm`` setting, under the ``redirect`` setting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from commlayer import patches, shards
from commlayer.core import registry, world
from commlayer.core.communicator import Communicator
from commlayer.core.settings import ALGORITHMS, load_settings
from commlayer.errors import ConfigError
from commlayer.nn import parallel
from commlayer.watch.exits import print_report

_PLAIN = ALGORITHMS[0]
_print_once = functools.cache(print_report)


def initialise(torchs_init: Callable[..., None], ddp: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Stand in for the constructor of torch's class."""
    comm = world.current() if world.is_open() else None
    algorithm = (load_settings({}) if comm is None else comm.context.settings)["algorithm"]
    if isinstance(ddp, parallel.DistributedDataParallel):
        torchs_init(ddp, module, *args, **kwargs)
    elif algorithm == _PLAIN or not dist.is_initialized():
        torchs_init(ddp, module, *args, **kwargs)
        if comm is not None and comm.backend != registry.DEFAULTS[comm.device.type]:
            _announce(comm, "torch's DDP", _PLAIN)
    else:
        options = parallel.changed_options(args, kwargs)
        if comm is None or "device_mesh" in options:
            obstacle = "a device_mesh" if comm else f"the backend {dist.get_backend()!r}, which is not redirected"
            raise ConfigError(f"algorithm is {algorithm!r}, but the program's DDP runs on {obstacle}. Remove one.")
        if options.get("process_group") is dist.group.WORLD:
            del options["process_group"]
        group = options.get("process_group")
        among = comm if group is None else _subgroup(comm, *dist.get_process_group_ranks(group))
        patches.apply(patches.Trigger.ALGORITHM)
        ddp.set_up_replication(functools.partial(torchs_init, ddp), module, options, among)
        _announce(comm, f"the {comm.backend} engine" if ddp.runs_an_engine else "torch's DDP", algorithm)


def remark_on(ddp: Any, algorithm: str) -> None:
    """Say that the setting does not reach torch's class without the redirect."""
    if not isinstance(ddp, parallel.DistributedDataParallel) and dist.get_rank() == 0:
        _print_once(f"commlayer: torch's DDP averages exact gradients. For it to run {algorithm}, pass --redirect.")


def extend(module: Any) -> None:
    """Give torch's class the methods of commlayer's. They act as torch's on an instance that was not set up here."""
    for name, value in vars(parallel.DistributedDataParallel).items():
        if name in ("__getstate__", "__getattr__") or not (name.startswith("__") or name == "algorithm"):
            setattr(module.DistributedDataParallel, name, value)


def require_a_wrapper(comm: Communicator) -> None:
    """Raise at the first optimizer step if the program has made no DDP that could follow the algorithm that is set."""
    algorithm, is_checked = comm.context.settings["algorithm"], False

    def check(*_: object) -> None:
        nonlocal is_checked
        if not is_checked and not shards.wrappers:
            raise ConfigError(
                f"algorithm is {algorithm!r}, but the program has no DistributedDataParallel at its first step, so the "
                "setting can have no effect. Remove it."
            )
        is_checked = True

    if comm.world_size > 1:
        comm.context.after_close.callback(register_optimizer_step_pre_hook(check).remove)


@functools.cache
def _subgroup(comm: Communicator, *ranks: int) -> Communicator:
    return Communicator.over(comm.context.subgroup(ranks, "data-parallel"))


def _announce(comm: Communicator, engine: str, algorithm: str) -> None:
    if comm.rank == 0:
        _print_once(f"commlayer: training on {comm.backend}, with {engine} and {algorithm}.")
