"""Handles for asynchronous calls, and the queue that keeps a communicator's calls in order."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from commlayer import compat, dynamo
from commlayer.backend import Pending
from commlayer.core import streams
from commlayer.core.operands import unwrap_result

T = TypeVar("T")

_POLL_SECONDS = 0.001


class Work(Generic[T]):
    """The handle of an async call. Do not touch the call's tensors until `wait` has returned."""

    #: The name under which `wait` shows in the profiler.
    name: str | None = None
    error: BaseException | None = None
    #: Whether a caller has asked for the outcome, and so has seen any error.
    was_seen = False
    #: Whether the result may hold GPU memory that another stream has allocated.
    allocates = False
    _is_done = False
    _value: Any = None

    def __init__(self, progress: Callable[[Work[Any]], object]) -> None:
        #: `wait` calls this first. It may run the call on the caller's thread, or wait for the library under the
        #: timeout.
        self.progress = progress
        self._callbacks: list[Callable[[], object]] = []
        self._running = threading.Lock()
        self._running.acquire()

    @dynamo.untraced
    def wait(self) -> T:
        """Return what the blocking call would have returned, or raise its error.

        On CUDA, work queued on the current stream afterwards sees the result.
        """
        if self.name is not None and compat.is_profiling():
            with compat.profiled(self.name):
                self.progress(self)
        else:
            self.progress(self)
        if not self._is_done:
            self.join()
        self.was_seen = True
        if self.error is not None:
            raise self.error
        if self.allocates:
            streams.adopt(self._value)
        result: T = unwrap_result(self._value)
        return result

    def is_completed(self) -> bool:
        """Return whether the call has ended, with a result or with an error."""
        return self._is_done

    def join(self, seconds: float = -1) -> bool:
        """Wait for another thread to finish the call, and return whether it has finished."""
        if self._running.acquire(timeout=seconds):
            self._running.release()
        return self._is_done

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self.error, self._is_done = value, error, True
        self._running.release()
        if self._callbacks:
            self._run_callbacks()

    def then(self, callback: Callable[[], object]) -> None:
        """Run ``callback`` once the call has ended. The callback is responsible for reporting `error`."""
        self.was_seen = True
        self._callbacks.append(callback)
        if self._is_done:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                # Two threads may get here. The pop is atomic, so each callback runs once.
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()


class Launched(Work[T]):
    """The handle of a call that the library runs by itself.

    ``progress`` waits for the library, so there is no thread to `join`, and the handle counts as done from the start.
    It does not support `then`.
    """

    def __init__(self, pending: Pending, result: Any, progress: Callable[[Work[Any]], object]) -> None:
        self.pending, self._value, self.progress, self._is_done = pending, result, progress, True

    def is_completed(self) -> bool:
        return self.pending.is_completed()


class Finished(Work[T]):
    """The handle of an async call in a compiled graph, where the call has already ended."""

    def __init__(self, result: T) -> None:
        self._value, self._is_done = result, True

    def wait(self) -> T:
        result: T = self._value
        return result


class Enqueued(Work[T]):
    """The handle of a call that the caller's thread has enqueued on a lane. `wait` does not block the host."""

    #: The host's part is done from the start. A caller who knows the result's origin may clear `allocates`.
    allocates = _is_done = True

    def __init__(self, lane: streams.Lane, flight: streams.Flight, value: T | Exception) -> None:
        self._lane, self._flight, self.progress = lane, flight, lambda _: lane.join(flight)
        self.error, self._value = (value, None) if isinstance(value, Exception) else (None, value)

    def is_completed(self) -> bool:
        return self._flight.is_captured or bool(self._flight.done.query())

    def join(self, seconds: float = -1) -> bool:
        return True

    def then(self, callback: Callable[[], object]) -> None:
        """Run ``callback`` now, on the lane. A CUDA future that it completes then orders its readers after the call."""
        self.was_seen = True
        with self._lane.stream():
            callback()


