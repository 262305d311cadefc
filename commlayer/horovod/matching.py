"""Matches the ranks' calls by name, and runs each once all ranks have made it.

While a rank has a call pending, its communicator's thread takes part in rounds. In each round the ranks exchange their
new calls. So all ranks hold the same table of calls, and run the completed ones in the same order.
"""

from __future__ import annotations

import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from commlayer import dynamo
from commlayer.core import pickles, streams
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

#: The time between rounds while the program is not waiting. The pause lets more calls share a round and be fused.
_CYCLE_SECONDS = 0.001
_NAMES_SHOWN = 5
_starts = itertools.count()


@dataclass(eq=False)
class Request:
    """One rank's call."""

    kind: str
    #: Runs a batch of requests that have this function and equal `options`, and returns their results.
    run: Callable[[Communicator, list[Request]], Sequence[Any]]
    tensors: list[Tensor]
    #: What the ranks must agree on, as an error shows it. It includes the `options`.
    description: str = ""
    options: tuple[Any, ...] = ()
    #: What the other ranks need to know about this call, such as its row count.
    info: Any = None

    #: Each rank's `info`, once all have made the call.
    everyone: list[Any] = field(init=False)
    handle: Work[Any] = field(init=False)
    made_at: float = field(default_factory=time.monotonic)
    #: The caller's GPU work, after which the tensors are ready.
    ready: streams.Mark = field(init=False)


@pickles.plain
class _Announcement(NamedTuple):
    #: This rank's new calls by name: the description that must agree, and the request's `info`.
    calls: dict[str, tuple[str, Any]]
    #: The calls that have waited for longer than the timeout.
    overdue: list[str]
    is_closing: bool


class Matcher:
    def __init__(self, world: Communicator, *, owns_world: bool) -> None:
        #: A duplicate communicator, so that the program may use the world's own at the same time.
        self.comm = Communicator.over(world.context.duplicate(f"horovod-{next(_starts)}"))
        #: What ``hvd.shutdown()`` closes.
        self.owned = world if owns_world else self.comm
        self.is_closed = self._is_serving = self._is_awaited = False
        # The rounds stay on the host. On a GPU, a round that waits for a late rank would hold up cuda.synchronize().
        context, on_host = self.comm.context, self.comm.context.on_host()
        self._rounds = self.comm if on_host is context else Communicator.over(on_host)
        self._executor, self._lane = on_host.executor, streams.Lane()
        self._changed = threading.Condition()
        self._pending: dict[str, Request] = {}
        self._unannounced: dict[str, tuple[str, Any]] = {}
        self._unnamed = collections.Counter[str]()
        #: The calls that only some ranks have made so far, by name and rank.
        self._table: dict[str, dict[int, tuple[str, Any]]] = {}
        self.comm.context.before_close.append(lambda _: setattr(self, "is_closed", True))

    @dynamo.untraced
    def submit(self, request: Request, name: str | None) -> Work[Any]:
        """Add a call, and return its handle. Calls without a name are matched in the order in which they are made."""
        self._executor.require_open(request.kind)
        request.ready = self.comm.context.executor.mark(request.kind, request.tensors)
        with self._changed:
            if name is None:
                self._unnamed[request.kind] += 1
            key = f"{request.kind} " + (f"number {self._unnamed[request.kind]}" if name is None else repr(name))
            if key in self._pending:
                raise ValueError(f"{key} is still under way. Synchronize it first, or give this call another name.")
            self._pending[key], request.handle = request, Work(self._wake_matcher)
            request.handle.allocates = bool(request.ready)
            self._unannounced[key] = request.description, request.info
            if not self._is_serving:
                self._executor.submit(request.kind, self._serve, ())
                self._is_serving = True
        return request.handle

    def _wake_matcher(self, handle: Work[Any]) -> None:
        with self._changed:
            self._is_awaited |= not handle.is_completed()
            self._changed.notify()

    def _serve(self) -> None:
        try:
            while (mine := self._announcement()) is not None:
                everyone = self._rounds.all_gather_object(mine)
                self._run(self._completed(everyone))
                self._fail_stuck_calls(everyone)
        except Exception as error:
            with self._changed:
                self._is_serving, names = False, list(self._pending)
                kind = type(error) if isinstance(error, CommError) else CommError
                for name in names:
                    self._finish(name, error=kind(f"{name} did not end. {error}"))

    def _announcement(self) -> _Announcement | None:
        with self._changed:
            if not self._pending:
                self._is_serving = self._is_awaited = False
                return None
            self._changed.wait_for(lambda: self._is_awaited, _CYCLE_SECONDS)
            calls, self._unannounced, self._is_awaited = self._unannounced, {}, False
            made_by = time.monotonic() - self.comm.context.group.timeout.total_seconds()
            overdue = itertools.takewhile(lambda name: self._pending[name].made_at < made_by, self._pending)
            return _Announcement(calls, list(overdue), self.is_closed)

    def _completed(self, everyone: list[_Announcement]) -> list[str]:
        """Add a round's calls to the table, and return the names of those that all ranks have now made alike."""
        ready = []
        for rank, announcement in enumerate(everyone):
            for name, call in announcement.calls.items():
                self._table.setdefault(name, {})[rank] = call
                if len(self._table[name]) < len(everyone):
                    continue
                descriptions, info = zip(*(call for _, call in sorted(self._table.pop(name).items())), strict=True)
                other = next((index for index, each in enumerate(descriptions) if each != descriptions[0]), None)
                if other is None:
                    self._pending[name].everyone = list(info)
                    ready.append(name)
                else:
                    difference = f"rank 0 has {descriptions[0]}, and rank {other} has {descriptions[other]}"
                    self._finish(name, error=MismatchError(f"{name} differs between ranks: {difference}."))
        return ready

    def _run(self, names: list[str]) -> None:
        batches = collections.defaultdict[Any, list[str]](list)
        for name in names:
            batches[self._pending[name].run, self._pending[name].options].append(name)
        for (run, _), batch in batches.items():
            requests = [self._pending[name] for name in batch]
            results = self._lane.run_after(
                [event for each in requests for event in each.ready], run, self.comm, requests
            )
            for name, result in zip(batch, results, strict=True):
                self._finish(name, result)

    def _fail_stuck_calls(self, everyone: list[_Announcement]) -> None:
        """Fail the calls that a closing rank has not made. If one is overdue fail all, so that every rank reports."""
        overdue = any(name in self._table for announcement in everyone for name in announcement.overdue)
        closing = {rank for rank, announcement in enumerate(everyone) if announcement.is_closing}
        if not (overdue or closing):
            return
        table = dict(self._table)
        for name, makers in table.items():
            missing = [rank for rank in range(len(everyone)) if rank not in makers]
            gone = closing.intersection(missing)
            if not (overdue or gone):
                continue
            del self._table[name]
            if self.comm.rank in makers:
                absent = min(gone or missing)
                theirs = [other for other in table if absent in table[other]][:_NAMES_SHOWN]
                when = (
                    "before it shut down" if gone else f"within {self.comm.context.group.timeout.total_seconds():g} s"
                )
                problem = f"{name} on rank {self.comm.rank}: rank {absent} did not make that call {when}."
                if theirs:
                    problem += f" It waits in {', '.join(theirs)}. Give a call the same name on every rank."
                self._finish(name, error=(PeerLostError if gone else CommTimeoutError)(problem))

    def _finish(self, name: str, result: Any = None, error: BaseException | None = None) -> None:
        with self._changed:
            handle = self._pending.pop(name).handle
            self._unannounced.pop(name, None)
        if error is not None:
            self._executor.note_failure(handle)
        handle.finish(result, error)
