"""Notices calls that do not end, finds out why, and ends them or the process.

A call only marks itself as under way. This thread looks a few times a second, and asks the peers about a call that it
has seen for two seconds.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from typing import NoReturn

from commlayer.errors import CommError, MismatchError
from commlayer.watch import reports
from commlayer.watch.flight_recorder import CallLog, State
from commlayer.watch.monitor import Watched
from commlayer.watch.peers import Directory, Peers
from commlayer.watch.reports import Absence, Answers, Wait
from commlayer.watch.store_thread import Errands

_TICK_SECONDS = 0.2
_ASK_EVERY_SECONDS = 2.0
_STORE_SECONDS = 1.0
#: Before the timeout, a round asks only this many peers. What one rank finds reaches the rest through the store.
_ASKED_IN_A_ROUND = 16
#: How long an interrupted call has to return, or the peers have to print their own report, before the process ends.
_GRACE_SECONDS = 1.0


@dataclasses.dataclass
class _Stall:
    seconds: float = 0.0
    rounds: int = 0
    looked_deadlocked: bool = False
    inquiry: asyncio.Task[None] | None = None


class Watchdog:
    def __init__(self, directory: Directory, rank: int) -> None:
        self._watched: dict[str, Watched] = {}
        self._peers = Peers(directory, rank, self._state_of)
        self._errands = Errands()
        self._loop = asyncio.SelectorEventLoop()
        self._stopped = False
        self._wake = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="commlayer-watchdog", daemon=True)
        self._thread.start()
        count = len(directory.addresses)
        following = [(rank + step) % count for step in range(1, min(count, _ASKED_IN_A_ROUND + 1))]
        asyncio.run_coroutine_threadsafe(self._peers.greet(following), self._loop).result()

    def watch(self, watched: Watched) -> None:
        self._watched[watched.group.name] = watched

    def explain(self, watched: Watched, wait: Wait, *, timed_out: bool) -> CommError | None:
        """Name the rank behind an error that a library has raised, where the peers' states show one."""

        async def look() -> CommError | None:
            for pause in (0.0, 0.3):  # A dying process closes its sockets one by one.
                await asyncio.sleep(pause)
                answers = await self._ask(watched, wait.peers)
                if timed_out:
                    return self._at_timeout(watched, wait, answers)
                found = self._difference(watched, answers) or reports.lost(wait, answers)
                if found := found or reports.silent(answers):
                    return found
            return None

        watched.verdict = watched.verdict or asyncio.run_coroutine_threadsafe(look(), self._loop).result()
        return watched.verdict

    def leave(self, watched: Watched) -> MismatchError | None:
        """Publish a communicator's last state, and compare it with those of the ranks that closed before."""
        errand, records = self._errands.submit(watched.publish), {}
        with contextlib.suppress(RuntimeError, futures.TimeoutError):  # The store's host may be gone or stopped.
            records = errand.result(2 * _STORE_SECONDS)
        errand.cancel()
        self._watched.pop(watched.group.name, None)
        healthy = {rank: state for rank, state in records.items() if state["closed"] and not state["failed"]}
        return None if watched.failed else reports.difference(healthy, final=True)

    def close(self) -> None:
        self._stopped = True
        self._loop.call_soon_threadsafe(self._wake.set)
        self._thread.join()
        self._errands.close()

    def _state_of(self, name: str) -> State:
        watched = self._watched.get(name)
        state = CallLog().state() if watched is None else watched.state()
        if not state["waiting"]:  # A rank that waits on another communicator is as little help.
            others = (other for other in list(self._watched.values()) if other is not watched)
            state["elsewhere"] = next((call for other in others for call in other.state()["waiting"]), None)
        return state

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._patrol())

    async def _patrol(self) -> None:
        server = await self._peers.serve()
        stalls: dict[tuple[Watched, object], _Stall] = {}
        while not self._stopped:
            before = time.monotonic()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_SECONDS)
            # Time in which this process was itself stopped, as when a scheduler suspends the job, does not count.
            passed = min(time.monotonic() - before, 5 * _TICK_SECONDS)
            stalls = self._timed(stalls, passed)
        server.close()
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def _timed(
        self, earlier: dict[tuple[Watched, object], _Stall], passed: float
    ) -> dict[tuple[Watched, object], _Stall]:
        stalls = {}
        for watched in list(self._watched.values()):
            watched.log.fold()
            for key in watched.keys():  # noqa: SIM118
                stall = stalls[watched, key] = earlier.get((watched, key)) or _Stall(-passed)
                stall.seconds += passed
                left = watched.group.timeout.total_seconds() - stall.seconds
                # A round just before the timeout would hold up the last one.
                is_due = left <= 0 or (stall.seconds >= (stall.rounds + 1) * _ASK_EVERY_SECONDS and left > 1.5)
                if is_due and (stall.inquiry is None or stall.inquiry.done()):
                    stall.inquiry = asyncio.create_task(self._inquire(watched, key, stall, is_last=left <= 0))
        return stalls

    async def _inquire(self, watched: Watched, key: object, stall: _Stall, *, is_last: bool) -> None:
        if (wait := watched.wait(key)) is None:
            return
        following = sorted(wait.peers, key=lambda rank: (rank < watched.rank, rank))
        start = stall.rounds * _ASKED_IN_A_ROUND % max(len(following), 1)
        some = list(itertools.islice(itertools.cycle(following), start, start + min(len(following), _ASKED_IN_A_ROUND)))
        stall.rounds += 1
        answers = await self._ask(watched, following if is_last else some, wait.peers)
        verdict = watched.verdict or (
            self._at_timeout(watched, wait, answers) if is_last else reports.lost(wait, answers)
        )
        deadlock = self._difference(watched, answers) if reports.all_are_in_a_call(wait, answers) else None
        if verdict is None and stall.looked_deadlocked and len(some) == len(following):
            verdict = deadlock  # Seen twice, so not a call that was just about to end.
        stall.looked_deadlocked = deadlock is not None
        if verdict is not None and watched.wait(key) is not None:
            await self._end(watched, key, wait, verdict)

    def _at_timeout(self, watched: Watched, wait: Wait, answers: Answers) -> CommError:
        deadlock = self._difference(watched, answers) if reports.all_are_in_a_call(wait, answers) else None
        seconds = watched.group.timeout.total_seconds()
        return reports.lost(wait, answers) or deadlock or reports.late(wait, watched.state(), answers, seconds)

    def _difference(self, watched: Watched, answers: Answers) -> CommError | None:
        states = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}
        return reports.difference({watched.rank: watched.state(), **states})

    async def _ask(self, watched: Watched, ranks: Sequence[int], needed: Sequence[int] | None = None) -> Answers:
        """A rank writes its record before it stops answering, so the records are read second."""
        answers = await self._peers.ask(ranks, watched.group.name)
        errand, records = asyncio.wrap_future(self._errands.submit(watched.records)), {}
        try:
            records = await asyncio.wait_for(errand, _STORE_SECONDS)
        except asyncio.TimeoutError:  # A rank that is gone may then as well have closed in good order.
            answers = {rank: Absence.SILENT if each is Absence.GONE else each for rank, each in answers.items()}
        except RuntimeError:
            pass  # The store has died with its host.
        return answers | {rank: state for rank, state in records.items() if rank in (needed or ranks)}

    async def _end(self, watched: Watched, key: object, wait: Wait, verdict: CommError) -> None:
        watched.verdict, watched.failed = verdict, True
        self._errands.submit(watched.publish)
        if watched.backend is not None and watched.backend.interruptible:
            watched.backend.interruption = verdict
            await asyncio.sleep(_GRACE_SECONDS)
            if watched.wait(key) is None:
                return
            _print(watched, wait, verdict)
        else:
            _print(watched, wait, verdict)
            await asyncio.sleep(_GRACE_SECONDS)
        _exit()


def _print(watched: Watched, wait: Wait, verdict: CommError) -> None:
    """Python's own streams may be replaced, or locked by the thread that hangs."""
    report = f"commlayer.{type(verdict).__name__}: {watched.failure(wait.call, verdict)}\n"
    with contextlib.suppress(OSError):
        os.write(2, f"{report}The library cannot be interrupted, so rank {watched.rank} exits.\n".encode())


def _exit() -> NoReturn:
    flusher = threading.Thread(target=lambda: [stream.flush() for stream in (sys.stdout, sys.stderr)], daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        flusher.start()
        flusher.join(0.2)
    os._exit(1)
