"""The executor of a communicator whose ranks compute on GPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from commlayer.core import streams
from commlayer.core.call import Call
from commlayer.core.executor import Executor
from commlayer.core.transport import Transport
from commlayer.core.work import Work
from commlayer.watch.monitor import Monitor
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")


def executor_for(transport: Transport) -> type[Executor]:
    if transport.enqueues:
        return EnqueuingExecutor
    return HostBoundExecutor if transport.adapter.group.device.type == "cuda" else Executor


class HostBoundExecutor(Executor):
    """For a library that blocks the host. It refuses a capture, since a graph would replay only the copies."""

    def run(self, call: Call, t: Any, out: Any = None) -> Any:
        self.require_no_capture(call.signature[0])
        return super().run(call, t, out)


class EnqueuingExecutor(Executor):
    """For a library that enqueues its calls on the current stream, as NCCL does.

    Every call is enqueued by the caller's thread. NCCL needs the calls on all of a GPU's communicators launched in one
    order on every rank, and a second thread's calls would interleave with the program's at random.
    """

    def __init__(self, transport: Transport, monitor: Monitor, watchdog: Watchdog | None, *, check: bool) -> None:
        super().__init__(transport, monitor, watchdog, check=check)
        self._lane, self._tracker = self.queue.lane, self.new_tracker(transport.device)

    def run(self, call: Call, t: Any, out: Any = None) -> Any:
        is_captured = streams.is_capturing()
        if is_captured and (reason := self._obstacle_to_capture(call)):
            raise streams.capture_refusal(call.signature[0], self._monitor.rank, reason)
        # A blocking call comes after the earlier async ones. An async call is on the lane, so join does nothing.
        if self._lane.flights:
            self._lane.join()
        value = super().run(call, t, out)
        if is_captured:
            self.was_captured = True
        else:
            self._tracker.add((call.signature, self._recorder.count, None))
        return value

    def start(self, call: Call, t: Any, out: Any) -> Work[Any]:
        """Enqueue the call now, on the lane's stream. The handle's ``wait`` orders the caller's stream after it."""
        work = self.submit(call.signature[0], self.run, (call, t, out))
        work.name, work.allocates = call.signature[0], call.returns_value
        return work

    def submit(self, name: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> Work[T]:
        self.require_open(name)
        return self.queue.enqueue(self._transport.device, function, arguments)

    def _obstacle_to_capture(self, call: Call) -> str | None:
        if self._check:
            return "check = true makes the host compare the ranks' calls"
        if not call.is_capturable:
            return "it needs the host, for objects, row counts, or tensors that are not torch's on this rank's GPU"
        return None if self._recorder.count else "the communicator connects at its first call, and this is the first"
