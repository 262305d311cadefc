"""Times one rank's calls. On a GPU it uses events, which it reads once they have completed, so the host never waits."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import math
import site
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import torch

from commlayer import compat
from commlayer.watch.signatures import Listed, Signature

#: A shorter call on the host cannot have waited for long, so its line is not looked up.
_LINE_FROM_SECONDS = 1e-4
_OURS = tuple(f"{folder}/" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_INSTALLED = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Kind(NamedTuple):
    """What is called, apart from the size."""

    name: str
    dtype: str = ""
    op: str = ""
    #: Whether the ranks first exchange their row counts.
    uneven: bool = False


class Call(NamedTuple):
    kind: Kind
    tensors: int
    nbytes: int

    @classmethod
    @functools.lru_cache(maxsize=4096)  # Each message asks, with or without a profile.
    def of(cls, signature: Signature, nbytes: int, *, exchanges_counts: bool = False) -> Call:
        name, *details = signature
        is_many = bool(details) and isinstance(details[0], Listed)
        dtypes = [each for each in (details[0] if is_many else details) if isinstance(each, torch.dtype)]
        op = next((str(each) for each in details if isinstance(each, enum.Enum)), "")
        dtype = str(dtypes[0]).removeprefix("torch.") if dtypes else ""
        return cls(Kind(name, dtype, op, exchanges_counts and not is_many and bool(dtype)), len(dtypes), nbytes)


#: A name and some ranks of the job, which all make the same calls in the same order.
Channel = tuple[str, tuple[int, ...]]
#: A call, the program's line, its start and its seconds, the host's seconds since the rank's previous call, and those
#: that the training thread worked beside it. A call that is captured in a CUDA graph takes NaN seconds.
Record = tuple[Call, str, float, float, float, float]


class Timings:
    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, threading.get_ident()
        self._spans: dict[Channel, collections.deque[Span]] = collections.defaultdict(collections.deque)
        self._clock, self.last_end = time.pthread_getcpuclockid(self._thread), perf_counter()
        #: The latest start on the GPU that has been read, and its time.
        self._origin: compat.TimingEvent | None = None
        self._origin_time = 0.0

    def span(self, channel: Channel, call: Call, on_gpu: bool) -> Span:
        return Span(self, self._spans[channel], call, on_gpu)

    def event(self) -> compat.TimingEvent:
        return compat.timing_event(self._device.index)

    def computed(self) -> float:
        """Return the training thread's processor time if another thread asks, and else 0."""
        try:
            return 0.0 if threading.get_ident() == self._thread else time.clock_gettime(self._clock)
        except OSError:  # The thread has ended.
            return 0.0

    def is_elsewhere(self) -> bool:
        """Return whether the training thread runs the user's own code, and so is not waiting for a call."""
        frame = sys._current_frames().get(self._thread)  # noqa: SLF001
        return frame is not None and not frame.f_code.co_filename.startswith((*_OURS, *_INSTALLED))

    def line(self) -> str:
        """Return the line that the training thread is at: in the user's own code, or else in a framework."""
        frame: FrameType | None = sys._current_frames().get(self._thread)  # noqa: SLF001
        installed = ""
        while frame is not None:
            file = frame.f_code.co_filename
            if not file.startswith(_OURS):
                if not file.startswith(_INSTALLED):
                    return _line(file, frame.f_lineno)
                if not installed and "-packages/" in file:
                    installed = _line(file, frame.f_lineno)
            frame = frame.f_back
        return installed

    def take(self, most: int) -> dict[Channel, list[Record]]:
        """Remove and return up to ``most`` of the calls that have ended. One thread at a time may ask."""
        taken = {}
        with contextlib.ExitStack() as stack:
            if self._device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._device))
                stack.enter_context(compat.ignoring_captures())
            for channel, spans in list(self._spans.items()):
                if records := list(self._ended(spans, most)):
                    taken[channel] = records
                    most -= len(records)
        return taken

    def discard(self) -> None:
        """Keep no more calls, since nothing will take them."""
        self._spans = collections.defaultdict(lambda: collections.deque(maxlen=0))

    def _ended(self, spans: collections.deque[Span], most: int) -> Iterator[Record]:
        for _ in range(min(len(spans), most)):
            span = spans[0]
            if span.events:
                start, end = span.events
                if not end.query():
                    return
                # An elapsed time is a float32, so measure each start from the one before.
                if self._origin is None:
                    self._origin_time = span.start
                else:
                    self._origin_time += self._origin.elapsed_time(start) / 1e3
                self._origin, span.start, span.seconds = start, self._origin_time, start.elapsed_time(end) / 1e3
            spans.popleft()
            yield span.call, span.line, span.start, span.seconds, span.gap, span.overlap


class Span:
    """Times one call, as a context manager. A call that fails counts too, since the ranks' calls match by order."""

    __slots__ = ("_on_gpu", "_spans", "_timings", "call", "events", "gap", "line", "overlap", "seconds", "start")

    def __init__(self, timings: Timings, spans: collections.deque[Span], call: Call, on_gpu: bool) -> None:
        self._timings, self._spans, self.call, self._on_gpu = timings, spans, call, on_gpu
        self.events: tuple[compat.TimingEvent, ...] = ()

    def __enter__(self) -> Span:
        if self._on_gpu and not torch.cuda.is_current_stream_capturing():
            self.events = (self._timings.event(),)
        self.overlap, self.start = self._timings.computed(), perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        now, timings = perf_counter(), self._timings
        if self.events:
            self.events += (timings.event(),)
        self.seconds = math.nan if self._on_gpu else now - self.start
        self.gap, timings.last_end = self.start - timings.last_end, now
        self.overlap = max(timings.computed() - self.overlap, 0)
        if self.seconds > _LINE_FROM_SECONDS and timings.is_elsewhere():
            self.overlap = self.seconds
        self.line = timings.line() if self.events or self.seconds > _LINE_FROM_SECONDS else ""
        self._spans.append(self)


@functools.lru_cache(maxsize=4096)
def _line(file: str, number: int) -> str:
    return f"{Path(file).name}:{number}"
