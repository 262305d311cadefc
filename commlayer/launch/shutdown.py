"""Closes what is still open when the process exits, and makes one rank's failure end the job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import os
import sys
import time
from typing import Any

from commlayer import patches
from commlayer.core import world
from commlayer.errors import CommError, CommTimeoutError, PeerLostError
from commlayer.launch import keepalive
from commlayer.watch import exits


@functools.cache
def handle_exit() -> None:
    atexit.register(_at_exit, os.getpid())
    os.register_at_fork(after_in_child=functools.partial(patches.apply, patches.Trigger.RANKS))


def _at_exit(pid: int) -> None:
    status, latest = exits.failure_status(), world.latest()
    if os.getpid() != pid:
        if world.is_open() or _running_mpi() is not None:
            # A normal exit would make a forked child wait for threads that it lacks, and finalise its parent's MPI.
            _flush_files()
            exits.exit_now(status)
        return
    failure = None if latest is None else latest.context.failure()
    if status and (failure is PeerLostError or isinstance(getattr(sys, "last_value", None), PeerLostError)):
        time.sleep(1)  # Let the lost rank exit first, since launchers blame the first rank to end.
    try:
        while world.is_open():
            world.current().context.close(wait=not status)
    except CommError as error:
        # Exit explicitly: Python would print an exception from an exit handler, but still exit with status 0.
        exits.print_report(f"commlayer: {error}")
        exits.exit_now(1)
    if status or failure is CommTimeoutError:  # A normal exit would wait for the missing ranks again.
        _abort_mpi_at_exit(status or 1)
    else:
        keepalive.wait_for_peers()


def _flush_files() -> None:
    for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
        with contextlib.suppress(Exception):
            if file not in (sys.stdout, sys.stderr) and file.seekable() and file.writable():
                file.flush()


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _abort_mpi_at_exit(status: int) -> None:
    """Make mpi4py abort at exit. MPI_Finalize would wait for ranks that are waiting for this one."""
    if (mpi := _running_mpi()) is not None and mpi.COMM_WORLD.Get_size() > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
