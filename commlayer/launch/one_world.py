"""Keeps the ranks that a launcher has started from forming worlds of their own, in which each would train alone.

This module loads before the program does, so it imports nothing heavy.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commlayer import imports
from commlayer.environment import mpi_launcher
from commlayer.errors import LaunchError
from commlayer.launch.launchers import SIZE_AT_LAUNCH, detect

#: Names the folder in which `commlayer run` looks for these two marks when the job has ended.
FOLDER = "COMMLAYER_LAUNCHERS_FOLDER"
STARTED, MET = "started", "met"

#: mpi4py's methods whose results are wrong if the other ranks are missing. Programs ask for the size to detect MPI.
_NEEDS_PEERS = re.compile(
    r"(?i)get_rank|.*(barrier|bcast|gather|scatter|reduce|alltoall|scan|send|recv|probe|split|create_(cart|graph|dist|group|inter)).*"
)

_has_met = False


def mark(name: str) -> None:
    if FOLDER in os.environ:
        with contextlib.suppress(OSError):  # The process may have outlived the job whose variable it inherited.
            Path(os.environ[FOLDER], name).touch()


def note_world(size: int) -> None:
    global _has_met
    if size >= _launched():
        _has_met = True
        mark(MET)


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


@functools.cache
def watch_mpi4py() -> None:
    imports.when_imported("mpi4py.MPI", _guard_world)


def _guard_world(mpi: Any) -> None:
    """Make ``COMM_WORLD`` refuse to stand for the job if no mpiexec has started it, and so holds this rank alone."""
    real = mpi.COMM_WORLD
    if not mpi.Is_initialized():  # mpi4py cannot copy a communicator yet, and MPI would end the process.
        for name in ("Init", "Init_thread"):
            setattr(mpi, name, functools.partial(_start_and_guard, mpi, getattr(mpi, name)))
        return
    if mpi.Is_finalized():
        return
    if real.Get_size() > 1:
        note_world(real.Get_size())
    if mpi_launcher() == "direct":
        return
    try:
        size = detect().world_size
    except LaunchError:  # init() reports that. An import is not the place.
        return

    def guarded(name: str) -> Callable[..., Any]:
        def method(comm: Any, *args: Any, **kwargs: Any) -> Any:
            if real.Get_size() == 1:
                raise LaunchError(
                    f"The job has {size} ranks, but mpi4py's COMM_WORLD holds this one alone, so its {name} would be "
                    "wrong. Start the job with commlayer run --backend mpi, or with mpiexec. If this process alone is "
                    "meant, use MPI.COMM_SELF."
                )
            return getattr(mpi.Intracomm, name)(comm, *args, **kwargs)

        return method

    if size > 1:
        methods: dict[str, Any] = {name: guarded(name) for name in filter(_NEEDS_PEERS.fullmatch, dir(real))}
        mpi.COMM_WORLD = type("Intracomm", (mpi.Intracomm,), methods | {"rank": property(methods["Get_rank"])})(real)


def _start_and_guard(mpi: Any, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    provided = start(*args, **kwargs)
    _guard_world(mpi)
    return provided
