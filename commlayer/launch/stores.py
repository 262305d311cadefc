"""Starts or connects to the torch store at which a job's ranks meet."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

from commlayer import compat
from commlayer.errors import CommTimeoutError, LaunchError
from commlayer.launch import addresses, keepalive, membership
from commlayer.launch.addresses import LOOPBACK, is_loopback
from commlayer.launch.deadline import Deadline
from commlayer.launch.launchers import Launch

#: The port at which `commlayer run` serves the store. A script that sets another MASTER_PORT needs its own store.
LAUNCHERS_PORT = "COMMLAYER_LAUNCHERS_STORE"

# Stores are kept after close(), because a port cannot be bound again while a slower rank still uses the old store.
_stores: dict[tuple[object, ...], dist.Store] = {}


def host_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Serve a store on ``address`` only, whereas torch would listen on every interface. Port 0 takes a free port."""
    try:
        listener = keepalive.listen(address, port)
    except OSError as error:
        raise LaunchError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. Set MASTER_PORT to a free port, or start the "
            "job with commlayer run, which finds one."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address or LOOPBACK, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def launcher_hosts_store(init_method: str | None) -> bool:
    port = os.environ.get("MASTER_PORT")
    offered = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get(LAUNCHERS_PORT, port) == port
    return offered and init_method in (None, "env://")


def store_opener(
    launch: Launch, init_method: str | None, timeout: timedelta, deadline: Deadline
) -> Callable[[], tuple[dist.Store, bool]]:
    """Return a function that connects, and returns the store and whether rank 0 may be its host.

    Call this on the main thread, since it may start MPI. The returned function may run on any thread.
    """
    if dist.is_initialized():
        return lambda: (compat.default_store(), not launcher_hosts_store(None))
    if init_method is not None and init_method.startswith("file://"):
        deadline.address = init_method
        if (init_method,) not in _stores:
            _stores[(init_method,)] = dist.FileStore(unquote(urlsplit(init_method).path), launch.world_size)
        return lambda: (_stores[(init_method,)], False)
    one_host = launch.local_world_size == launch.world_size
    rank_0_hosts = not launcher_hosts_store(init_method)
    if launch.master_addr is None or launch.master_port is None:
        address, port = _on_a_free_port(launch, one_host, timeout, deadline)
    else:
        private = rank_0_hosts and (one_host or is_loopback(launch.master_addr))
        address, port = LOOPBACK if private else launch.master_addr, launch.master_port
        if rank_0_hosts and launch.rank == 0 and (address, port) not in _stores:
            _stores[address, port] = host_store(addresses.to_listen_on(address), port, timeout)
    deadline.address = f"{address}:{port}"

    def connect() -> tuple[dist.Store, bool]:
        if (address, port) not in _stores:
            _wait_for_port(address, port, deadline)
            _stores[address, port] = dist.TCPStore(address, port, None, False, timeout)
        return _stores[address, port], rank_0_hosts

    return connect


def _wait_for_port(address: str, port: int, deadline: Deadline) -> None:
    """Wait until the port accepts connections. torch's own retries overshoot the timeout, and print stack traces."""
    reason = ""

    def is_open() -> bool:
        nonlocal reason
        try:
            socket.create_connection((address, port), 1).close()
        except OSError as error:
            reason = str(error.strerror or error)
            return False
        return True

    if not deadline.wait_until(is_open, lambda: f"rank 0, which is to listen there ({reason})"):
        raise CommTimeoutError(f"{membership.never_arrived([0], deadline)} ({reason})")


def _on_a_free_port(launch: Launch, one_host: bool, timeout: timedelta, deadline: Deadline) -> tuple[str, int]:
    with addresses.address_broadcast(launch, str(len(_stores)), deadline) as broadcast:
        store, mine = None, None
        if launch.rank == 0:
            name = LOOPBACK if one_host else launch.master_addr or socket.gethostname()
            store = host_store(addresses.to_listen_on(name), 0, timeout)
            mine = f"{name} {store.port}"
        address, port = broadcast(mine).split()
    if store is not None:
        _stores[address, int(port)] = store
    return address, int(port)
