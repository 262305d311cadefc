"""The executor's streams and events. No other module of commlayer orders work on a GPU.

There is one rule. A call that leaves the caller's stream runs on a `Lane`, after a `mark` of that stream. Its tensors
stay alive until the call has ended, or until the caller's stream is ordered after it.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from commlayer import compat
from commlayer.core.operands import Operand
from commlayer.errors import UnsupportedError
from commlayer.watch.flight_recorder import KEPT

T = TypeVar("T")

_POOL_SIZE = 32

#: Events, each with its GPU.
Mark = list[tuple[torch.device, torch.cuda.Event]]


def mark(values: object, *gpus: torch.device) -> Mark:
    """Mark the work that is enqueued so far on ``gpus``, and on the GPU of each tensor in ``values``."""
    if not torch.cuda.is_initialized():
        return []
    devices = {*gpus, *(x.device for x in on_gpus(values))}
    return [(gpu, compat.current_stream(gpu.index).record_event()) for gpu in devices if gpu.type == "cuda"]


def wait_on_host(ready: Mark) -> None:
    for _, event in ready:
        event.synchronize()


def adopt(values: object) -> None:
    """Keep a lane from reusing the memory of results that it has allocated, while the current stream reads them."""
    for x in on_gpus(values):
        (x.tensor if isinstance(x, Operand) else x).record_stream(compat.current_stream(x.device.index))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def graphs_are_alive() -> bool:
    """NCCL waits for the graphs that hold its calls before it closes. torch keeps no list of them."""
    return any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())


def capture_refusal(call: str, rank: int, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{call} on rank {rank} cannot be captured in a CUDA graph, since {reason}. Make it outside the capture."
    )


def on_gpus(values: object) -> list[Any]:
    """Return the tensors and operands in ``values``, at any depth of lists and tuples, that are on a GPU."""
    if isinstance(values, (list, tuple)):
        return [x for each in values if each is not None for x in on_gpus(each)]
    if isinstance(values, Tensor):
        return [values] if values.is_cuda else []
    return [values] if isinstance(values, Operand) and values.device.type == "cuda" else []


class Flight(NamedTuple):
    """A call that a `Lane` has enqueued, and that its caller's stream is not yet ordered after."""

    number: int
    #: The caller's stream, which gets the memory of `kept` back when that is freed.
    origin: torch.cuda.Stream
    done: torch.cuda.Event
    kept: list[Any]
    is_captured: bool


