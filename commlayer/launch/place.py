"""A process's place in the job, for code that may run before ``init()``, after ``close()`` or without either."""

from __future__ import annotations

import functools
import os

import torch
import torch.distributed as dist

from commlayer.core import world
from commlayer.core.settings import load_settings
from commlayer.errors import LaunchError
from commlayer.launch import addresses, startup
from commlayer.launch.launchers import detect


def is_launched() -> bool:
    """Whether a launcher started this process, or it has joined other ranks by itself."""
    return get_world_size() > 1 or detect().launcher != "none"


def get_rank() -> int:
    """Return this process's rank in the whole job. Like the other getters, it also works before `init`."""
    return dist.get_rank() if dist.is_initialized() else (world.latest() or detect()).rank


def get_world_size() -> int:
    """Return the number of ranks in the whole job, which is 1 without a launcher."""
    return dist.get_world_size() if dist.is_initialized() else (world.latest() or detect()).world_size


def get_local_rank() -> int:
    """Return this process's index among the ranks on its host. This is not a GPU index: use `get_device`."""
    return _local("local_rank", get_rank())


def get_local_world_size() -> int:
    """Return the number of the job's ranks on this host."""
    return _local("local_world_size", get_world_size())


def get_device() -> torch.device:
    """Return the communicator's device, or the one that a plain ``init()`` would choose."""
    comm = world.latest()
    return _planned(_variables())[0] if comm is None else comm.device


def device_count() -> int:
    """Return the number of ranks on this host. Without a launcher, that is one for each GPU in use, or 1 on the CPU."""
    return get_local_world_size() if is_launched() else _planned(_variables())[1]


def _local(name: str, on_one_host: int) -> int:
    place = world.latest() or detect()
    value: int | None = getattr(place, name) if place.world_size == get_world_size() else None
    if value is None and not addresses.is_loopback(os.environ.get("MASTER_ADDR", "")):
        raise LaunchError(f"No launcher gives {name}. Set {name.upper()}, or call commlayer.init() first.")
    return on_one_host if value is None else value


def _variables() -> tuple[str | None, ...]:
    names = ("COMMLAYER_BACKEND", "COMMLAYER_DEVICE", "COMMLAYER_DEVICES", "COMMLAYER_CONFIG", "LOCAL_RANK")
    return (os.getcwd(), *map(os.environ.get, names))  # noqa: PTH109


@functools.cache
def _planned(_key: object) -> tuple[torch.device, int]:
    """Return the device and the device count from the settings. It is cached, since scripts ask for every batch."""
    settings = load_settings({})
    device_type = startup.choose_backend(settings)[2]
    if device_type == "cpu":
        return torch.device("cpu"), 1
    return startup.choose_gpu(get_local_rank(), settings), len(settings["devices"] or ()) or torch.cuda.device_count()
