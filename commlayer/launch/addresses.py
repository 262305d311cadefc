"""Passes rank 0's address to the others, under launchers that name no place to meet."""

from __future__ import annotations

import http.client
import os
import time
from collections.abc import Callable
from datetime import timedelta

from commlayer.errors import LaunchError
from commlayer.launch.launchers import Launch

#: Takes the address on rank 0 and None elsewhere, and gives rank 0's on every rank.
Courier = Callable[[str | None], str]


def courier_for(launch: Launch, key: str, timeout: timedelta) -> Courier:
    """Find a way that this launcher offers. ``key`` is new to the job, and equal on all ranks."""
    problem = f"Rank {launch.rank} of {launch.world_size} does not know where to meet the others."
    cure = "Set MASTER_ADDR and MASTER_PORT on all ranks, or start the job with commlayer run."
    if launch.launcher == "horovod" and "HOROVOD_GLOO_RENDEZVOUS_PORT" in os.environ:
        return lambda address: _through_horovodrun(address, key, timeout)
    if launch.launcher not in ("openmpi", "mpich"):
        raise LaunchError(f"{problem} {cure}")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(f"{problem} Under mpiexec it needs mpi4py for that (pip install mpi4py). {cure}") from error
    if MPI.COMM_WORLD.Get_size() != launch.world_size:
        raise LaunchError(
            f"mpiexec started {launch.world_size} ranks, but mpi4py sees {MPI.COMM_WORLD.Get_size()}: they come from "
            f"different MPI libraries. Use the mpiexec of {MPI.get_vendor()[0]}, or commlayer run."
        )
    return lambda address: str(MPI.COMM_WORLD.bcast(address))


def _through_horovodrun(address: str | None, key: str, timeout: timedelta) -> str:
    """horovodrun serves a key-value store over HTTP, at ``/scope/key``."""
    host, port = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(host, port, timeout=timeout.total_seconds())
        try:
            connection.request("GET" if address is None else "PUT", f"/commlayer/{key}", address)
            response = connection.getresponse()
            if response.status == http.HTTPStatus.OK:
                return address or response.read().decode()
        finally:
            connection.close()
        time.sleep(0.05)
    raise TimeoutError("timed out waiting for rank 0's address")
