"""Decides when and on which thread a checked call runs, and explains its failure."""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import torch

from commlayer.backend import Pending
from commlayer.compat import profiler
from commlayer.core.collectives import Plan
from commlayer.core.objects import all_gather_bytes
from commlayer.core.operands import Operand
from commlayer.core.rows import OutDoesNotFit
from commlayer.core.transport import Transport
from commlayer.core.work import Outcome, Task, Work, WorkQueue
from commlayer.errors import (
    CommError,
    CommTimeoutError,
    ConfigError,
    LaunchError,
    MismatchError,
    PeerLostError,
    first_line,
)
from commlayer.watch import reports, signatures
from commlayer.watch.flight_recorder import entry_for
from commlayer.watch.monitor import Watched
from commlayer.watch.signatures import Signature
from commlayer.watch.stats import Counters
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")

_REMEDIES: dict[type[CommError], str] = {
    CommTimeoutError: " A rank is late or skipped the call: set check = true to find it, or raise the timeout setting.",
    PeerLostError: " Another rank has ended: look for its error in the job's output.",
}
_UNPROFILED = contextlib.nullcontext()


class Dispatcher:
    """Runs one communicator's calls in order."""

    def __init__(self, transport: Transport, backend_name: str, watchdog: Watchdog | None, *, check: bool) -> None:
        self.counters = Counters()
        self.check = check
        #: Called when the communicator fails or closes.
        self.on_refusal: Callable[[], None] = lambda: None
        self._transport = transport
        self.queue = WorkQueue()
        #: Why no further call can be made: the error's type, and the end of its message.
        self._refusal: tuple[type[CommError], str] | None = None
        #: The type of the error that made the communicator unusable.
        self.failure: type[CommError] | None = None
        #: Async calls that failed. One whose handle is dropped must not pass for a success.
        self._differed: list[tuple[Outcome[Any], Exception]] = []
        self.watched = Watched(transport.backend.group, backend_name)
        self.watched.backend = transport.backend
        self.watchdog = watchdog if transport.world_size > 1 else None
        if self.watchdog is not None:
            self.watchdog.watch(self.watched)

    def transfer(self, plan: Plan, async_op: bool) -> Any:
        """Carry out a call that is one primitive."""
        transport, signature, result = self._transport, plan.signature, plan.result
        nbytes = (plan.source or result).nbytes
        if not async_op:
            self.block(signature, nbytes, transport.run, *plan[2:])
            return result.result()
        if transport.backend.asynchronous and not self.check and not self.queue.thread_is_busy():
            native = transport.native_call(*plan[2:])
            if native is not None:
                with _profiled(signature):
                    pending: Any = self._make(signature, nbytes, "", *native)
                self.queue.latest, number = pending, self.watched.log.count
                return Work(pending, lambda: self._finish_native(signature, number, pending, result))

        def step() -> Operand:
            transport.run(*plan[2:])
            return result

        return self.compose(signature, True, [x for x in (plan.target, plan.source) if x is not None], step, nbytes)

    def compose(
        self,
        signature: Signature,
        async_op: bool,
        operands: list[Operand],
        step: Callable[[], Operand | list[Operand] | None],
        nbytes: int | None = None,
    ) -> Any:
        """Carry out a call of several primitives. ``step`` makes them, and gives the operands to return."""
        size = sum(x.nbytes for x in operands) if nbytes is None else nbytes
        if not async_op:
            return _delivered(self.block(signature, size, step))
        self.require_open(signature[0])
        line = signatures.source_line() if self.check else ""

        with _profiled(signature):  # The profiler does not see the queue's thread.
            task = self.submit(lambda: self._make(signature, size, line, step), (x.device for x in operands))
        return Work(task, lambda: _delivered(_kept_for_this_stream(self._finish(signature, task))))

    def submit(self, function: Callable[[], T], devices: Iterable[torch.device]) -> Task[T]:
        """Run a function on the queue's thread. Blocking calls that it makes take its place in the order."""
        earlier = self.queue.latest
        in_the_library = None if earlier is None or isinstance(earlier, Task) else self.watched.log.latest()

        def run() -> T:
            if earlier is not None and in_the_library is not None:
                self.guard(in_the_library[1], earlier.wait, number=in_the_library[0])
            return function()

        task = self.queue.submit(run, {self._transport.device, *devices})
        task.future.add_done_callback(self._note_mismatch)
        return task

    def _note_mismatch(self, outcome: Any) -> None:
        if isinstance(error := Future.exception(outcome), Exception):
            self._differed.append((outcome, error))

    def _unseen_failure(self, call: str) -> CommError | None:
        differed, self._differed = self._differed, []
        error = next((error for outcome, error in differed if not outcome.was_asked_for), None)
        kind = type(error) if isinstance(error, CommError) else CommError
        return (
            None
            if error is None
            else kind(f"{call} on rank {self.watched.rank}: an async call failed, and nothing waited for it. {error}")
        )

    def block(self, signature: Signature, nbytes: int, step: Callable[..., T], *arguments: Any) -> T:
        """Run a collective on this thread, after all earlier ones."""
        with _profiled(signature):
            if self.queue.latest is not None:
                self._drain()
            return self._make(signature, nbytes, signatures.source_line() if self.check else "", step, *arguments)

    def barrier(self) -> None:
        """The ranks meet by exchanging their digests, which costs what an empty barrier would."""
        self.block(("barrier",), 0, self._compare_digests)
        if error := self._unseen_failure("barrier"):
            raise error

    def message(self, signature: Signature, nbytes: int, peer: int, step: Callable[..., T], *arguments: Any) -> T:
        """Run a send or a receive now."""
        start = perf_counter()
        with _profiled(signature):
            outcome = self.guard(signature, step, *arguments, ranks=[peer])
        self.counters[signature[0]].add(nbytes, perf_counter() - start)
        return outcome

    def guard(
        self,
        signature: Signature,
        step: Callable[..., T],
        *arguments: Any,
        number: int | None = None,
        ranks: Sequence[int] | None = None,
    ) -> T:
        """Run a step that waits for ``ranks``, or for all, and is no new collective. It is timed and explained."""
        self.require_open(signature[0])
        try:
            with self.watched.waiting(signature, number, ranks):
                return step(*arguments)
        except LaunchError:  # A subgroup could not be made, and all its members know. This group is unharmed.
            raise
        except BaseException as error:
            self.fail(signature, error, number, ranks)

    def _make(self, signature: Signature, nbytes: int, line: str, step: Callable[..., T], *arguments: Any) -> T:
        """Make a collective call now, and count it."""
        if self._refusal is not None:
            self.require_open(signature[0])
        log, start = self.watched.log, perf_counter()
        log.entries.append(entry := entry_for(signature))
        if self.watchdog is None:
            log.fold()
        log.active = True
        try:
            if self.check:
                self._compare(signature, line)
            self._transport.backend.signature = entry.as_integer
            outcome = step(*arguments)
        except BaseException as error:
            self.end_badly(signature, error)
        log.active = False
        self.counters[signature[0]].add(nbytes, perf_counter() - start)
        return outcome

    def end_badly(self, signature: Signature, error: BaseException) -> NoReturn:
        """Raise the error of the collective that is under way. Where every rank has it, they are still in step."""
        log = self.watched.log
        is_shared = isinstance(error, MismatchError) and error is not self.watched.verdict
        if is_shared and self._transport.backend.compares_calls and not self.check:
            try:  # So far the ranks know only that they differ.
                self._compare(signature, "" if self.queue.is_current_thread() else signatures.source_line())
            except BaseException as found:
                error, is_shared = found, isinstance(found, MismatchError) and found is not self.watched.verdict
        log.active = False
        if is_shared:
            log.forget(log.count)
        elif not isinstance(error, OutDoesNotFit):
            self.fail(signature, error, log.count)
        raise error from None

    def disown(self) -> None:
        """Refuse all calls in a forked child, which shares its parent's connections."""
        self._refusal = ConfigError, "this is a forked process, and the communicator belongs to its parent."
        self.queue.latest = None
        self.on_refusal()

    @property
    def failed(self) -> bool:
        return self._refusal is not None

    def require_open(self, call: str) -> None:
        if self._refusal is not None:
            kind, reason = self._refusal
            self._differed.clear()  # This error tells of it.
            raise kind(f"{call} on rank {self._transport.rank}: {reason}")

    def close(self, *, wait: bool, report: bool) -> None:
        mismatch: object = None
        try:
            if wait and self._refusal is None:
                self._drain()
        finally:
            abort = not wait or self.failed
            is_idle = self.queue.latest is None or self.queue.latest.is_completed()
            self.watched.finished = is_idle and not self.failed
            self._refusal = ConfigError, "the communicator is closed. Make the call before close(), or init() again."
            self.on_refusal()
            self.watched.closed, self.watched.failed = True, abort
            if self.watchdog is not None:
                mismatch = self.watchdog.leave(self.watched)
            if not is_idle:  # The queue's thread must be out of torch before Python exits.
                self._transport.backend.interruption = ConfigError("the communicator was closed meanwhile")
            self.queue.stop()
            if self.queue.latest is None or self.queue.latest.is_completed():
                self._transport.close(abort=abort)
            else:
                # Freeing a library's group waits for its calls, even at exit, and this one may never end.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if mismatch:
            raise MismatchError(f"close on rank {self.watched.rank}: {mismatch}")
        if report and (error := self._unseen_failure("close")):
            raise error

    def _drain(self) -> None:
        """A task is timed on its own thread, and a call that the library carries out is timed here."""
        if isinstance(self.queue.latest, Task | None):
            self.queue.drain()
        else:
            number, signature = self.watched.log.latest()
            self.guard(signature, self.queue.drain, number=number)

    def _finish(self, signature: Signature, task: Task[T]) -> T:
        with _profiled(signature):
            outcome = task.wait()
        if self.queue.latest is task:
            self.queue.latest = None
        return outcome

    def _finish_native(self, signature: Signature, number: int, pending: Pending, result: Operand) -> Any:
        start = perf_counter()
        try:
            with _profiled(signature), self.watched.waiting(signature, number):
                pending.wait()
        except BaseException as error:
            self.fail(signature, error, number)
        if self.queue.latest is pending:
            self.queue.latest = None
        self.counters[signature[0]].seconds += perf_counter() - start
        return result.result()

    def _compare(self, signature: Signature, line: str) -> None:
        self._transport.backend.signature = 0  # This exchange is the same in every call.
        everyone = all_gather_bytes(self._transport, f"{signatures.describe(signature)}\n{line}".encode())
        signatures.compare(self.watched.log.count, [bytes(call).decode().split("\n", 1) for call in everyone])

    def _compare_digests(self) -> None:
        log = self.watched.log
        everyone = self._transport.all_gather_integers(list(log.summary()[:2]))
        if everyone.count(everyone[0]) < len(everyone):
            states = all_gather_bytes(self._transport, json.dumps(log.state()).encode())
            by_rank = dict(zip(self.watched.group.ranks, (json.loads(bytes(state)) for state in states), strict=True))
            log.forget(max(count for count, _ in everyone))
            raise MismatchError(f"barrier on rank {self.watched.rank}: {reports.difference(by_rank, final=True)}")

    def fail(
        self, signature: Signature, error: BaseException, number: int | None, ranks: Sequence[int] | None = None
    ) -> NoReturn:
        """Raise a call's error in commlayer's terms. The ranks are now out of step, so no call may follow."""
        wait = self.watched.describe(signature, number, ranks)
        kind = type(error) if isinstance(error, CommError) else CommError
        verdict = self.watched.verdict
        if isinstance(error, Exception) and not isinstance(error, CommError):
            kind = self._transport.backend.classify(error)
            if self.watchdog is not None and not self.watched.closed:
                verdict = self.watchdog.explain(self.watched, wait, timed_out=kind is CommTimeoutError)
        cause = f"{first_line(error)}.{_REMEDIES.get(kind, '')}"
        if verdict is not None:
            kind, cause = type(verdict), str(verdict)
        self.watched.failed = True
        self.failure = self.failure or kind
        self._refusal = self._refusal or (kind, f"the communicator is unusable since {wait.call} failed: {cause}")
        self.on_refusal()
        if not isinstance(error, Exception):  # Such as Ctrl-C.
            raise error
        raise kind(self.watched.failure(wait.call, cause)) from (None if error is verdict else error)


def _profiled(signature: Signature) -> contextlib.AbstractContextManager[Any]:
    return profiler.record_function(f"commlayer::{signature[0]}") if profiler._is_profiler_enabled else _UNPROFILED


def _kept_for_this_stream(outcome: T) -> T:
    """The queue's stream may have allocated the result, and would reuse its memory while the caller's still reads."""
    if isinstance(outcome, Operand) and outcome.tensor.is_cuda:
        outcome.tensor.record_stream(torch.cuda.current_stream(outcome.device))
    return outcome


def _delivered(outcome: Operand | list[Operand] | None) -> Any:
    if isinstance(outcome, list):
        return [x.result() for x in outcome]
    return None if outcome is None else outcome.result()
