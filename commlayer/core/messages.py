"""``send`` and ``recv``. Each direction between two ranks has an order of its own, apart from the collectives'."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from time import perf_counter

from commlayer import compat
from commlayer.backend import Backend
from commlayer.core import streams, subgroups
from commlayer.core.executor import Executor
from commlayer.core.operands import Operand
from commlayer.core.transport import Transport
from commlayer.core.work import Work, WorkQueue
from commlayer.profile import timings
from commlayer.watch.stats import Counters


@dataclasses.dataclass
class _Direction:
    queue: WorkQueue
    #: The transport and the peer's rank in it. The first message sets them.
    transport: Transport | None = None
    peer: int = 0
    #: Set once a message has passed through a library that enqueues. Until then that library may block to connect.
    tracker: streams.Tracker | None = None


class Messages:
    """Runs a communicator's messages.

    An async message runs on its direction's thread, or is enqueued on its direction's lane. So no message waits behind
    one that goes the other way or to another rank, and a ring of them cannot deadlock.
    """

    def __init__(self, executor: Executor, transport: Transport, backend: str, counters: Counters) -> None:
        self._executor, self._transport, self._backend, self._counters = executor, transport, backend, counters
        self._directions: dict[tuple[str, int], _Direction] = collections.defaultdict(
            lambda: _Direction(WorkQueue(executor.note_failure))
        )
        self._device, self._numbers = transport.adapter.group.device, itertools.count()
        self._is_on_gpu = self._device.type == "cuda"

    def run(self, primitive: str, x: Operand, peer: int) -> None:
        """Send or receive on this thread and stream, after the earlier messages in that direction."""
        direction = self._direction(primitive, x, peer)
        if direction.queue.last is not None:
            direction.queue.drain()
        if direction.queue.lane.flights:
            direction.queue.lane.join()
        self._transfer(direction, primitive, x, peer)
        x.result()  # For a CuPy array, this orders CuPy's stream after the call.

    def start(self, primitive: str, x: Operand, peer: int) -> Work[Operand | None]:
        self._executor.require_open(primitive)
        direction = self._direction(primitive, x, peer)
        queue, arguments = direction.queue, (direction, primitive, x, peer)
        if direction.tracker is not None and x.device == self._device and queue.is_idle():
            return queue.enqueue(x.device, self._transfer, arguments)
        ready = self._executor.mark(primitive, x) + streams.mark(None, self._device)
        return queue.submit(self._transfer, arguments, ready)

    def exchange(self, sent: Operand, dst: int, target: Operand, src: int) -> None:
        """Send and receive at once."""
        self._direction("recv", target, src)  # Refuse a capture before anything is started.
        (start, stop), (other_start, other_stop) = sent.span(), target.span()
        # Copy before either message starts. On a GPU, loading the copy's kernel could wait for a running receive.
        if sent.flat is None or (start < other_stop and other_start < stop):
            sent = sent.copy()
        works = self.start("send", sent, dst), self.start("recv", target, src)
        works[1].was_seen = True  # If the send fails, so does the communicator, and one report is enough.
        for work in works:
            work.wait()

    def links(self) -> list[Backend]:
        """Return the adapters that were connected for messages alone."""
        transports = (direction.transport for direction in list(self._directions.values()))
        return [each.adapter for each in transports if each is not None and each is not self._transport]

    def finish(self) -> None:
        """Wait for the pending messages."""
        for direction in list(self._directions.values()):
            direction.queue.drain()

    def is_idle(self) -> bool:
        """Return whether no message is running. An interrupted one gets a moment to end."""
        return all(each.queue.last is None or each.queue.last.join(0.25) for each in list(self._directions.values()))

    def close(self, *, abort: bool) -> None:
        """Stop the threads and close the links. A link's two ends may wait for each other, so all ranks go in order."""
        for _, direction in sorted(self._directions.items(), key=lambda entry: self._ends(*entry[0])):
            direction.queue.stop()
            is_link = direction.transport is not self._transport
            if direction.transport and is_link and direction.queue.is_idle() and not self._executor.is_in_a_graph:
                direction.transport.close(abort=abort)

    def _ends(self, primitive: str, peer: int) -> list[int]:
        return [self._transport.rank, peer] if primitive == "send" else [peer, self._transport.rank]

    def _direction(self, primitive: str, x: Operand, peer: int) -> _Direction:
        direction = self._directions[primitive, peer]
        if self._is_on_gpu and (direction.tracker is None or not x.is_torchs_on(self._device)):
            self._executor.require_no_capture(primitive)
        return direction

    def _transfer(self, direction: _Direction, primitive: str, x: Operand, peer: int) -> Operand | None:
        signature, start = (primitive, x.dtype, x.shape, peer), perf_counter()
        timed = timings.Call.of(("send", x.dtype), x.nbytes)
        with compat.profiled(primitive), self._executor.span(timed, x, "messages", self._ends(primitive, peer)):
            self._executor.guard(signature, functools.partial(self._move, direction, primitive, x, peer), None, (peer,))
        if x.nbytes and direction.transport and direction.transport.enqueues:
            if streams.is_capturing():
                self._executor.was_captured = True
            else:
                direction.tracker = direction.tracker or self._executor.new_tracker(direction.transport.device)
                direction.tracker.add((signature, None, (peer,), next(self._numbers)))
        self._counters[primitive].add(x.nbytes, perf_counter() - start)
        return x if primitive == "recv" else None

    def _move(self, direction: _Direction, primitive: str, x: Operand, peer: int) -> None:
        if direction.transport is None:
            direction.transport, direction.peer = self._connect(primitive, peer)
        direction.transport.run(primitive, (x,), (direction.peer,))

    def _connect(self, primitive: str, peer: int) -> tuple[Transport, int]:
        """A library that enqueues runs a pair's messages on one stream, so each direction needs a link of its own."""
        if self._transport.adapter.defines("send") and not self._transport.enqueues:
            return self._transport, peer
        ends = self._ends(primitive, peer)
        adapter, _ = subgroups.link(self._transport.adapter, self._backend, ends, f"messages-{ends[0]}-{ends[1]}")
        return Transport(adapter), ends.index(peer)
