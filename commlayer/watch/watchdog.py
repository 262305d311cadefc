"""The watchdog: a thread that notices stalled calls, finds the cause, and interrupts the call or ends the process.

A call only marks itself as running. The watchdog checks those marks five times a second, and asks the peers for their
states once a call has run for two seconds.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from concurrent import futures

from commlayer.environment import mark_leaving
from commlayer.errors import CommError, MismatchError
from commlayer.watch import exits, reports, stacks
from commlayer.watch.flight_recorder import FlightRecorder, Snapshot
from commlayer.watch.monitor import Monitor
from commlayer.watch.peers import Directory, Peers
from commlayer.watch.reports import Absence, Answers, Diagnosis, Wait
from commlayer.watch.store_thread import StoreThread

_TICK_SECONDS = 0.2
_ASK_EVERY_SECONDS = 2.0
_STORE_SECONDS = 1.0
#: Before the timeout, each round asks only this many peers. One rank's diagnosis reaches the rest through the store.
_ASKED_IN_A_ROUND = 16
#: How long an interrupted call has to return, and how long the process lives on after its report.
_GRACE_SECONDS = 1.0


@dataclasses.dataclass
class _Stall:
    seconds: float = 0.0
    rounds: int = 0
    looked_deadlocked: bool = False
    task: asyncio.Task[None] | None = None


class Watchdog:
    def __init__(self, directory: Directory, rank: int) -> None:
        self._monitors: dict[str, Monitor] = {}
        # Report the stack of the thread that called init(), which is the one that trains.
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
        asyncio.run_coroutine_threadsafe(self._peers.probe_hosts(following), self._loop).result()

    def watch(self, monitor: Monitor) -> None:
        self._monitors[monitor.group.name] = monitor

    def explain(self, monitor: Monitor, wait: Wait, *, timed_out: bool) -> CommError | None:
        """After a library's error, ask the peers for the cause. Return an error that names a rank, if one is found."""

        async def look() -> None:
            for pause in (0.0, 0.3):  # A dying process closes its sockets one by one.
                await asyncio.sleep(pause)
                answers = await self._ask(monitor, wait.peers)
                if timed_out:
                    diagnosis: Diagnosis | None = _at_timeout(monitor, wait, answers)
                else:
                    diagnosis = reports.disconnected(wait, monitor.rank, monitor.snapshot(), answers)
                if diagnosis is not None:
                    monitor.diagnose(diagnosis, await self._stacks(diagnosis))
                    return

        if monitor.diagnosis is None:
            asyncio.run_coroutine_threadsafe(look(), self._loop).result()
        return monitor.diagnosis

    def leave(self, monitor: Monitor) -> MismatchError | None:
        """Publish a communicator's last state, and compare it with those of the ranks that closed before."""
        request, records = self._store_thread.submit(monitor.publish), {}
        with contextlib.suppress(RuntimeError, futures.TimeoutError):  # The store's host may be gone or stopped.
            records = request.result(self._store_thread.time_left(2 * _STORE_SECONDS))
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
        if not state["waiting"]:  # The rank may be stuck on another communicator, so report that call.
            others = (other for other in list(self._monitors.values()) if other is not monitor)
            state["elsewhere"] = next((wait.call for other in others for wait in other.waits().values()), None)
        return state

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._watch_loop())

    async def _watch_loop(self) -> None:
        server = asyncio.create_task(self._peers.serve())
        stalls: dict[tuple[Monitor, object], _Stall] = {}
        while not self._stopped:
            before = time.monotonic()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_SECONDS)
            # Time in which this process was itself stopped, as when a scheduler suspends the job, does not count.
            passed = min(time.monotonic() - before, 5 * _TICK_SECONDS)
            stalls = self._advance_timers(stalls, passed)
        server.cancel()
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def _advance_timers(
        self, earlier: dict[tuple[Monitor, object], _Stall], passed: float
    ) -> dict[tuple[Monitor, object], _Stall]:
        stalls = {}

        def advanced(monitor: Monitor, key: object) -> _Stall:
            stall = stalls[monitor, key] = earlier.get((monitor, key)) or _Stall(seconds=-passed)
            stall.seconds += passed
            return stall

        for monitor in list(self._monitors.values()):
            monitor.log.fold()
            if count := monitor.torch_count():
                stall = advanced(monitor, f"torch's call {count}")
                if stall.seconds >= monitor.group.timeout.total_seconds() and stall.task is None:
                    stall.task = asyncio.create_task(self._report_on_torchs_group(monitor, count))
            for key in monitor.waits():
                stall = advanced(monitor, key)
                left = monitor.group.timeout.total_seconds() - stall.seconds
                # Skip a round just before the timeout, which would delay the final one.
                is_due = left <= 0 or (stall.seconds >= (stall.rounds + 1) * _ASK_EVERY_SECONDS and left > 1.5)
                if is_due and (stall.task is None or stall.task.done()):
                    stall.task = asyncio.create_task(self._diagnose(monitor, key, stall, is_last=left <= 0))
        return stalls

    async def _diagnose(self, monitor: Monitor, key: object, stall: _Stall, *, is_last: bool) -> None:
        if (wait := monitor.waits().get(key)) is None:
            return
        asked = wait.peers if is_last else _peers_for_round(wait.peers, monitor.rank, stall.rounds)
        stall.rounds += 1
        answers = await self._ask(monitor, asked, wait.peers)
        diagnosis = monitor.shared_diagnosis or (
            _at_timeout(monitor, wait, answers) if is_last else reports.lost(wait, answers)
        )
        deadlock = reports.deadlock(wait, monitor.rank, monitor.snapshot(), answers)
        # Report a deadlock only when it is seen twice: the first time, a call may have been about to end.
        if diagnosis is None and stall.looked_deadlocked and len(wait.peers) <= _ASKED_IN_A_ROUND:
            diagnosis = deadlock
        stall.looked_deadlocked = deadlock is not None
        if diagnosis is not None:
            shown = await self._stacks(diagnosis)
            if key in monitor.waits():
                await self._interrupt_or_exit(monitor, key, wait, monitor.diagnose(diagnosis, shown))

    async def _report_on_torchs_group(self, monitor: Monitor, count: int) -> None:
        """Name the late ranks, once this rank's count in torch's own NCCL group has stood for the whole timeout.

        Those calls do not pass through commlayer. torch's watchdog later ends the process, but names no rank.
        """
        answers = await self._peers.ask(monitor.peers, monitor.group.name)
        # Ask a silent rank again, since one that is merely busy may hold the GIL for a while.
        answers |= await self._peers.ask(reports.silent_ranks(answers), monitor.group.name)
        diagnosis = reports.late_in_torchs_group(count, answers, monitor.group.timeout.total_seconds())
        if diagnosis is not None and monitor.torch_count() == count:
            error = diagnosis.error(await self._stacks(diagnosis))
            call = f"call #{count} of torch's process group"
            exits.print_report(f"commlayer.{diagnosis.kind}: {monitor.report(call, error)}")

    async def _stacks(self, diagnosis: Diagnosis) -> str:
        """Ask the suspects with this rank's own proof of the secret, also for a diagnosis that a peer has made."""
        return stacks.show(await self._peers.stacks(diagnosis.suspects[:_ASKED_IN_A_ROUND], diagnosis.name))

    async def _ask(self, monitor: Monitor, ranks: Sequence[int], needed: Sequence[int] | None = None) -> Answers:
        """Ask the ranks, and then read the records: a rank publishes its record before it stops answering."""
        answers = await self._peers.ask(ranks, monitor.group.name)
        request, records = asyncio.wrap_future(self._store_thread.submit(monitor.records)), {}
        try:
            records = await asyncio.wait_for(request, self._store_thread.time_left(_STORE_SECONDS))
        # Without the records, a rank that is gone may have closed normally, so do not report it as dead.
        except asyncio.TimeoutError:
            answers = {rank: Absence.SILENT if each is Absence.GONE else each for rank, each in answers.items()}
        except RuntimeError:
            pass  # The store has died with its host.
        return answers | {rank: state for rank, state in records.items() if rank in (needed or ranks)}

    async def _interrupt_or_exit(self, monitor: Monitor, key: object, wait: Wait, diagnosis: CommError) -> None:
        monitor.fail(type(diagnosis), wait.call, diagnosis)
        self._store_thread.submit(monitor.publish)
        if monitor.adapter is not None and monitor.adapter.interruptible:
            monitor.adapter.interruption = diagnosis
            await asyncio.sleep(_GRACE_SECONDS)
            if key not in monitor.waits():
                return
        exits.print_report(
            f"commlayer.{type(diagnosis).__name__}: {monitor.report(wait.call, diagnosis)}\n"
            f"The library cannot be interrupted, so rank {monitor.rank} exits."
        )
        mark_leaving()
        await asyncio.sleep(_GRACE_SECONDS)  # Give the peers time to print their own reports.
        exits.exit_now(1)


def _peers_for_round(peers: Sequence[int], rank: int, number: int) -> list[int]:
    """Return the next few peers to ask. Each rank starts after itself, so that the questions are spread evenly."""
    ordered = sorted(peers, key=lambda peer: (peer < rank, peer))
    start = number * _ASKED_IN_A_ROUND
    return [ordered[(start + step) % len(ordered)] for step in range(min(len(ordered), _ASKED_IN_A_ROUND))]


def _at_timeout(monitor: Monitor, wait: Wait, answers: Answers) -> Diagnosis:
    mine = monitor.snapshot()
    return (
        reports.lost(wait, answers)
        or reports.deadlock(wait, monitor.rank, mine, answers)
        or reports.late(wait, mine, answers, monitor.group.timeout.total_seconds())
    )
