"""Handles for asynchronous calls, and the queue that keeps a communicator's calls in order."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from commlayer.backend import Pending

T = TypeVar("T")


class Work(Generic[T]):
    """A call in progress. Leave its tensors alone until `wait` has returned."""

    def __init__(self, pending: Pending, finish: Callable[[], T]) -> None:
        self._pending = pending
        self._finish = finish

    def wait(self) -> T:
        """Give what the blocking call would have returned, or raise its error.

        On CUDA, work queued on the current stream afterwards sees the result.
        """
        return self._finish()

    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._pending.is_completed()


class Outcome(Future[T]):
    """Knows whether anybody has asked for it, and so has seen its error."""

    was_asked_for = False

    def result(self, timeout: float | None = None) -> T:
        self.was_asked_for = True
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.was_asked_for = True
        return super().exception(timeout)


class Task(Generic[T]):
    """A function that runs on a queue's thread, after the CUDA work that was queued before it was submitted."""

    def __init__(self, function: Callable[[], T], devices: Collection[torch.device]) -> None:
        self.future: Outcome[T] = Outcome()
        #: Set once the future's callbacks, which may make calls of their own, have run too.
        self.settled = threading.Event()
        self._function: Callable[[], T] | None = function
        self._ready = {d: torch.cuda.current_stream(d).record_event() for d in devices if d.type == "cuda"}

    def wait(self) -> T:
        return self.future.result()

    def is_completed(self) -> bool:
        return self.future.done()

    def run(self, streams: dict[torch.device, Any]) -> None:
        function, self._function = self._function, None
        assert function is not None
        try:
            with contextlib.ExitStack() as stack:
                for device, ready in self._ready.items():
                    torch.cuda.set_device(device)  # A new thread is on GPU 0, and would go back and claim memory there.
                    if device not in streams:
                        streams[device] = torch.cuda.Stream(device)
                    streams[device].wait_event(ready)
                    stack.enter_context(torch.cuda.stream(streams[device]))
                    # Only this thread waits. A finished task's inputs are then safe to free.
                    stack.callback(streams[device].synchronize)
                result = function()
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)
        self.settled.set()


class WorkQueue:
    """Keeps calls in order, whether the library carries them out by itself or this queue's thread does.

    Each call ends after the one before it, so only the latest has to be remembered.
    """

    def __init__(self) -> None:
        #: The latest call that may still be running.
        self.latest: Pending | None = None
        self._tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def thread_is_busy(self) -> bool:
        return isinstance(self.latest, Task) and not self.latest.is_completed()

    def submit(self, function: Callable[[], T], devices: Collection[torch.device]) -> Task[T]:
        if self._thread is None:
            # A daemon, so that a call which never ends cannot keep a failed process alive.
            self._thread = threading.Thread(target=self._serve, name="commlayer", daemon=True)
            self._thread.start()
        self.latest = task = Task(function, devices)
        self._tasks.put(task)
        return task

    def drain(self) -> None:
        """Wait for every call so far. A task's error is left for its own handle to raise."""
        latest = self.latest
        if latest is None or self.is_current_thread():
            return
        if isinstance(latest, Task):
            latest.settled.wait()
        else:
            latest.wait()
        self.latest = None

    def stop(self) -> None:
        """End the thread once it has run what is queued, and wait for that only if nothing is."""
        self._tasks.put(None)
        if self._thread is not None and not self.is_current_thread():
            # A thread that is inside torch when Python exits aborts the process, so let a busy one end or block first.
            self._thread.join(0.25 if self.thread_is_busy() else None)

    def _serve(self) -> None:
        streams: dict[torch.device, Any] = {}
        while (task := self._tasks.get()) is not None:
            task.run(streams)
            del task  # Else its result would live until the next call.
