"""Streams, events and graphs.

A kernel runs only when the host waits for something that depends on it, or when the process has launched nothing for
a while, since a peer may be waiting. Streams that no event orders run in a random order, seeded by SIMULATOR_SEED.
"""

import collections
import contextlib
import itertools
import os
import random
import threading
import time
from typing import NamedTuple

import torch

IDLE_SECONDS = 0.01
OLDEST_SECONDS = 0.5

lock = threading.RLock()
chance = random.Random(f"{os.environ.get('SIMULATOR_SEED', 0)} {os.environ.get('RANK', 0)}")
#: The streams that hold kernels, and when each got its first.
busy = {}
latest_launch = 0.0
capture = None
failures = []
is_exiting = threading.Event()


class PerThread(threading.local):
    def __init__(self):
        self.gpu, self.streams = 0, {}
        self.ignores_captures = self.is_on_the_host = False


class Log:
    """What the host has asked of the GPU, each with the thread that asked."""

    def __init__(self):
        self.entries = None
        #: If a list, it gets each kernel's name and the bytes of each of its tensors.
        self.touched = None

    def add(self, kind, name):
        if self.entries is not None:
            self.entries.append((kind, name, threading.current_thread()))

    @contextlib.contextmanager
    def recording(self):
        """Yield a dict that lists, after the block, the names of this thread's entries by their kind."""
        self.entries, found = [], collections.defaultdict(list)
        try:
            yield found
        finally:
            entries, self.entries = self.entries, None
            for kind, name, thread in entries:
                found[kind if thread is threading.current_thread() else f"{kind} elsewhere"].append(name)


here, log = PerThread(), Log()


class Point(NamedTuple):
    """The place in a stream after its first ``position`` kernels."""

    stream: "Stream"
    position: int

    def is_reached(self):
        return self.stream.finished >= self.position


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return here.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", index_of(device))
        self.device_index = self.device.index
        #: Functions, each of which returns False while it is still running, and points to wait for.
        self.queue = collections.deque()
        self.launched = self.finished = 0
        #: During a capture, the stream that collects this one's kernels for the graph.
        self.recorder = None

    def launch(self, kernel):
        global latest_launch
        with lock:
            stream = self.recorder or self
            stream.queue.append(kernel)
            stream.launched += 1
            if self.recorder is None:
                latest_launch = time.monotonic()
                busy.setdefault(self, latest_launch)

    def end(self):
        stream = self.recorder or self
        return Point(stream, stream.launched)

    def advance(self, position=float("inf")):
        """Run kernels up to ``position``, until one has to wait. Return whether any has run."""
        before = self.finished
        while self.queue and self.finished < position:
            kernel = self.queue[0]
            if (kernel.is_reached() if isinstance(kernel, Point) else run(kernel)) is False:
                break
            self.queue.popleft()
            self.finished += 1
        if not self.queue:
            busy.pop(self, None)
        return self.finished > before

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        if event.point is None:
            return
        if capture is not None and event.graph is capture.name:
            capture.include(self)
        elif event.graph is not None or self.recorder is not None:
            raise RuntimeError("CUDA error: a stream waits for an event across the border of a capture")
        self.launch(event.point)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        host_waits("stream", [self.end()])

    def query(self):
        refuse_in_a_capture("a query")
        return self.end().is_reached()


class Event:
    point = graph = None

    def __init__(self, enable_timing=False, **_):
        self.is_timed = enable_timing

    def elapsed_time(self, other):
        if not (self.query() and other.query()):
            raise RuntimeError("CUDA error: device not ready")
        return (other.time - self.time) * 1e3

    def record(self, stream=None):
        stream = stream or current_stream()
        if self.is_timed:
            stream.launch(lambda: setattr(self, "time", time.perf_counter()))
        self.point, self.graph = stream.end(), stream.recorder and capture.name

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        refuse_in_a_capture("a query")
        if self.graph is not None:
            raise RuntimeError("CUDA error: an event of a capture is queried")
        return self.point is None or self.point.is_reached()

    def synchronize(self):
        host_waits("event", [self.point] if self.point else [])


default_streams, pools = {}, {}


