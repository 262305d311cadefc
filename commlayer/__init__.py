"""One Communicator over interchangeable communication libraries.

Names that need torch load on first use, so importing this package is quick and starts nothing.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from commlayer.errors import (
    BackendUnavailableError,
    CheckpointError,
    CommError,
    CommTimeoutError,
    ConfigError,
    LaunchError,
    MismatchError,
    PeerLostError,
    UnsupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "ConfigError",
    "LaunchError",
    "MismatchError",
    "PeerLostError",
    "ReduceOp",
    "UnsupportedError",
    "Work",
    "available_backends",
    "checkpoint",
    "current",
    "data",
    "device_count",
    "get_device",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_world_size",
    "horovod",
    "init",
    "is_launched",
    "launch",
    "nn",
    "optim",
    "run_ranks",
    "setting_flag",
    "spawn",
]

if TYPE_CHECKING:
    from commlayer import checkpoint, data, horovod, launch, nn, optim
    from commlayer.backend import ReduceOp
    from commlayer.core.communicator import Communicator
    from commlayer.core.registry import available_backends
    from commlayer.core.work import Work
    from commlayer.core.world import current
    from commlayer.jobs.spawning import run_ranks, spawn
    from commlayer.launch.flags import setting_flag
    from commlayer.launch.place import (
        device_count,
        get_device,
        get_local_rank,
        get_local_world_size,
        get_rank,
        get_world_size,
        is_launched,
    )
    from commlayer.launch.startup import init
else:
    _HOMES = {
        "Communicator": "core.communicator",
        "ReduceOp": "backend",
        "Work": "core.work",
        "available_backends": "core.registry",
        "current": "core.world",
        "device_count": "launch.place",
        "get_device": "launch.place",
        "get_local_rank": "launch.place",
        "get_local_world_size": "launch.place",
        "get_rank": "launch.place",
        "get_world_size": "launch.place",
        "init": "launch.startup",
        "is_launched": "launch.place",
        "run_ranks": "jobs.spawning",
        "setting_flag": "launch.flags",
        "spawn": "jobs.spawning",
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _HOMES:
            return import_module(f"{__name__}.{name}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})

    if "torch" in sys.modules:  # With TORCH_DEVICE_BACKEND_AUTOLOAD=0, torch skips the entry point that does this.
        import_module(f"{__name__}.launch.torch_backend").register()