class Lane:
    """A stream on each GPU, for calls that run in order beside the caller's work."""

    _holders: ClassVar[weakref.WeakValueDictionary[torch.cuda.Stream, Lane]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.flights: collections.deque[Flight] = collections.deque()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._numbers = itertools.count()
        self._ready: torch.cuda.Event | None = None
        self._gpu = torch.device("cuda")

    def run_after(self, ready: Mark, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function after the marked work, and wait for all that it enqueues. This is for a background thread."""
        if not ready:
            return function(*arguments)
        for gpu, event in ready:
            self._stream(gpu).wait_event(event)
        with contextlib.ExitStack() as stack:
            for gpu in dict(ready):
                # A new thread starts on GPU 0, and would otherwise return to it and allocate memory there.
                torch.cuda.set_device(gpu)
                stack.enter_context(torch.cuda.stream(self._stream(gpu)))
                stack.callback(self._stream(gpu).synchronize)
            return function(*arguments)

    def enqueue(
        self, gpu: torch.device, function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> tuple[T | Exception, Flight]:
        """Run a function that only enqueues work, after the current stream. Return its result or its error."""
        self._gpu, is_captured = gpu, torch.cuda.is_current_stream_capturing()
        if self.flights and not is_captured:
            self._drop_landed()
        origin, stream, current_gpu = compat.current_stream(gpu.index), self._stream(gpu), torch.cuda.current_device()
        self._ready = origin.record_event(self._ready)
        stream.wait_event(self._ready)
        # An alias keeps the memory even if the caller replaces the tensor's data.
        kept = [x.data if isinstance(x, Tensor) else x for x in on_gpus(arguments)]
        value: T | Exception
        torch.cuda.set_stream(stream)  # torch.cuda.stream would cost as much as a small call.
        try:
            value = function(*arguments)
        except Exception as error:
            value = error
        finally:
            torch.cuda.set_stream(origin)
            if current_gpu != gpu.index:
                torch.cuda.set_device(current_gpu)
            self.flights.append(flight := Flight(next(self._numbers), origin, stream.record_event(), kept, is_captured))
        return value, flight

    def join(self, flight: Flight | None = None) -> None:
        """Order the current stream after a flight, or after all, and release what that stream may now reuse."""
        current, is_capturing = compat.current_stream(self._gpu.index), torch.cuda.is_current_stream_capturing()
        if current == self._stream(self._gpu):  # The caller runs within `enqueue`, so it is in order already.
            return
        flight = flight or self.flights[-1]
        # No event crosses the border of a capture. torch waits for the GPU before a capture, and a graph joins its
        # streams before it ends.
        if flight.is_captured == is_capturing and (not is_capturing or self._is_in_the_capture()):
            current.wait_event(flight.done)
            while self.flights and self.flights[0].number <= flight.number and self.flights[0].origin == current:
                _release(self.flights.popleft())
        if self.flights and not is_capturing:
            self._drop_landed()

    def stream(self) -> contextlib.AbstractContextManager[None]:
        """Make the stream of the enqueued calls the current one."""
        return torch.cuda.stream(self._stream(self._gpu))

    def _stream(self, gpu: torch.device) -> torch.cuda.Stream:
        if gpu not in self._streams:
            # torch hands out the same 32 streams of each priority in turn, and a shared stream can deadlock a ring. So
            # avoid other lanes' streams, and the priorities 0 and -1 that programs use. With a high priority, a call's
            # kernels also do not queue behind a long computation.
            offered = (torch.cuda.Stream(gpu, priority=priority) for priority in (-2, -3) for _ in range(_POOL_SIZE))
            unused = (stream for stream in offered if self._holders.setdefault(stream, self) is self)
            self._streams[gpu] = next(unused, None) or torch.cuda.Stream(gpu, priority=-2)
        return self._streams[gpu]

    def _is_in_the_capture(self) -> bool:
        with self.stream():
            return torch.cuda.is_current_stream_capturing()

    def _drop_landed(self) -> None:
        while self.flights and (self.flights[0].is_captured or self.flights[0].done.query()):
            self.flights.popleft().kept.clear()


def _release(flight: Flight) -> None:
    for x in flight.kept:
        if isinstance(x, Operand):
            x.result()  # For a CuPy array, this orders CuPy's stream after the current one.
    flight.kept.clear()


class Tracker:
    """Follows the latest calls that were enqueued on a GPU, so that the watchdog can time them until they end."""

    def __init__(self, gpu: torch.device) -> None:
        self._index = gpu.index
        self._calls: collections.deque[tuple[torch.cuda.Event, Hashable]] = collections.deque(maxlen=KEPT)
        #: The call that the watchdog is timing. It keeps its event, however many calls the host enqueues behind it.
        self._timed: tuple[torch.cuda.Event, Hashable] | None = None

    def add(self, call: Hashable) -> None:
        can_reuse = len(self._calls) == KEPT and self._calls[0] is not self._timed
        event = self._calls[0][0] if can_reuse else torch.cuda.Event()
        event.record(compat.current_stream(self._index))
        self._calls.append((event, call))

    def running(self) -> Sequence[Hashable]:
        """Return the oldest call that has not ended, if any. Any thread may ask, even while another one captures."""
        # After a CUDA error every query raises, and the program gets that error at its own next call.
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._index), compat.ignoring_captures():
            for entry in [self._timed, *self._calls]:
                if entry is not None and not entry[0].query():
                    self._timed = entry
                    return (entry[1],)
        return ()

    def wait_on_host(self) -> None:
        for event, _ in list(self._calls):
            event.synchronize()
