"""torch's point-to-point calls, which have handles, tags and a receive from any rank, over a blocking send and recv."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.backend import DTYPES
from commlayer.core.communicator import Communicator
from commlayer.core.operands import operand
from commlayer.core.work import Task, WorkQueue
from commlayer.errors import ConfigError, MismatchError

_POLL_SECONDS = 0.001


@dataclasses.dataclass(eq=False)
class _Receive:
    target: Tensor
    src: int | None
    tag: int
    #: Its result is the sender's rank.
    done: Future[int] = dataclasses.field(default_factory=Future)

    def takes(self, src: int, tag: int) -> bool:
        return self.src in (None, src) and self.tag == tag

    def fits(self, dtype: torch.dtype, count: int) -> bool:
        return (self.target.dtype, self.target.numel()) == (dtype, count)


class _Message(NamedTuple):
    src: int
    tag: int
    values: Tensor


class Messages:
    """Each direction between two ranks has its own link and thread, so two ranks may both send first.

    A receive may be posted long before its message, so it is timed only while somebody waits for its handle.

    A header with the tag and size goes before each message. Senders also count their messages in the store, where
    a receive from any rank looks for them: a blocking read on every link could never be called off.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._store = comm._adapter.group.store
        self._links: dict[tuple[int, int], Communicator] = {}
        self._threads: dict[tuple[int | None, int], WorkQueue] = collections.defaultdict(WorkQueue)
        self._stopped = False
        self._lock = threading.RLock()
        self._waiting: list[_Receive] = []
        self._early: list[_Message] = []
        self._sent: collections.Counter[int] = collections.Counter()
        self._read: collections.Counter[int] = collections.Counter()

    def send(self, t: Tensor, dst: int, tag: int) -> Future[None]:
        check, rank = self._comm._checks["send"], self._comm.rank
        check.tensor(t)
        check.peer(dst, "dst")

        def write() -> None:
            self._sent[dst] += 1
            self._store.set(f"sent/{rank}/{dst}", str(self._sent[dst]))
            link = self._link(rank, dst)
            link.send(torch.tensor([tag, DTYPES.index(t.dtype), t.numel()], device="cpu"), 1)
            link.send(t, 1)

        with self._lock:
            return self._threads[rank, dst].submit(write, {self._comm.device, t.device}).future

    def recv(self, t: Tensor, src: int | None, tag: int) -> Future[int]:
        check = self._comm._checks["recv"]
        check.tensor(t, written=True)
        receive = _Receive(t, None if src is None else check.peer(src, "src"), tag)
        _settle(t)
        with self._lock:
            index = next((i for i, early in enumerate(self._early) if receive.takes(early.src, early.tag)), None)
            if index is not None:
                self._deliver(self._early.pop(index), receive)
                return receive.done
            self._waiting.append(receive)
            if src is None:
                self._threads[None, self._comm.rank].submit(lambda: self._look_out(receive), ())
            else:
                self._start_reading(src)
        return receive.done

    def wait(self, call: Future[Any], name: str, peer: int | None) -> None:
        """Wait for a send or a receive to end, under the communicator's timeout."""
        watched = self._comm._dispatcher.watched

        def until_done() -> None:
            while not futures.wait([call], 0.1).done:
                if watched.verdict is not None:
                    raise watched.verdict

        if not call.done():
            signature = (name,) if peer is None else (name, peer)
            self._comm._dispatcher.guard(signature, until_done, ranks=None if peer is None else [peer])

    def close(self) -> None:
        """Let messages that are on their way leave, unless the communicator has failed."""
        try:
            for (src, dst), thread in list(self._threads.items()):
                if src == self._comm.rank and isinstance(thread.latest, Task) and not self._comm._abandoned:
                    self.wait(thread.latest.future, "send", dst)
        finally:
            self._stopped = True
            for thread in list(self._threads.values()):
                thread.stop()

    def _link(self, src: int, dst: int) -> Communicator:
        if (src, dst) not in self._links:
            # Nothing can call off a library's connecting, so it starts only once both ends want it.
            self._store.add(f"wanted/{src}/{dst}", 1)
            while self._store.add(f"wanted/{src}/{dst}", 0) < 2:
                if self._stopped:
                    raise ConfigError(f"The group was closed on rank {self._comm.rank} before its peer came.")
                time.sleep(_POLL_SECONDS)
            self._links[src, dst] = self._comm._subgroup([src, dst], f"link-{src}-{dst}", watched=False)
        return self._links[src, dst]

    def _start_reading(self, src: int, at_least: int = 0) -> None:
        def read() -> None:
            try:
                while self._read[src] < at_least or any(receive.src == src for receive in list(self._waiting)):
                    self._read_one(src)
            except Exception as error:
                self._fail([receive for receive in list(self._waiting) if receive.src in (None, src)], error)

        with self._lock:
            self._threads[src, self._comm.rank].submit(read, {self._comm.device})

    def _read_one(self, src: int) -> None:
        link = self._link(src, self._comm.rank)
        tag, code, count = link.recv(torch.empty(3, dtype=torch.int64, device="cpu"), 0).tolist()
        self._read[src] += 1
        receive = self._claim(src, tag)
        direct = receive is not None and receive.fits(DTYPES[code], count)
        values = receive.target if receive and direct else torch.empty(count, dtype=DTYPES[code], device="cpu")
        try:
            link.recv(values, 0)
        except Exception as error:
            if receive is not None:
                receive.done.set_exception(error)
            raise
        with self._lock:
            receive = receive or self._claim(src, tag)  # One may have been posted meanwhile.
            if receive is None:
                self._early.append(_Message(src, tag, values))
                return
        self._deliver(_Message(src, tag, values), receive)

    def _claim(self, src: int, tag: int) -> _Receive | None:
        with self._lock:
            receive = next((receive for receive in self._waiting if receive.takes(src, tag)), None)
            if receive is not None:
                self._waiting.remove(receive)
            return receive

    def _deliver(self, message: _Message, receive: _Receive) -> None:
        values, target = message.values, receive.target
        if not receive.fits(values.dtype, values.numel()):
            problem = (
                f"recv on rank {self._comm.rank}: the buffer holds {target.numel()} x {target.dtype}, but rank "
                f"{message.src} sent {values.numel()} x {values.dtype}. Give both the same size and dtype."
            )
            receive.done.set_exception(MismatchError(problem))
            return
        if values is not target:
            operand(target).write_from(values)
        _settle(target)
        receive.done.set_result(message.src)

    def _look_out(self, receive: _Receive) -> None:
        """Have each message that a peer announces read, until one is for this receive."""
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
                    receive.done.set_exception(error)


def _settle(t: Tensor) -> None:
    """A reading thread may be running already, so no event can order it with the caller's stream."""
    if t.is_cuda:
        torch.cuda.current_stream(t.device).synchronize()
