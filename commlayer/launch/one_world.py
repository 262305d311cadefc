"""Keeps the ranks that a launcher has started from forming worlds of their own, in which each would train alone.

This module loads before the program does, so it imports nothing heavy.
"""

from __future__ import annotations

import os

from commlayer.environment import mark_for_launcher
from commlayer.errors import LaunchError
from commlayer.launch.launchers import SIZE_AT_LAUNCH

#: The marks that `commlayer run` looks for when the job has ended.
STARTED, MET = "started", "met"

_has_met = False


def note_world(size: int) -> None:
    global _has_met
    if size >= _launched():
        _has_met = True
        mark_for_launcher(MET)


def require_all_ranks(size: int) -> None:
    """Refuse a first world that is smaller than the job. A rank's own child process may form any world."""
    is_rank = os.getppid() == os.getpgrp()  # The guard is the rank's parent, and leads its process group.
    if size < _launched() and is_rank and not _has_met:
        raise LaunchError(
            f"commlayer run has started {_launched()} ranks, but this one asks for a world of {size}, so they would "
            "train apart. Leave RANK and WORLD_SIZE as the launcher sets them, and pass no other rank or world_size. "
            "If the script takes them from mpi4py, add --backend mpi. For groups that work apart, use comm.split()."
        )


def _launched() -> int:
    return int(os.environ.get(SIZE_AT_LAUNCH, 1))
