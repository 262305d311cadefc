"""Keeps the process that hosts the store alive until its peers have closed or died.

Each peer holds an idle connection to that process. The kernel closes it even if the peer is killed.
"""

from __future__ import annotations

import contextlib
import socket

from torch.distributed import Store

_peers: list[socket.socket] = []


def listen(address: str, port: int) -> socket.socket:
    """Listen on ``address``, or on every interface if it is empty."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def connect(store: Store, rank: int, world_size: int, address: str, timeout: float) -> socket.socket | None:
    """Connect every rank to rank 0 at ``address``. Ranks other than 0 get their socket, to pass to `disconnect`."""
    if rank != 0:
        return socket.create_connection((address, int(store.get("keepalive"))), timeout)
    with listen(address, 0) as listener:
        listener.settimeout(timeout)
        store.set("keepalive", str(listener.getsockname()[1]))
        for _ in range(world_size - 1):
            peer, _ = listener.accept()
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            _peers.append(peer)
    return None


def disconnect(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        # close() alone would leave the connection open in forked data-loader workers.
        connection.shutdown(socket.SHUT_RDWR)


def wait_for_peers() -> None:
    while _peers:
        with _peers.pop() as peer, contextlib.suppress(OSError):
            peer.recv(1)
