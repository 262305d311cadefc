"""Runs store calls on a thread, so that a caller can time out. The store's own timeout fails if its host is stopped."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class StoreThread:
    """A thread for store calls. It starts at once, because from Python 3.12 an exit handler cannot start one."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._serve, name="commlayer-store", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queue a call. A caller that gives up must cancel the future, or calls pile up behind a hung one."""
        future: Future[T] = Future()
        self._queue.put((function, future))
        return future

    def time_left(self, seconds: float) -> float:
        """Return how much of ``seconds`` the running call has not used up, so that nobody waits twice for one hang."""
        since = self._busy_since
        return seconds if since is None else max(seconds - (time.monotonic() - since), 0)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(0.25)

    def _serve(self) -> None:
        while (request := self._queue.get()) is not None:
            function, future = request
            if future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                self._busy_since = None
            del request, function, future
