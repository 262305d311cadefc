"""The one place that orders a communicator's calls, chooses their thread, records them and explains their failures."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import torch

from commlayer import compat
from commlayer.backend import Pending
from commlayer.core import streams
from commlayer.core.call import Call
from commlayer.core.rows import OutDoesNotFit
from commlayer.core.transport import Transport
from commlayer.core.work import Launched, Work, WorkQueue
from commlayer.errors import (
    CommError,
    CommTimeoutError,
    ConfigError,
    LaunchError,
    MismatchError,
    PeerLostError,
    first_line,
)
from commlayer.profile import timings
from commlayer.watch import reports, signatures
from commlayer.watch.monitor import OPEN, Monitor
from commlayer.watch.signatures import Signature
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")

_CHECK = timings.Call.of(("check",), 0)
_UNTIMED = contextlib.nullcontext()
_OUT_OF_DESCRIPTORS = "Close the communicators that are no longer used, or raise the limit with ulimit -n."
_REMEDIES: dict[type[CommError], str] = {
    CommTimeoutError: " A rank is late or skipped the call: set check = true to find it, or raise the timeout setting.",
    PeerLostError: " Another rank has ended: look for its error in the job's output.",
}


class Executor:
    """The executor of a library that blocks the host. `gpu_executor` has the variants for ranks on GPUs."""

    def __init__(self, transport: Transport, monitor: Monitor, watchdog: Watchdog | None, *, check: bool) -> None:
        self._transport, self._adapter = transport, transport.adapter
        self._monitor, self._recorder = monitor, monitor.log
        self._watchdog, self._check = watchdog, check
        self._needs_before_call = check or watchdog is None
        #: Async calls that have failed. They are kept so that an error is reported even if its handle is dropped.
        self._failed: list[Work[Any]] = []
        self._failure_was_raised = False
        self._trackers: list[streams.Tracker] = []
        self.was_captured = False
        #: Whether a CUDA graph may still hold the library's calls. The context decides that when it closes.
        self.is_in_a_graph = False
        #: The source line that made the running async call, for ``check``.
        self._line = ""
        self.queue = WorkQueue(self.note_failure)
        #: Times the calls, under the ``profile`` setting. It must be set before the first call.
        self.timings: timings.Timings | None = None

    def run(self, call: Call, t: Any, out: Any = None) -> Any:
        """Run a collective on this thread, after all earlier ones, and record it for the watchdog and ``stats()``.

        Every line here shows in a small call's time, so the bookkeeping is inlined.
        """
        if self.queue.last is not None or self._monitor.state is not OPEN:
            if self._monitor.state is OPEN:
                self.queue.drain()
            self.require_open(call.signature[0])
        recorder = self._recorder
        recorder.entries.append(call.entry)
        recorder.active = True  # The watchdog times the call while this is set. On NCCL, a Tracker then takes over.
        start = perf_counter()
        try:
            if self._needs_before_call:
                self._before_call(call)
            self._adapter.signature = call.digest
            run = call.run or self._choose_route(call, t, out)
            value = run(t) if out is None else run(out, t)
        except BaseException as error:
            self._raise_call_error(call.signature, error)
        recorder.active = False
        totals = call.totals
        totals.seconds += perf_counter() - start
        totals.calls += 1
        totals.bytes += call.nbytes
        return value if call.returns_value else t if out is None else out

    def start(self, call: Call, t: Any, out: Any) -> Work[Any]:
        """Start a collective and return its handle. It goes on the queue unless the library can run it by itself."""
        pending = self._launch(call, t, out) if self._adapter.asynchronous else None
        if pending is None:
            work = self.submit(call.signature[0], self.run, (call, t, out))
        else:
            wait = functools.partial(self._wait_for_library, call, self._recorder.count, pending)
            self.queue.last = work = Launched(pending, t if out is None else out, wait)
        work.name = call.signature[0]
        return work

    def submit(self, name: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> Work[T]:
        """Run a function beside the caller's work. Pass its GPU tensors as ``arguments``, in lists or tuples or alone.

        The blocking collectives that it makes run at the function's place in the order of calls.
        """
        if self._monitor.state is not OPEN:
            self.require_open(name)
        # A handle's callback runs on the queue. A call that it makes runs at once, since queuing would deadlock.
        if self.queue.runner == threading.get_ident():
            work: Work[T] = Work(lambda _: None)
            work.finish(function(*arguments))
            return work
        ready = self.mark(name, arguments)
        if compat.is_profiling() and function != self.run:  # A collective's own handle shows in the profiler.
            function = compat.profiled_until_return(name, function)
        if self._check or isinstance(self.queue.last, Launched):
            line = signatures.source_line() if self._check else ""
            function, arguments = self._run_after, (self.queue.last, line, function, arguments)
        return self.queue.submit(function, arguments, ready)

    def mark(self, name: str, tensors: object) -> streams.Mark:
        """Mark the GPU work that a call on these tensors must follow, when it runs on another thread."""
        if not torch.cuda.is_initialized():
            return []
        self.require_no_capture(name)
        return streams.mark(tensors, self._transport.device)

    def require_no_capture(self, name: str) -> None:
        if streams.is_capturing():
            reason = (
                "it needs the host" if self._transport.enqueues else f"{self._monitor.backend_name} runs on the host"
            )
            raise streams.capture_refusal(name, self._monitor.rank, reason)

    def new_tracker(self, gpu: torch.device) -> streams.Tracker:
        """Return a tracker whose calls the watchdog times, and which `close` waits for."""
        self._trackers.append(tracker := streams.Tracker(gpu))
        if torch.version.hip is None:  # With ROCm, a query from the watchdog's thread would ruin a capture.
            self._monitor.on_gpu.append(tracker.running)
        return tracker

    def guard(
        self, signature: Signature, step: Callable[[], T], number: int | None = None, ranks: Sequence[int] | None = None
    ) -> T:
        """Run a blocking step that is not a new collective, under the watchdog's timeout and failure reports.

        The step waits for ``ranks``, or for all ranks. ``number`` is that of the earlier collective which it waits for.
        """
        if number is None:
            self.require_open(signature[0])
        key = self._monitor.begin(signature, number, ranks)
        try:
            return step()
        except LaunchError:  # A subgroup could not connect, and all its members raise. This group stays usable.
            raise
        except BaseException as error:
            self._fail(signature, error, number, ranks)
        finally:
            self._monitor.end(key)

    def span(
        self, call: timings.Call, tensors: object, channel: str = "", ranks: Sequence[int] | None = None
    ) -> contextlib.AbstractContextManager[timings.Span | None]:
        """Time a call, if there is a profile. Calls that have an order of their own name a ``channel``."""
        if self.timings is None:
            return _UNTIMED
        group = self._adapter.group
        members = group.ranks if ranks is None else tuple(group.ranks[rank] for rank in ranks)
        on_gpu = group.device.type == "cuda" and (self._transport.enqueues or bool(streams.on_gpus(tensors)))
        return self.timings.span((f"{group.name} {channel}" if channel else group.name, members), call, on_gpu)

    def require_open(self, name: str) -> None:
        if self._monitor.state is not OPEN:
            self._failure_was_raised |= self.queue.runner != threading.get_ident()
            raise self._monitor.refusal(name)

    def compare_digests(self, _: object) -> None:
        """Implement ``barrier``: exchange the digests of the ranks' calls so far, and raise if they differ."""
        everyone = self._transport.all_gather_integers(list(self._recorder.summary()[:2]))
        if everyone.count(everyone[0]) < len(everyone):
            logs = self._transport.all_gather_bytes(bytearray(json.dumps(self._recorder.snapshot()), "utf-8"))
            by_rank = dict(zip(self._monitor.group.ranks, (json.loads(bytes(log)) for log in logs), strict=True))
            self._recorder.forget(max(count for count, _ in everyone))
            raise MismatchError(f"barrier on rank {self._monitor.rank}: {reports.difference(by_rank, final=True)}")

    def note_failure(self, work: Work[Any]) -> None:
        """Remember a failed async call, so that `raise_unseen` raises its error if nobody waits for the handle."""
        # Drop the errors that have been seen, since each keeps its call's tensors alive.
        if self._monitor.state is OPEN:
            self._failed = [earlier for earlier in self._failed if not earlier.was_seen]
        self._failed.append(work)

    def raise_unseen(self, name: str) -> None:
        """Raise the error of an async call that nobody has waited for."""
        error = next((work.error for work in self._failed if not work.was_seen), None)
        # Once the communicator has failed, all later calls fail for the same reason, so one report is enough.
        is_known = self._failure_was_raised or (self._monitor.failure and any(work.was_seen for work in self._failed))
        self._failed.clear()
        if error is not None and not is_known:
            kind = type(error) if isinstance(error, CommError) else CommError
            raise kind(f"{name} on rank {self._monitor.rank}: an async call failed, and nothing waited for it. {error}")

    def close(self, *, abort: bool, others_are_idle: Callable[[], bool]) -> None:
        """``others_are_idle`` tells whether the threads of the communicator's messages have left the library."""
        mismatch = None
        try:
            if not abort:
                self.queue.drain()
                for tracker in self._trackers:
                    tracker.wait_on_host()
        finally:
            is_idle = self.queue.is_idle() and others_are_idle()
            self._monitor.close(finished=is_idle, aborted=abort)
            if self._watchdog is not None:
                mismatch = self._watchdog.leave(self._monitor)
            if not is_idle:  # Interrupt the queue's thread, which must have left torch before Python exits.
                self._adapter.interruption = ConfigError("the communicator was closed meanwhile")
            self.queue.stop()
            if self.queue.is_idle() and others_are_idle() and not self.is_in_a_graph:
                self._transport.close(abort=self._monitor.gave_up)
                self.queue.lane.flights.clear()
            else:
                # Leak this object on purpose. Destroying a library's group, even at exit, waits for its calls and for
                # the graphs that hold them, and those may never end.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if mismatch:
            raise MismatchError(f"close on rank {self._monitor.rank}: {mismatch}")

    def _launch(self, call: Call, t: Any, out: Any) -> Pending | None:
        """Start a call in a library that orders async calls by itself. Return None if the call needs the queue."""
        is_launched = isinstance(self.queue.last, Launched)
        must_follow_queue = self.queue.runner is not None or not (is_launched or self.queue.is_idle())
        # Comparing the ranks, or exchanging row counts to size the result, would block the caller.
        if must_follow_queue or self._check or call.returns_value:
            return None
        self.require_open(call.signature[0])
        if call.run is None:
            self._choose_route(call, t, out)
        if call.async_variant is None:
            return None
        self.queue.last = None  # The library keeps the order, so `run` need not wait for the earlier call.
        pending: Pending = self.run(call.async_variant, t, out)
        return pending

    def _wait_for_library(self, call: Call, number: int, pending: Pending, work: Work[Any]) -> None:
        start = perf_counter()
        self.guard(call.signature, pending.wait, number)
        call.totals.seconds += perf_counter() - start
        if self.queue.last is work and self.queue.runner != threading.get_ident():
            self.queue.last = None

    def _choose_route(self, call: Call, t: Any, out: Any) -> Callable[..., Any]:
        self._adapter.signature = call.digest
        call.run, launch = call.choose_route(t) if out is None else call.choose_route(out, t)
        if self.timings is not None:  # A call that the library ran by itself could not be timed.
            timed = timings.Call.of(call.signature, call.nbytes, exchanges_counts=call.returns_value)
            call.run = functools.partial(self._timed, timed, call.run)
        elif launch is not None:
            call.async_variant = dataclasses.replace(call, run=launch, returns_value=True)
        return call.run

    def _timed(self, call: timings.Call, step: Callable[..., T], *arguments: Any) -> T:
        with self.span(call, arguments):
            return step(*arguments)

    def _run_after(
        self, earlier: Work[Any] | None, line: str, function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> T:
        if isinstance(earlier, Launched):
            earlier.progress(earlier)
        self._line = line
        return function(*arguments)

    def _before_call(self, call: Call) -> None:
        if self._check:
            self._timed(_CHECK, self._compare, call.signature)
        # Without a watchdog, nothing else trims the flight recorder.
        if self._watchdog is None and len(self._recorder.entries) > 1024:
            self._recorder.fold()

    def _compare(self, signature: Signature) -> None:
        line = self._line if self.queue.runner == threading.get_ident() else signatures.source_line()
        self._adapter.signature = 0  # The exchange below must match on all ranks, even if their calls differ.
        everyone = self._transport.all_gather_bytes(bytearray(f"{signatures.describe(signature)}\n{line}", "utf-8"))
        signatures.compare(self._recorder.count, [bytes(call).decode().split("\n", 1) for call in everyone])

    def _raise_call_error(self, signature: Signature, error: BaseException) -> NoReturn:
        """Raise the running collective's error. If all ranks raise the same mismatch, the communicator stays usable."""

        def is_shared() -> bool:
            return isinstance(error, MismatchError) and error is not self._monitor.diagnosis

        if is_shared() and self._adapter.compares_calls and not self._check:
            try:  # The adapter found that the calls differ. Exchange the signatures to report how.
                self._compare(signature)
            except BaseException as found:
                error = found
        self._recorder.active = False
        if is_shared():
            self._recorder.forget(self._recorder.count)
        elif not isinstance(error, OutDoesNotFit):
            self._fail(signature, error, self._recorder.count)
        raise error from None

    def _fail(
        self, signature: Signature, error: BaseException, number: int | None, ranks: Sequence[int] | None = None
    ) -> NoReturn:
        """Mark the communicator as failed, and raise a library's error as a `CommError` that names the cause."""
        wait, diagnosis = self._monitor.describe(signature, number, ranks), self._monitor.diagnosis
        kind = type(error) if isinstance(error, CommError) else CommError
        if "Too many open files" in str(error):  # This rank could not reach its peers, and would blame them.
            diagnosis = CommError(f"{first_line(error)}. {_OUT_OF_DESCRIPTORS}")
        elif isinstance(error, Exception) and not isinstance(error, CommError):
            kind = self._adapter.classify(error)
            if self._watchdog is not None and self._monitor.state is OPEN:
                diagnosis = self._watchdog.explain(self._monitor, wait, timed_out=kind is CommTimeoutError)
        cause = f"{first_line(error)}.{_REMEDIES.get(kind, '')}"
        if diagnosis is not None:
            kind, cause = type(diagnosis), str(diagnosis)
        self._monitor.fail(kind, wait.call, cause)
        if not isinstance(error, Exception):  # Ctrl-C, for example, keeps its type.
            raise error
        raise kind(self._monitor.report(wait.call, cause)) from (None if error is diagnosis else error)