class WorkQueue:
    """Runs functions in order, on a background thread.

    A caller who waits for one that has not begun runs it instead. Their GPU work goes on `lane`.
    """

    def __init__(self, on_error: Callable[[Work[Any]], object] = lambda work: None) -> None:
        #: The latest call that may still be running. Calls end in order, so all earlier ones end before this one.
        self.last: Work[Any] | None = None
        #: The thread that is running a function, if any.
        self.runner: int | None = None
        self._on_error = on_error
        self._tasks: collections.deque[tuple[Any, ...]] = collections.deque()
        self._run_lock = threading.Lock()
        # Not a SimpleQueue: its `get` blocks for ever if a short timeout has expired before the wait begins.
        self._wakeups: queue.Queue[bool] = queue.Queue()
        self._thread: threading.Thread | None = None
        self.lane = streams.Lane()
        self._caller_ran_calls = self._is_polling = False

    def submit(self, function: Callable[..., T], arguments: tuple[Any, ...], ready: streams.Mark) -> Work[T]:
        """Queue a function, to run after the GPU work that is marked."""
        work: Work[T] = Work(self._run_on_caller)
        self.last, work.allocates = work, bool(ready)
        self._tasks.append((work, function, arguments, ready))
        if not self._is_polling:
            self.wake()
        return work

    def enqueue(self, gpu: torch.device, function: Callable[..., T], arguments: tuple[Any, ...]) -> Work[T]:
        """Run a function that only enqueues GPU work now, on the lane. The queue must be idle."""
        value, flight = self.lane.enqueue(gpu, function, arguments)
        work = Enqueued(self.lane, flight, value)
        if work.error is not None:
            if flight.is_captured:  # The graph would lack the call.
                work.wait()
            self._on_error(work)
        return work

    def wake(self) -> None:
        if self._thread is None:
            # A daemon, so that a call which never ends cannot keep a failed process alive.
            self._thread = threading.Thread(target=self._serve, name="commlayer", daemon=True)
            self._thread.start()
        self._wakeups.put(True)

    def is_idle(self) -> bool:
        return self.last is None or self.last.is_completed()

    def drain(self) -> None:
        """Wait for every call so far, and for its callbacks. A function's error is left for its handle to raise."""
        if (last := self.last) is not None and self.runner != threading.get_ident():
            last.progress(last)
            if not isinstance(last, Launched):
                last.join()
            with self._run_lock:
                self.last = None

    def stop(self) -> None:
        """Let the thread exit once it has run the queued functions. Wait for the exit only if the queue is idle."""
        self._wakeups.put(False)
        if self._thread is not None and self._thread is not threading.current_thread():
            # A thread that is inside torch when Python exits aborts the process, so give a busy one time to finish or
            # block.
            self._thread.join(None if self.is_idle() and self.runner is None else 0.25)

    def _run_on_caller(self, work: Work[Any]) -> None:
        """Run the queued calls up to ``work`` on the caller's thread, unless the background thread has begun them.

        For a small call, that is faster than switching threads twice. GPU work stays on the background thread.
        """
        if not self._run_lock.acquire(False):
            if self.runner == threading.get_ident() or not work.join() or self.last is not work:
                return
            # Wait for the callbacks too. Then the last call can be dropped, which frees its tensors.
            self._run_lock.acquire()
        try:
            while not work.is_completed() and not self._tasks[0][-1]:
                self._caller_ran_calls = True
                if not isinstance(error := self._run_next(), Exception | None):
                    raise error  # Ctrl-C must reach the caller, even if it interrupted an earlier call than ``work``.
            if work.is_completed() and self.last is work:
                self.last = None
        finally:
            self._run_lock.release()

    def _serve(self) -> None:
        is_open = True
        while is_open or self._tasks:
            # While callers run their own calls, poll the queue. Waking this thread for each call would slow them down.
            self._is_polling, self._caller_ran_calls = self._caller_ran_calls, False
            while self._tasks:
                with self._run_lock:
                    if self._tasks:
                        self._run_next()
            with contextlib.suppress(queue.Empty):
                is_open = is_open and self._wakeups.get(timeout=_POLL_SECONDS if self._is_polling else None)

    def _run_next(self) -> BaseException | None:
        work, function, arguments, ready = self._tasks.popleft()
        value = error = None
        self.runner = threading.get_ident()
        try:
            value = self.lane.run_after(ready, function, *arguments) if ready else function(*arguments)
        except BaseException as raised:
            error = raised
            self._on_error(work)
        try:
            work.finish(value, error)
        finally:
            self.runner = None
        return error
