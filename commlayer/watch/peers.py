"""The protocol by which a waiting rank asks the other ranks what they are doing.

Each process listens on a port of its own. A dead process refuses the connection, and a stopped one stays silent.
Nothing here depends on the store or on any one rank, and no connection is made while calls end quickly.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import json
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from commlayer.errors import SECRET_CURE
from commlayer.watch.flight_recorder import Snapshot
from commlayer.watch.reports import Absence
from commlayer.watch.stacks import Stack

ANSWER_SECONDS = 1.5
_AT_ONCE = 256
_LONGEST_QUESTION, _LONGEST_ANSWER = 1 << 16, 1 << 20

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Close the port in a forked child. A loader's worker would keep it open, and a dead rank would seem stopped."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_in_child)  # Python cannot remove a fork hook, so all listeners share one.


class Directory(NamedTuple):
    """The addresses at which the job's ranks answer questions."""

    listener: socket.socket
    #: Each rank's numeric address and port. The address is empty where none is known.
    addresses: Sequence[tuple[str, int]]
    #: The job's name in its store. A question without it gets no answer.
    token: str
    #: The key that follows from the job's secret. A rank shows its stack only to those that have it.
    key: bytes


class Peers:
    def __init__(
        self, directory: Directory, rank: int, state_of: Callable[[str], Snapshot], own_stack: Callable[[], Stack]
    ) -> None:
        self._directory, self._rank, self._state_of = directory, rank, state_of
        self._stack_for = functools.lru_cache(16)(lambda _diagnosis: own_stack())
        #: Hosts that have answered. A refusal from any other host may come from a firewall, not from a dead process.
        self._reachable = {directory.addresses[rank][0]}
        _listeners.add(directory.listener)

    async def serve(self) -> None:
        """Answer until cancelled. asyncio's own server logs thousands of errors a second once descriptors run out."""
        loop, answers = asyncio.get_running_loop(), set()
        with self._directory.listener as listener:
            listener.setblocking(False)
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:
                    await asyncio.sleep(ANSWER_SECONDS)
                else:
                    answers.add(answer := asyncio.create_task(self._answer(connection)))
                    answer.add_done_callback(answers.discard)

    async def probe_hosts(self, ranks: Iterable[int]) -> None:
        """Contact one of these ranks on each other host, to learn which hosts are reachable."""
        hosts = {self._directory.addresses[rank][0]: rank for rank in ranks}
        await self.ask([rank for host, rank in hosts.items() if host not in self._reachable], "")

    async def ask(self, ranks: Sequence[int], name: str) -> dict[int, Snapshot | Absence]:
        """Return each rank's state on the communicator of that name."""
        return await self._ask_all(dict.fromkeys(ranks, f"state {name}"))

    async def stacks(self, ranks: Sequence[int], diagnosis: str) -> dict[int, Stack]:
        """Return the stacks of the ranks that answer, as they were when first asked for the diagnosis of that name."""
        answers = await self._ask_all({rank: f"stack {self._proof(rank)} {diagnosis}" for rank in ranks})
        return {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}

    def _proof(self, rank: int) -> str:
        """Prove the key to one rank. A stranger that poses as that rank cannot use the proof on another."""
        return hmac.digest(self._directory.key, f"stack of rank {rank}".encode(), "sha256").hex()

    async def _ask_all(self, questions: dict[int, str]) -> dict[int, Any]:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def ask_one(rank: int) -> object:
            async with slots:
                with contextlib.suppress(asyncio.TimeoutError):
                    return await asyncio.wait_for(self._ask(rank, questions[rank]), ANSWER_SECONDS)
                return Absence.SILENT

        return dict(zip(questions, await asyncio.gather(*map(ask_one, questions)), strict=True))

    async def _ask(self, rank: int, question: str) -> object:
        host, port = self._directory.addresses[rank]
        if not host:
            return Absence.SILENT
        try:
            reader, writer = await asyncio.open_connection(host, port, limit=_LONGEST_ANSWER)
            with contextlib.closing(writer):
                writer.write(f"{self._directory.token} {question}\n".encode())
                answer = json.loads(await reader.readline())
        except ConnectionRefusedError:
            return Absence.GONE if host in self._reachable else Absence.SILENT
        except (OSError, ValueError):
            return Absence.SILENT
        self._reachable.add(host)
        return answer

    async def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            loop, line = asyncio.get_running_loop(), b""
            while not line.endswith(b"\n") and len(line) < _LONGEST_QUESTION:
                line += await asyncio.wait_for(loop.sock_recv(connection, _LONGEST_QUESTION), ANSWER_SECONDS) or b"\n"
            token, _, question = line.partition(b" ")
            if hmac.compare_digest(token, self._directory.token.encode()):
                subject, _, argument = question.rstrip(b"\n").partition(b" ")
                proof, _, diagnosis = argument.partition(b" ")
                answer: object
                if subject != b"stack":
                    answer = self._state_of(argument.decode())
                elif hmac.compare_digest(proof, self._proof(self._rank).encode()):
                    answer = self._stack_for(diagnosis)
                else:
                    answer = Stack(process="withheld", frames=f"  Its secret differs from this rank's. {SECRET_CURE}")
                await loop.sock_sendall(connection, json.dumps(answer).encode() + b"\n")
