"""The communicator that ``init()`` made."""

from __future__ import annotations

from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError

_world: Communicator | None = None


def current() -> Communicator:
    """Give the communicator that `init` made. It is the default wherever ``comm=None``."""
    if _world is None:
        raise ConfigError("No communicator is open. Call commlayer.init() first, or pass comm=.")
    return _world


def is_open() -> bool:
    return _world is not None


def set_current(comm: Communicator | None) -> None:
    global _world
    _world = comm