def from_the_pool(device=None, priority=0):
    """Like torch, hand out the same 32 streams of each GPU and priority in turn."""
    key = index_of(device), max(priority, -3)
    with lock:
        if key not in pools:
            pools[key] = itertools.cycle(Stream(key[0]) for _ in range(32))
        return next(pools[key])


def default_stream(device=None):
    index = index_of(device)
    return default_streams.get(index) or default_streams.setdefault(index, Stream(index))


def current_stream(device=None):
    return here.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream):
    here.gpu, here.streams[stream.device_index] = stream.device_index, stream


@contextlib.contextmanager
def use_stream(stream):
    gpu, before = here.gpu, current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)
        here.gpu = gpu


def synchronize(device=None):
    host_waits("device", [stream.end() for stream in list(busy)])


@contextlib.contextmanager
def on_the_host():
    """Within this block, every tensor is the CPU's, and operations run at once."""
    before, here.is_on_the_host = here.is_on_the_host, True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        here.is_on_the_host = before


def run(kernel):
    try:
        with on_the_host(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return kernel()
    except Exception as error:  # As on a GPU, the error shows at a later wait.
        failures.append(error)
        return None


def refuse_in_a_capture(what):
    if capture is not None and not here.ignores_captures:
        capture.is_broken = True
        raise RuntimeError(f"CUDA error: {what} is not permitted when a stream is capturing")


def host_waits(name, points):
    refuse_in_a_capture("a host wait")
    log.add("host waits", name)
    while not all(point.is_reached() for point in points):
        with lock:
            has_run = advance_one(needed_for(points))
        if not has_run:
            time.sleep(0.0002)
    if failures:
        raise RuntimeError(f"CUDA error: a kernel failed: {failures[0]}") from failures.pop(0)


def needed_for(points):
    """Return how far each stream must run for these points to be reached, and at times one stream that need not."""
    needed, points = {}, list(points)
    while points:
        stream, position = points.pop()
        if position > needed.get(stream, stream.finished):
            needed[stream] = position
            points += [each for each in list(stream.queue)[: position - stream.finished] if isinstance(each, Point)]
    if busy and chance.random() < 0.25:
        needed[chance.choice(list(busy))] = float("inf")
    return needed


def advance_one(positions):
    order = chance.sample(list(positions), len(positions))
    return any(stream.advance(positions[stream]) for stream in order)


def stop():
    """End the thread that runs kernels. If it were inside torch when Python exits, the process would abort."""
    is_exiting.set()
    with lock:
        pass


def run_when_idle():
    while not is_exiting.is_set():
        now = time.monotonic()
        with lock:
            is_due = busy and (now - latest_launch > IDLE_SECONDS or now - min(list(busy.values())) > OLDEST_SECONDS)
            has_run = is_due and advance_one(dict.fromkeys(list(busy), float("inf")))
        if not has_run:
            time.sleep(0.001 if is_due else IDLE_SECONDS / 2)


class Graph:
    def __init__(self):
        self.recorders, self.is_broken, self.name = {}, False, object()

    def include(self, stream):
        if stream.recorder is None:
            stream.recorder = self.recorders[stream] = Stream(stream.device)

    def capture_begin(self, *_, **__):
        global capture
        capture = self
        self.include(current_stream())

    def capture_end(self):
        global capture
        capture, reached = None, needed_for([current_stream().end()])
        for stream in self.recorders:
            stream.recorder = None
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        for recorder in self.recorders.values():
            behind = list(recorder.queue)[reached.get(recorder, 0) :]
            if any(not isinstance(each, Point) and not hasattr(each, "is_poison") for each in behind):
                raise RuntimeError("CUDA error: capturing stream has unjoined work")

    def replay(self):
        origin = current_stream()
        streams = {recorder: Stream(recorder.device) for recorder in self.recorders.values()}
        with lock:
            for recorder, stream in streams.items():
                stream.launch(origin.end())
                for kernel in recorder.queue:
                    is_wait = isinstance(kernel, Point)
                    stream.launch(Point(streams[kernel.stream], kernel.position + 1) if is_wait else kernel)
            for stream in streams.values():
                origin.launch(stream.end())


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None):
    synchronize()
    with use_stream(stream or Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
