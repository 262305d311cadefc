"""Closes what is still open when the process exits, and makes one rank's failure end the job."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time

from commlayer.core import world
from commlayer.errors import CommError, PeerLostError
from commlayer.launch import presence
from commlayer.watch import exits


@functools.cache
def handle_exit() -> None:
    atexit.register(_at_exit, os.getpid())


def _at_exit(pid: int) -> None:
    if os.getpid() != pid:  # A forked child shares the connections, and must leave them alone.
        return
    status = exits.failure_status()
    if status and (exits.lost_a_peer or isinstance(getattr(sys, "last_value", None), PeerLostError)):
        time.sleep(1)  # Launchers report the first rank to end, which should be the one that was lost.
    if status or exits.timed_out:
        _abort_mpi_at_exit(status or 1)
    try:
        while world.is_open():
            world.current()._close(wait=not status)
    except CommError as error:
        # Python would print an exception from here, and still exit with status 0.
        print(f"commlayer: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
    if not status and not exits.timed_out:
        presence.wait_for_peers()


def _abort_mpi_at_exit(status: int) -> None:
    """Else MPI_Finalize would wait for ranks that wait for this one, and the job would hang."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
