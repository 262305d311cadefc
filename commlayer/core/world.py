"""The communicator that ``init()`` made."""

from __future__ import annotations

import torch.distributed as dist

from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError

# `_for_torch` is opened by init_process_group("commlayer"). `_world` is opened by init(), and takes precedence.
_for_torch: Communicator | None = None
_world: Communicator | None = None
_latest: Communicator | None = None


def current() -> Communicator:
    """Return the communicator that `init` made. It is the default wherever ``comm=None``."""
    comm = _world or _of_torch()
    if comm is None:
        raise ConfigError("No communicator is open. Call commlayer.init() first, or pass comm=.")
    return comm


def is_open() -> bool:
    return (_world or _of_torch()) is not None


def belongs_to_torch() -> bool:
    """Whether the current communicator is the one that ``init_process_group`` opened."""
    return _world is None and _of_torch() is not None


def _of_torch() -> Communicator | None:
    if _for_torch is not None and not dist.is_initialized():
        _for_torch.close()  # torch does not tell when it destroys a group of its own backends.
    return _for_torch


def latest() -> Communicator | None:
    """Return the current communicator, or else the last one, which still knows its ranks and device."""
    return _world or _for_torch or _latest


def set_current(comm: Communicator | None, *, for_torch: bool = False) -> None:
    global _for_torch, _latest, _world
    _latest = comm or _latest
    if for_torch:
        _for_torch = comm
    else:
        _world = comm
