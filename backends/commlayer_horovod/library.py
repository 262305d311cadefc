"""Loads Horovod, and starts it under any launcher."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import io
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from commlayer.backend import BackendUnavailableError, Group, LaunchError, mpi_launcher, unaliased, variables

BUILD = "python -m commlayer_horovod.build"
# Horovod sleeps this long between checks of its queue. Its default of 1 ms is most of a small call's time, and 0 takes
# a whole core. On the Gloo controller a shorter cycle does not help.
_MPI_CYCLE_MS = 0.1


@functools.cache
@unaliased()
def load() -> Any:
    """Return the real ``horovod.torch.mpi_ops``, under ``redirect`` too, without starting anything."""
    if importlib.util.find_spec("horovod") is None:
        raise BackendUnavailableError("Horovod is not installed.", BUILD)
    try:
        # Without its compiled extension, horovod.torch still imports. It prints a warning and defines no functions.
        with contextlib.redirect_stdout(io.StringIO()):
            import horovod.torch
    except Exception as error:
        raise BackendUnavailableError(f"Horovod does not load with this torch ({error}).", BUILD) from error
    if not hasattr(horovod.torch, "init"):
        raise BackendUnavailableError("Horovod is installed without its compiled part for torch.", BUILD)
    return horovod.torch.mpi_ops


def controllers(hvd: Any) -> list[str]:
    """Name the controllers that can start, the faster first."""
    usable = {"mpi": hvd.mpi_built() and importlib.util.find_spec("mpi4py") is not None, "gloo": hvd.gloo_built()}
    return [name for name, present in usable.items() if present]


def controller_for(options: Mapping[str, Any], *, under_mpiexec: bool) -> str:
    usable, chosen = controllers(load()), options["controller"]
    if chosen == "auto":
        chosen = "mpi" if "mpi" in usable and (under_mpiexec or "gloo" not in usable) else "gloo"
    if chosen not in usable:
        raise BackendUnavailableError(f"Horovod lacks its {chosen} controller.", f"pip install mpi4py mpich && {BUILD}")
    return str(chosen)


@contextlib.contextmanager
def running(hvd: Any, group: Group, shutdown_seconds: Callable[[], float]) -> Iterator[None]:
    """Run Horovod on the group's ranks. If the user's code has already started it, use it and leave it running.

    ``shutdown_seconds`` returns how long the shutdown may take.
    """
    with contextlib.ExitStack() as stack:
        if not hvd.is_initialized():
            _start(hvd, group, stack)
            # Horovod's exit handler would run before commlayer's, and cut off pending calls.
            atexit.unregister(hvd._basics.shutdown)  # noqa: SLF001
            stack.callback(_shut_down, hvd, shutdown_seconds)
        if (hvd.rank(), hvd.size()) != (group.rank, group.world_size):
            raise LaunchError(
                f"This is rank {group.rank} of {group.world_size}, but Horovod runs as rank {hvd.rank()} of "
                f"{hvd.size()}. Remove the call to hvd.init(): commlayer.init() starts it under any launcher."
            )
        yield


def _shut_down(hvd: Any, shutdown_seconds: Callable[[], float]) -> None:
    """Shut down with a deadline. Horovod's shutdown waits for every rank, including one that is stopped."""
    thread = threading.Thread(target=hvd.shutdown, name="horovod-shutdown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # From Python 3.12, an exit handler cannot start a thread.
        hvd.shutdown()
    else:
        thread.join(shutdown_seconds())
    if thread.is_alive() and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        # Exit before Horovod's destructors run, since they would wait for the same ranks.
        libc.on_exit(libc._exit, None)  # noqa: SLF001


def _start(hvd: Any, group: Group, stack: contextlib.ExitStack) -> None:
    controller = controller_for(group.options, under_mpiexec=mpi_launcher() == "direct")
    settings: dict[str, object] = {"HOROVOD_CONTROLLER": controller, "HOROVOD_CPU_OPERATIONS": controller}
    # commlayer never reuses a call's name, so Horovod's response cache would only fill up and warn.
    settings["HOROVOD_CACHE_CAPACITY"] = os.environ.get("HOROVOD_CACHE_CAPACITY", 0)
    if group.options["cycle_time_ms"] is not None:
        settings["HOROVOD_CYCLE_TIME"] = group.options["cycle_time_ms"]
    elif controller == "mpi" and "HOROVOD_CYCLE_TIME" not in os.environ:
        settings["HOROVOD_CYCLE_TIME"] = _MPI_CYCLE_MS
    if controller == "mpi":
        world = _mpi_world(group)
        with variables(settings):
            hvd.init(world)
        world.Free()  # Horovod has made a copy.
    else:
        with variables(settings | _gloo_variables(group, stack)):
            hvd.init()


def _mpi_world(group: Group) -> Any:
    """Return a communicator for Horovod. mpi4py must start MPI: if Horovod did, a second init would abort."""
    if mpi_launcher() == "outer":
        raise LaunchError(
            "Horovod's MPI controller cannot start: mpiexec started this job's launcher, and not its ranks. Set "
            'horovod.controller = "gloo".'
        )
    from mpi4py import MPI

    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if group.world_size > 1 and MPI.COMM_WORLD.Get_size() != group.world_size:
        raise LaunchError(
            f"The launcher started {group.world_size} ranks, but Horovod's MPI controller sees "
            f"{MPI.COMM_WORLD.Get_size()}. Start the job with commlayer run or the mpiexec of {MPI.get_vendor()[0]}, "
            'or set horovod.controller = "gloo".'
        )
    return (MPI.COMM_WORLD if group.world_size > 1 else MPI.COMM_SELF).Split(0, group.rank)


def _gloo_variables(group: Group, stack: contextlib.ExitStack) -> dict[str, object]:
    """Return the variables that horovodrun would set. Without them, each process becomes rank 0 of 1."""
    if group.rank == 0:
        address = group.address
        group.store.set("horovod", f"{address} {stack.enter_context(_rendezvous_server(group))}")
    address, port = group.store.get("horovod").decode().split()
    hosts = group.hosts()
    mine = next(index for index, members in enumerate(hosts) if group.rank in members)
    local_rank = hosts[mine].index(group.rank)
    across = [members[local_rank] for members in hosts if local_rank < len(members)]
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or group.interface or ""
    return {
        "HOROVOD_RANK": group.rank,
        "HOROVOD_SIZE": group.world_size,
        "HOROVOD_HOSTNAME": f"host{mine}",
        "HOROVOD_LOCAL_RANK": local_rank,
        "HOROVOD_LOCAL_SIZE": len(hosts[mine]),
        "HOROVOD_CROSS_RANK": across.index(group.rank),
        "HOROVOD_CROSS_SIZE": len(across),
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
        "HOROVOD_GLOO_IFACE": os.environ.get("HOROVOD_GLOO_IFACE", interface),
        # Expire after commlayer's report.
        "HOROVOD_GLOO_TIMEOUT_SECONDS": math.ceil(group.timeout.total_seconds()) + 5,
    }


@contextlib.contextmanager
def _rendezvous_server(group: Group) -> Iterator[int]:
    """Serve Horovod's rendezvous, and yield its port."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    with RendezvousHTTPServer((group.address, 0), RendezvousHandler, False) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="horovod-rendezvous", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
