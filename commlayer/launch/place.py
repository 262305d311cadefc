"""A process's place in the job, for code that may run before ``init()``, after ``close()`` or without either."""

from __future__ import annotations

import functools
import os

import torch

from commlayer.core import world
from commlayer.core.settings import load_settings
from commlayer.errors import LaunchError
from commlayer.launch import rendezvous, startup
from commlayer.launch.launchers import detect


def is_launched() -> bool:
    """Whether a launcher started this process, or it has joined other ranks by itself."""
    return get_world_size() > 1 or detect().launcher != "none"


def get_rank() -> int:
    return world.current().rank if world.is_open() else detect().rank


def get_world_size() -> int:
    return world.current().world_size if world.is_open() else detect().world_size


def get_local_rank() -> int:
    """Give this process's index among the ranks on its host. It is no GPU index: `get_device` gives the device."""
    return world.current().local_rank if world.is_open() else _local("local_rank", "rank")


def get_local_world_size() -> int:
    return world.current().local_world_size if world.is_open() else _local("local_world_size", "world_size")


def get_device() -> torch.device:
    """Give the open communicator's device, or the one that a plain ``init()`` would choose."""
    return world.current().device if world.is_open() else _planned(_variables())[0]


def device_count() -> int:
    """Give the number of ranks that this host runs: a launcher's, or else one for each GPU in use, or 1 on the CPU."""
    return get_local_world_size() if is_launched() else _planned(_variables())[1]


def _local(name: str, on_one_host: str) -> int:
    launch = detect()
    value: int | None = getattr(launch, name)
    if value is None and not rendezvous.is_loopback(launch.master_addr or ""):
        raise LaunchError(f"The launcher does not give {name}. Set {name.upper()}, or call commlayer.init() first.")
    return int(getattr(launch, on_one_host)) if value is None else value


def _variables() -> tuple[str | None, ...]:
    names = ("COMMLAYER_BACKEND", "COMMLAYER_DEVICE", "COMMLAYER_DEVICES", "COMMLAYER_CONFIG", "LOCAL_RANK")
    return (os.getcwd(), *map(os.environ.get, names))  # noqa: PTH109


@functools.cache
def _planned(_key: object) -> tuple[torch.device, int]:
    """A script that never calls init() asks for every batch, so the settings file is read once."""
    settings = load_settings({})
    device_type = startup.choose_backend(settings)[2]
    if device_type == "cpu":
        return torch.device("cpu"), 1
    return startup.choose_gpu(get_local_rank(), settings), len(settings["devices"] or ()) or torch.cuda.device_count()
