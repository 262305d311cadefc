"""One Communicator over interchangeable communication libraries.

Names that need torch load on first use, so importing this package is quick and starts nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from commlayer.errors import (
    BackendUnavailableError,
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
    "current",
    "init",
    "launch",
    "nn",
    "spawn",
]

if TYPE_CHECKING:
    from commlayer import launch, nn
    from commlayer.backend import ReduceOp
    from commlayer.core.communicator import Communicator
    from commlayer.core.registry import available_backends
    from commlayer.core.work import Work
    from commlayer.core.world import current
    from commlayer.launch.spawning import spawn
    from commlayer.launch.startup import init
else:
    _HOMES = {
        "Communicator": "core.communicator",
        "ReduceOp": "backend",
        "Work": "core.work",
        "available_backends": "core.registry",
        "current": "core.world",
        "init": "launch.startup",
        "spawn": "launch.spawning",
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
