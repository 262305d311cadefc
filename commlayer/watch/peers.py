"""How a rank that has waited for a while asks the others what they are doing.

Each process listens on a port of its own. The kernel tells a dead process from a stopped one, and nothing here
depends on the store or on any one rank. No connection is made while calls end quickly.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from commlayer.watch.flight_recorder import Snapshot
from commlayer.watch.reports import Absence

ANSWER_SECONDS = 1.5
_AT_ONCE = 256

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A data loader's worker would keep the port open, and a dead rank would pass for a stopped one."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_in_child)


class Directory(NamedTuple):
    """Where the job's ranks answer."""

    listener: socket.socket
    #: Each rank's numeric address and port. The address is empty where none is known.
    addresses: Sequence[tuple[str, int]]
    #: Known to the job's ranks only. A question without it gets no answer.
    token: str


class Peers:
    def __init__(self, directory: Directory, rank: int, state_of: Callable[[str], Snapshot]) -> None:
        self._directory, self._state_of = directory, state_of
        #: Hosts that have answered. From any other, a refusal may come from a firewall.
        self._reachable = {directory.addresses[rank][0]}
        _listeners.add(directory.listener)

    async def serve(self) -> asyncio.Server:
        return await asyncio.start_server(self._answer, sock=self._directory.listener, backlog=socket.SOMAXCONN)

    async def greet(self, ranks: Iterable[int]) -> None:
        """Try one of these ranks on each other host."""
        hosts = {self._directory.addresses[rank][0]: rank for rank in ranks}
        await self.ask([rank for host, rank in hosts.items() if host not in self._reachable], "")

    async def ask(self, ranks: Sequence[int], name: str) -> dict[int, Snapshot | Absence]:
        """Give each rank's state on the communicator of that name."""
        slots = asyncio.Semaphore(_AT_ONCE)

        async def ask_one(rank: int) -> Snapshot | Absence:
            async with slots:
                with contextlib.suppress(asyncio.TimeoutError):
                    return await asyncio.wait_for(self._ask(rank, name), ANSWER_SECONDS)
                return Absence.SILENT

        return dict(zip(ranks, await asyncio.gather(*map(ask_one, ranks)), strict=True))

    async def _ask(self, rank: int, name: str) -> Snapshot | Absence:
        host, port = self._directory.addresses[rank]
        if not host:
            return Absence.SILENT
        try:
            reader, writer = await asyncio.open_connection(host, port)
            with contextlib.closing(writer):
                writer.write(f"{self._directory.token} {name}\n".encode())
                state: Snapshot = json.loads(await reader.readline())
        except ConnectionRefusedError:
            return Absence.GONE if host in self._reachable else Absence.SILENT
        except (OSError, ValueError):
            return Absence.SILENT
        self._reachable.add(host)
        return state

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a handler that ends cancelled.
        ignored = (OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ignored):
            token, _, name = (await asyncio.wait_for(reader.readline(), ANSWER_SECONDS)).partition(b" ")
            if hmac.compare_digest(token, self._directory.token.encode()):
                writer.write(json.dumps(self._state_of(name.decode().rstrip("\n"))).encode() + b"\n")
