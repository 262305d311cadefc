"""Notices calls that do not end, finds out why, and ends them or the process.

A call only marks itself as under way. This thread looks a few times a second, and asks the peers about a call that it
has seen for two seconds.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent import futures

from commlayer.errors import CommError, MismatchError
from commlayer.watch import exits, reports, stacks
from commlayer.watch.flight_recorder import FlightRecorder, Snapshot
from commlayer.watch.monitor import Monitor
from commlayer.watch.peers import Directory, Peers
from commlayer.watch.reports import Absence, Answers, Wait
from commlayer.watch.store_thread import StoreThread

_TICK_SECONDS = 0.2
_ASK_EVERY_SECONDS = 2.0
_STORE_SECONDS = 1.0
#: Before the timeout, a round asks only this many peers. What one rank finds reaches the rest through the store.
_ASKED_IN_A_ROUND = 16
#: How long an interrupted call has to return, and how long the process lives on after its report.
_GRACE_SECONDS = 1.0


@dataclasses.dataclass
class _Stall:
    seconds: float = 0.0
    rounds: int = 0
    looked_deadlocked: bool = False
    inquiry: asyncio.Task[None] | None = None


class Watchdog:
    def __init__(self, directory: Directory, rank: int) -> None:
        self._monitors: dict[str, Monitor] = {}
        # The thread that has called init() is the one that trains.
        own_stack = functools.partial(stacks.take, threading.current_thread())
        self._peers = Peers(directory, rank, self._state_of, own_stack)
        self._store_thread = StoreThread()
        self._loop = asyncio.SelectorEventLoop()
        self._stopped = False
        self._wake = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="commlayer-watchdog", daemon=True)
        self._thread.start()
        count = len(directory.addresses)
        following = [(rank + step) % count for step in range(1, min(count, _ASKED_IN_A_ROUND + 1))]
        asyncio.run_coroutine_threadsafe(self._peers.greet(following), self._loop).result()

    def watch(self, monitor: Monitor) -> None:
        self._monitors[monitor.group.name] = monitor

    def explain(self, monitor: Monitor, wait: Wait, *, timed_out: bool) -> CommError | None:
        """Name the rank behind an error that a library has raised, where the peers' states show one."""

        async def look() -> CommError | None:
            for pause in (0.0, 0.3):  # A dying process closes its sockets one by one.
                await asyncio.sleep(pause)
                answers = await self._ask(monitor, wait.peers)
                if timed_out:
                    return await self._at_timeout(monitor, wait, answers)
                found = self._difference(monitor, answers) or reports.lost(wait, answers)
                if found := found or reports.silent(answers):
                    return found
            return None

        monitor.verdict = monitor.verdict or asyncio.run_coroutine_threadsafe(look(), self._loop).result()
        return monitor.verdict

    def leave(self, monitor: Monitor) -> MismatchError | None:
        """Publish a communicator's last state, and compare it with those of the ranks that closed before."""
        request, records = self._store_thread.submit(monitor.publish), {}
        with contextlib.suppress(RuntimeError, futures.TimeoutError):  # The store's host may be gone or stopped.
            records = request.result(2 * _STORE_SECONDS)
        request.cancel()
        self._monitors.pop(monitor.group.name, None)
        healthy = {rank: state for rank, state in records.items() if state["closed"] and not state["failed"]}
        return None if monitor.gave_up else reports.difference(healthy, final=True)

    def close(self) -> None:
        self._stopped = True
        self._loop.call_soon_threadsafe(self._wake.set)
        self._thread.join()
        self._store_thread.close()

    def _state_of(self, name: str) -> Snapshot:
        monitor = self._monitors.get(name)
        state = FlightRecorder().snapshot() if monitor is None else monitor.snapshot()
        if not state["waiting"]:  # A rank that waits on another communicator is as little help.
            others = (other for other in list(self._monitors.values()) if other is not monitor)
            state["elsewhere"] = next((call for other in others for call in other.snapshot()["waiting"]), None)
        return state

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._patrol())

    async def _patrol(self) -> None:
        server = await self._peers.serve()
        stalls: dict[tuple[Monitor, object], _Stall] = {}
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
        self, earlier: dict[tuple[Monitor, object], _Stall], passed: float
    ) -> dict[tuple[Monitor, object], _Stall]:
        stalls = {}
        for monitor in list(self._monitors.values()):
            monitor.log.fold()
            for key in monitor.keys():  # noqa: SIM118
                stall = stalls[monitor, key] = earlier.get((monitor, key)) or _Stall(-passed)
                stall.seconds += passed
                left = monitor.group.timeout.total_seconds() - stall.seconds
                # A round just before the timeout would hold up the last one.
                is_due = left <= 0 or (stall.seconds >= (stall.rounds + 1) * _ASK_EVERY_SECONDS and left > 1.5)
                if is_due and (stall.inquiry is None or stall.inquiry.done()):
                    stall.inquiry = asyncio.create_task(self._inquire(monitor, key, stall, is_last=left <= 0))
        return stalls

    async def _inquire(self, monitor: Monitor, key: object, stall: _Stall, *, is_last: bool) -> None:
        if (wait := monitor.wait(key)) is None:
            return
        following = sorted(wait.peers, key=lambda rank: (rank < monitor.rank, rank))
        start = stall.rounds * _ASKED_IN_A_ROUND % max(len(following), 1)
        some = list(itertools.islice(itertools.cycle(following), start, start + min(len(following), _ASKED_IN_A_ROUND)))
        stall.rounds += 1
        answers = await self._ask(monitor, following if is_last else some, wait.peers)
        verdict = monitor.verdict or (
            await self._at_timeout(monitor, wait, answers) if is_last else reports.lost(wait, answers)
        )
        deadlock = self._difference(monitor, answers) if reports.all_are_in_a_call(wait, answers) else None
        # A deadlock must be seen twice: the first time, a call may have been just about to end.
        if verdict is None and deadlock and stall.looked_deadlocked and len(some) == len(following):
            verdict = await self._with_stacks(deadlock, _one_for_each_call(monitor, answers))
        stall.looked_deadlocked = deadlock is not None
        if verdict is not None and monitor.wait(key) is not None:
            await self._end(monitor, key, wait, verdict)

    async def _at_timeout(self, monitor: Monitor, wait: Wait, answers: Answers) -> CommError:
        if (lost := reports.lost(wait, answers)) is not None:
            return lost
        if reports.all_are_in_a_call(wait, answers) and (deadlock := self._difference(monitor, answers)):
            return await self._with_stacks(deadlock, _one_for_each_call(monitor, answers))
        timeout = reports.late(wait, monitor.snapshot(), answers, monitor.group.timeout.total_seconds())
        late = reports.late_ranks(wait, answers)
        # A rank that waits in another call is late because of some other rank, so those that do not come first.
        by_blame = sorted(late, key=lambda rank: (bool(late[rank]["waiting"] or late[rank]["elsewhere"]), rank))
        return await self._with_stacks(timeout, by_blame)

    async def _with_stacks(self, error: CommError, ranks: Sequence[int]) -> CommError:
        return type(error)(f"{error}{stacks.show(await self._peers.stacks(ranks[:_ASKED_IN_A_ROUND]))}")

    def _difference(self, monitor: Monitor, answers: Answers) -> CommError | None:
        states = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}
        return reports.difference({monitor.rank: monitor.snapshot(), **states})

    async def _ask(self, monitor: Monitor, ranks: Sequence[int], needed: Sequence[int] | None = None) -> Answers:
        """A rank writes its record before it stops answering, so the records are read second."""
        answers = await self._peers.ask(ranks, monitor.group.name)
        request, records = asyncio.wrap_future(self._store_thread.submit(monitor.records)), {}
        try:
            records = await asyncio.wait_for(request, _STORE_SECONDS)
        except asyncio.TimeoutError:  # A rank that is gone may then as well have closed in good order.
            answers = {rank: Absence.SILENT if each is Absence.GONE else each for rank, each in answers.items()}
        except RuntimeError:
            pass  # The store has died with its host.
        return answers | {rank: state for rank, state in records.items() if rank in (needed or ranks)}

    async def _end(self, monitor: Monitor, key: object, wait: Wait, verdict: CommError) -> None:
        monitor.verdict = verdict
        monitor.fail(type(verdict), wait.call, verdict)
        self._store_thread.submit(monitor.publish)
        if monitor.adapter is not None and monitor.adapter.interruptible:
            monitor.adapter.interruption = verdict
            await asyncio.sleep(_GRACE_SECONDS)
            if monitor.wait(key) is None:
                return
        exits.say(
            f"commlayer.{type(verdict).__name__}: {monitor.report(wait.call, verdict)}\n"
            f"The library cannot be interrupted, so rank {monitor.rank} exits."
        )
        await asyncio.sleep(_GRACE_SECONDS)  # The peers print their own reports meanwhile.
        exits.exit_now(1)


def _one_for_each_call(monitor: Monitor, answers: Answers) -> list[int]:
    """Give the lowest rank that waits in each of the calls."""
    states = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}
    lowest: dict[tuple[str, ...], int] = {}
    for rank, state in sorted({monitor.rank: monitor.snapshot(), **states}.items()):
        lowest.setdefault(tuple(state["waiting"]), rank)
    return list(lowest.values())
