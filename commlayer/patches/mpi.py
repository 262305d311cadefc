"""A patch of mpi4py."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from commlayer.environment import mpi_launcher
from commlayer.errors import LaunchError
from commlayer.launch.launchers import detect
from commlayer.launch.one_world import note_world

#: mpi4py's methods whose results are wrong if the other ranks are missing. Programs ask for the size to detect MPI.
_NEEDS_PEERS = re.compile(
    r"(?i)get_rank|.*(barrier|bcast|gather|scatter|reduce|alltoall|scan|send|recv|probe|split|create_(cart|graph|dist|group|inter)).*"
)


def guard_world(mpi: Any) -> None:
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
    guard_world(mpi)
    return provided
