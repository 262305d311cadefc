"""The communicator that ``init()`` made."""

from __future__ import annotations

from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError

# The one that init_process_group("commlayer") opened, and the one from init(), which hides it.
_for_torch: Communicator | None = None
_world: Communicator | None = None


def current() -> Communicator:
    """Give the communicator that `init` made. It is the default wherever ``comm=None``."""
    comm = _world or _for_torch
    if comm is None:
        raise ConfigError("No communicator is open. Call commlayer.init() first, or pass comm=.")
    return comm


def is_open() -> bool:
    return (_world or _for_torch) is not None


def belongs_to_torch() -> bool:
    """Whether the current communicator is the one that ``init_process_group`` opened."""
    return _world is None and _for_torch is not None


def set_current(comm: Communicator | None, *, for_torch: bool = False) -> None:
    global _for_torch, _world
    if for_torch:
        _for_torch = comm
    else:
        _world = comm
