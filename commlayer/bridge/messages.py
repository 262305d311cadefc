"""torch's point-to-point calls, which have handles, tags and a receive from any rank, over a blocking send and recv."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.core import streams
from commlayer.core.communicator import Communicator
from commlayer.core.context import Context
from commlayer.core.operands import ALL_DTYPES, operand
from commlayer.core.work import Work, WorkQueue
from commlayer.errors import ConfigError, MismatchError
from commlayer.profile.timings import Call

_POLL_SECONDS = 0.001
#: A receive's entry in a profile. The profile takes the message's dtype and size from the sender's entry.
_SIZE_UNKNOWN = Call.of(("send",), 0)


@dataclasses.dataclass(eq=False)
class _Receive:
    target: Tensor
    src: int | None
    tag: int
    #: The handle, whose result is the sender's rank.
    done: Work[int]
    #: The caller's GPU work, which may still use ``target``.
    ready: streams.Mark

    def takes(self, src: int, tag: int) -> bool:
        return self.src in (None, src) and self.tag == tag

    def fits(self, dtype: torch.dtype, count: int) -> bool:
        return (self.target.dtype, self.target.numel()) == (dtype, count)


class _Message(NamedTuple):
    src: int
    tag: int
    values: Tensor


class Messages:
    """The sends and receives of one process group.

    Each direction between two ranks has its own link and thread, so two ranks may both send first. A receive may be
    posted long before its message, so it is timed only while something waits for its handle.

    A header with the tag and size precedes each message. Senders also count their messages in the store. A receive from
    any rank polls those counts, because a blocking read on every link could not be cancelled.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._store = comm.context.group.store
        self._links: dict[tuple[int, int], Context] = {}
        self._lane = streams.Lane()
        self._threads: dict[tuple[int | None, int], WorkQueue] = collections.defaultdict(
            lambda: WorkQueue(comm.context.executor.note_failure)
        )
        self._stopped = False
        self._lock = threading.RLock()
        self._waiting: list[_Receive] = []
        self._unmatched: list[_Message] = []
        self._sent: collections.Counter[int] = collections.Counter()
        self._read: collections.Counter[int] = collections.Counter()

    def send(self, t: Tensor, dst: int, tag: int) -> Work[None]:
        self._comm.context.executor.require_open("send")
        check, rank = self._comm.context.checks["send"], self._comm.rank
        check.tensor(t)
        check.peer(dst, "dst")

        def write() -> None:
            self._sent[dst] += 1
            self._store.set(f"sent/{rank}/{dst}", str(self._sent[dst]))
            link = self._link(rank, dst)
            with link.executor.span(Call.of(("send", t.dtype), t.nbytes), t):
                _transfer(link, "send", torch.tensor([tag, ALL_DTYPES.index(t.dtype), t.numel()], device="cpu"))
                _transfer(link, "send", t)

        with self._lock:
            work = self._threads[rank, dst].submit(write, (), self._comm.context.executor.mark("send", t))
        work.progress = functools.partial(self._wait, "send", dst)
        return work

    def recv(self, t: Tensor, src: int | None, tag: int) -> Work[int]:
        self._comm.context.executor.require_open("recv")
        check = self._comm.context.checks["recv"]
        check.tensor(t, written=True)
        src = None if src is None else check.peer(src, "src")
        ready = self._comm.context.executor.mark("recv", t)
        receive = _Receive(t, src, tag, Work(functools.partial(self._wait, "recv", src)), ready)
        with self._lock:
            index = next((i for i, early in enumerate(self._unmatched) if receive.takes(early.src, early.tag)), None)
            if index is not None:
                self._deliver(self._unmatched.pop(index), receive, [])
                return receive.done
            self._waiting.append(receive)
            if src is None:
                self._threads[None, self._comm.rank].submit(self._poll_senders, (receive,), [])
            else:
                self._start_reading(src)
        return receive.done

    def close(self, abort: bool) -> None:
        """Finish the pending sends, unless the communicator is being aborted, and stop the threads."""
        try:
            for (src, _), thread in list(self._threads.items()):
                if src == self._comm.rank and not abort:
                    thread.drain()
        finally:
            self._stopped = True
            for thread in list(self._threads.values()):
                thread.stop()

    def _wait(self, name: str, peer: int | None, work: Work[Any]) -> None:
        """Wait for a send or a receive to end, under the communicator's timeout."""
        context = self._comm.context

        def until_done() -> None:
            while not work.join(0.1):
                if context.monitor.diagnosis is not None:
                    raise context.monitor.diagnosis

        if not work.is_completed():
            peers = [] if peer is None else [peer]
            context.executor.guard((name, *peers), until_done, ranks=peers or None)

    def _link(self, src: int, dst: int) -> Context:
        if (src, dst) not in self._links:
            # A library's connect cannot be cancelled, so wait until both ranks have asked for the link.
            self._store.add(f"wanted/{src}/{dst}", 1)
            while self._store.add(f"wanted/{src}/{dst}", 0) < 2:
                if self._stopped:
                    raise ConfigError(f"The group was closed on rank {self._comm.rank} before its peer came.")
                time.sleep(_POLL_SECONDS)
            self._links[src, dst] = self._comm.context.link([src, dst], f"link-{src}-{dst}")
        return self._links[src, dst]

    def _start_reading(self, src: int, at_least: int = 0) -> None:
        def read() -> None:
            try:
                while self._read[src] < at_least or any(receive.src == src for receive in list(self._waiting)):
                    link = self._link(src, self._comm.rank)
                    with link.executor.span(_SIZE_UNKNOWN, None):
                        self._read_one(link, src)
            except Exception as error:
                self._fail([receive for receive in list(self._waiting) if receive.src in (None, src)], error)

        with self._lock:
            self._threads[src, self._comm.rank].submit(read, (), streams.mark(None, self._comm.device))

    def _read_one(self, link: Context, src: int) -> None:
        _transfer(link, "recv", header := torch.empty(3, dtype=torch.int64, device="cpu"))
        tag, code, count = header.tolist()
        self._read[src] += 1
        receive = self._claim(src, tag)
        direct = receive is not None and receive.fits(ALL_DTYPES[code], count)
        values = receive.target if receive and direct else torch.empty(count, dtype=ALL_DTYPES[code], device="cpu")
        try:
            link.executor.queue.lane.run_after(receive.ready if receive else [], _transfer, link, "recv", values)
        except Exception as error:
            if receive is not None:
                receive.done.finish(error=error)
            raise
        with self._lock:
            receive = receive or self._claim(src, tag)  # A matching receive may have been posted meanwhile.
            if receive is None:
                self._unmatched.append(_Message(src, tag, values))
                return
        self._deliver(_Message(src, tag, values), receive, receive.ready)

    def _claim(self, src: int, tag: int) -> _Receive | None:
        with self._lock:
            receive = next((receive for receive in self._waiting if receive.takes(src, tag)), None)
            if receive is not None:
                self._waiting.remove(receive)
            return receive

    def _deliver(self, message: _Message, receive: _Receive, ready: streams.Mark) -> None:
        """Finish a receive. On the caller's thread ``ready`` is empty, and the copy runs on the current stream."""
        values, target = message.values, receive.target
        if not receive.fits(values.dtype, values.numel()):
            problem = (
                f"recv on rank {self._comm.rank}: the buffer holds {target.numel()} x {target.dtype}, but rank "
                f"{message.src} sent {values.numel()} x {values.dtype}. Give both the same size and dtype."
            )
            receive.done.finish(error=MismatchError(problem))
            self._comm.context.executor.note_failure(receive.done)
            return
        if values is not target:
            self._lane.run_after(ready, operand(target).write_from, operand(values).tensor)
        receive.done.finish(message.src)

    def _poll_senders(self, receive: _Receive) -> None:
        """Poll the senders' counts in the store, and read each new message until one matches this receive."""
        comm, seen = self._comm, collections.Counter[int]()
        try:
            while receive in self._waiting and not self._stopped:
                for src in range(comm.world_size):
                    if (announced := self._store.add(f"sent/{src}/{comm.rank}", 0)) > seen[src]:
                        seen[src] = announced
                        self._start_reading(src, announced)
                time.sleep(_POLL_SECONDS)
        except Exception as error:
            self._fail([receive], error)

    def _fail(self, receives: list[_Receive], error: Exception) -> None:
        with self._lock:
            for receive in receives:
                if receive in self._waiting:
                    self._waiting.remove(receive)
                    receive.done.finish(error=error)


def _transfer(link: Context, primitive: str, t: Tensor) -> None:
    """Send or receive on a link, which carries messages from its rank 0 to its rank 1."""
    x, peer = operand(t), int(primitive == "send")
    step = functools.partial(link.transport.run, primitive, (x,), (peer,))
    link.executor.guard((primitive, x.dtype, x.shape, peer), step, None, (peer,))
