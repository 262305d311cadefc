"""Handles for asynchronous calls, and the queue that keeps a communicator's calls in order."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from commlayer import compat, dynamo
from commlayer.backend import Pending
from commlayer.core.operands import delivered

T = TypeVar("T")

_POLL_SECONDS = 0.001


class Work(Generic[T]):
    """A call in progress. Leave its tensors alone until `wait` has returned."""

    #: The name under which `wait` shows in the profiler.
    name: str | None = None
    error: BaseException | None = None
    #: Whether anybody has asked for the outcome, and so has seen the error.
    was_seen = False
    _is_done = False
    _value: Any = None

    def __init__(self, progress: Callable[[Work[Any]], object]) -> None:
        #: `wait` calls this first. It may carry the call out, or time the wait.
        self.progress = progress
        self._callbacks: list[Callable[[], object]] = []
        self._running = threading.Lock()
        self._running.acquire()

    @dynamo.untraced
    def wait(self) -> T:
        """Give what the blocking call would have returned, or raise its error.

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
        result: T = delivered(self._value, from_another_stream=True)
        return result

    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._is_done

    def join(self, seconds: float = -1) -> bool:
        """Wait for another thread to end the call, and say whether it has."""
        if self._running.acquire(timeout=seconds):
            self._running.release()
        return self._is_done

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self.error, self._is_done = value, error, True
        self._running.release()
        if self._callbacks:
            self._run_callbacks()

    def then(self, callback: Callable[[], object]) -> None:
        """Run ``callback`` once the call has ended. It must pass on `error`."""
        self.was_seen = True
        self._callbacks.append(callback)
        if self._is_done:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)  # Two threads may be here, and each callback goes to one.
            except IndexError:
                return
            callback()


class Launched(Work[T]):
    """A call that the library carries out by itself. ``progress`` waits for it."""

    def __init__(self, pending: Pending, result: Any, progress: Callable[[Work[Any]], object]) -> None:
        self.pending, self._value, self.progress, self._is_done = pending, result, progress, True

    def is_completed(self) -> bool:
        return self.pending.is_completed()


class Finished(Work[T]):
    """An async call in a compiled graph, which has ended."""

    def __init__(self, result: T) -> None:
        self._value, self._is_done = result, True

    def wait(self) -> T:
        result: T = self._value
        return result


class OnSideStream(NamedTuple):
    """The `Pending` of work that is queued on a stream of its own."""

    gpu: torch.device
    event: Any

    def wait(self) -> None:
        torch.cuda.current_stream(self.gpu).wait_event(self.event)

    def is_completed(self) -> bool:
        return bool(self.event.query())


class WorkQueue:
    """Runs functions one after another: on its own thread, or on that of a caller who waits before it begins them."""

    def __init__(self, on_error: Callable[[Work[Any]], object] = lambda work: None) -> None:
        #: The latest call that may still be running. Each ends after the one before it.
        self.last: Work[Any] | None = None
        #: The thread that is running a function, if any.
        self.runner: int | None = None
        self._on_error = on_error
        self._tasks: collections.deque[tuple[Any, ...]] = collections.deque()
        self._turn = threading.Lock()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, Any] = {}
        self._was_helped = self._is_polling = False

    def submit(self, function: Callable[..., T], arguments: tuple[Any, ...], gpus: Iterable[torch.device]) -> Work[T]:
        """Queue a function, after the work that the current streams of ``gpus`` hold."""
        work: Work[T] = Work(self._help)
        self.last = work
        ready = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus} if gpus else None
        self._tasks.append((work, function, arguments, ready))
        if not self._is_polling:
            self.wake()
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
            with self._turn:
                self.last = None

    def stop(self) -> None:
        """End the thread once it has run what is queued, and wait for that only if nothing is."""
        self._wakeups.put(False)
        if self._thread is not None and self._thread is not threading.current_thread():
            # A thread that is inside torch when Python exits aborts the process, so let a busy one end or block first.
            self._thread.join(None if self.is_idle() and self.runner is None else 0.25)

    def _help(self, work: Work[Any]) -> None:
        """Handing a call to the thread and back takes longer than a small call does. GPU work stays on the thread."""
        if not self._turn.acquire(False):
            if self.runner == threading.get_ident() or not work.join() or self.last is not work:
                return
            self._turn.acquire()  # Once its callbacks have run, the last call can be dropped, and its tensors freed.
        try:
            while not work.is_completed() and self._tasks[0][-1] is None:
                self._was_helped = True
                if not isinstance(error := self._run_next(), Exception | None):
                    raise error  # Ctrl-C, which may have hit an earlier call than this one.
            if work.is_completed() and self.last is work:
                self.last = None
        finally:
            self._turn.release()

    def _serve(self) -> None:
        is_open = True
        while is_open or self._tasks:
            # While callers run their own calls, look now and then: being woken for each would cost them the gain.
            self._is_polling, self._was_helped = self._was_helped, False
            while self._tasks:
                with self._turn:
                    if self._tasks:
                        self._run_next()
            with contextlib.suppress(queue.Empty):
                is_open = is_open and self._wakeups.get(timeout=_POLL_SECONDS if self._is_polling else None)

    def _run_next(self) -> BaseException | None:
        work, function, arguments, ready = self._tasks.popleft()
        value = error = None
        self.runner = threading.get_ident()
        try:
            value = function(*arguments) if ready is None else self._on_streams(ready, function, arguments)
        except BaseException as raised:
            error = raised
            self._on_error(work)
        try:
            work.finish(value, error)
        finally:
            self.runner = None
        return error

    def _on_streams(self, ready: dict[torch.device, Any], function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        with contextlib.ExitStack() as stack:
            for gpu, event in ready.items():
                torch.cuda.set_device(gpu)  # A new thread is on GPU 0, and would go back and claim memory there.
                if gpu not in self._streams:
                    self._streams[gpu] = torch.cuda.Stream(gpu)
                self._streams[gpu].wait_event(event)
                stack.enter_context(torch.cuda.stream(self._streams[gpu]))
                stack.callback(self._streams[gpu].synchronize)  # A finished call's inputs are then safe to free.
            return function(*arguments)
