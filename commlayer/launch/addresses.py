"""This host's addresses, and a broadcast of rank 0's under launchers that set no MASTER_ADDR and MASTER_PORT."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from commlayer.environment import hard_deadline
from commlayer.errors import CommTimeoutError, LaunchError
from commlayer.launch import deadline as deadlines
from commlayer.launch.deadline import Deadline
from commlayer.launch.launchers import Launch

LOOPBACK = "127.0.0.1"

#: Takes the address on rank 0 and None elsewhere, and returns rank 0's address on every rank.
AddressBroadcast = Callable[[str | None], str]


def is_loopback(address: str) -> bool:
    """Judge by the text alone. A host's name often resolves to loopback there, but to its real address elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def resolved(host: str) -> str:
    """Return a host's numeric address, in IPv4 if it has one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def towards(address: str) -> str:
    """Return this host's address on the route to another. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def to_listen_on(name: str) -> str:
    """Return the address at which the ranks will reach this host by ``name``, or "" for every interface.

    The interface is unknown if the name resolves to loopback here, or to a proxy or a translated address.
    """
    if is_loopback(name):
        return LOOPBACK
    with contextlib.suppress(OSError):
        if not is_loopback(address := resolved(name)) and towards(address) == address:
            return address
    return ""


@contextlib.contextmanager
def address_broadcast(launch: Launch, key: str, deadline: Deadline) -> Iterator[AddressBroadcast]:
    """Yield a broadcast through horovodrun or MPI. ``key`` must be new to the job, and equal on all ranks."""
    problem = f"Rank {launch.rank} of {launch.world_size} does not know where to meet the others."
    cure = "Set MASTER_ADDR and MASTER_PORT on all ranks, or start the job with commlayer run."
    if launch.launcher == "horovod" and "HOROVOD_GLOO_RENDEZVOUS_PORT" in os.environ:
        yield lambda address: _through_horovodrun(address, key, deadline)
        return
    if launch.launcher not in ("openmpi", "mvapich", "mpich", "pmi"):
        raise LaunchError(f"{problem} {cure}")
    with _deadline_for_mpi(launch, deadline):
        try:
            mpi = _load_mpi()
        except (ImportError, RuntimeError) as error:
            raise LaunchError(
                f"{problem} Under mpiexec it needs mpi4py for that (pip install mpi4py). {cure}"
            ) from error
        vendor = mpi.get_vendor()[0]
        # MPICH aborts if it is started under Open MPI's launcher.
        fits = not (launch.launcher == "openmpi" and vendor in ("MPICH", "Intel MPI", "MVAPICH"))
        if fits and not mpi.Is_initialized():
            mpi.Init_thread(mpi.THREAD_MULTIPLE)
        if (size := mpi.COMM_WORLD.Get_size() if fits else 1) != launch.world_size:
            raise LaunchError(
                f"mpiexec started {launch.world_size} ranks, but mpi4py's world has {size}: they come from different "
                f"MPI libraries. Use the mpiexec of {vendor}, or commlayer run."
            )
        yield lambda address: str(mpi.COMM_WORLD.bcast(address))


def _load_mpi() -> Any:
    """Import mpi4py's MPI module without starting MPI. mpi4py still finalises MPI at exit."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    return MPI


def _deadline_for_mpi(launch: Launch, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
    """Time MPI_Init from another process, because it holds the GIL while it waits for every rank."""
    advice = "MPI does not say which. With MASTER_ADDR and MASTER_PORT set, or under commlayer run, commlayer names it"
    deadline.address = "MPI's start-up"
    report = (
        f"commlayer.CommTimeoutError: {deadline.who}: after {deadline.seconds:g} s, a rank never arrived. {advice}."
    )
    notice = deadline.notice(deadlines.NOTICE_SECONDS, f"a rank. {advice}")
    return hard_deadline(deadline.seconds, report, None if launch.local_rank else (deadlines.NOTICE_SECONDS, notice))


def _through_horovodrun(address: str | None, key: str, deadline: Deadline) -> str:
    """Broadcast through the key-value store that horovodrun serves over HTTP, at ``/scope/key``."""
    host, port = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    deadline.address, found = f"{host}:{port}", ""

    def is_answered() -> bool:
        nonlocal found
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=deadline.seconds)) as connection:
            try:
                connection.request("GET" if address is None else "PUT", f"/commlayer/{key}", address)
                response = connection.getresponse()
                found = address or response.read().decode()
            except OSError as error:
                raise LaunchError(f"init: horovodrun does not answer at {host}:{port} ({error}).") from error
        return response.status == http.HTTPStatus.OK

    if not deadline.wait_until(is_answered, lambda: "rank 0"):
        raise CommTimeoutError(f"init: after {deadline.seconds:g} s, rank 0 never arrived. Check that it started.")
    return found
