"""One communicator, as the watchdog sees it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence

from commlayer.backend import Backend, Group
from commlayer.errors import CommError
from commlayer.watch.flight_recorder import CallLog, State
from commlayer.watch.reports import Wait
from commlayer.watch.signatures import Signature, describe

_RECORDS = "last-states"


class Watched:
    def __init__(self, group: Group, backend_name: str) -> None:
        self.group, self.backend_name = group, backend_name
        self.log = CallLog()
        #: None until the library has connected.
        self.backend: Backend | None = None
        self.closed = self.finished = self.failed = False
        self.verdict: CommError | None = None
        self.peers = tuple(rank for rank in group.ranks if rank != self.rank)
        self._waits: dict[object, tuple[Signature, int | None, Sequence[int] | None]] = {}

    @property
    def rank(self) -> int:
        """This process's rank in the whole job."""
        return self.group.ranks[self.group.rank]

    def begin(self, signature: Signature, number: int | None = None, ranks: Sequence[int] | None = None) -> object:
        """Have a wait timed that is not the making of a collective. ``ranks`` count within the group."""
        self._waits[key := object()] = signature, number, ranks
        return key

    def end(self, key: object) -> None:
        self._waits.pop(key, None)

    @contextlib.contextmanager
    def waiting(
        self, signature: Signature, number: int | None = None, ranks: Sequence[int] | None = None
    ) -> Iterator[None]:
        key = self.begin(signature, number, ranks)
        try:
            yield
        finally:
            self.end(key)

    def keys(self) -> list[object]:
        """Identify each wait that is under way. The watchdog times those that it sees again."""
        return [*([self.log.count] if self.log.active else []), *list(self._waits)]

    def wait(self, key: object) -> Wait | None:
        """Give None for a wait that has ended."""
        if isinstance(key, int):
            number, signature = self.log.latest()
            return self.describe(signature, number, None) if number == key and self.log.active else None
        return None if (parts := self._waits.get(key)) is None else self.describe(*parts)

    def describe(self, signature: Signature, number: int | None, ranks: Sequence[int] | None) -> Wait:
        peers = self.peers if ranks is None else (self.group.ranks[rank] for rank in ranks if rank != self.group.rank)
        return Wait(describe(signature)[:300], number, tuple(peers), any_of=signature == ("recv",))

    def state(self) -> State:
        state = self.log.state()
        state["waiting"] = [wait.call for wait in map(self.wait, self.keys()) if wait is not None]
        state["closed"], state["finished"], state["failed"] = self.closed, self.finished, self.failed
        state["verdict"] = None if self.verdict is None else [type(self.verdict).__name__, str(self.verdict)]
        return state

    def failure(self, call: str, cause: object) -> str:
        return f"{call} failed on rank {self.rank} ({self.backend_name}): {cause}"

    # These two may hang with the store, so they run as errands.

    def records(self, addition: str = "") -> dict[int, State]:
        """Give the last state of each rank that has closed or failed, which outlives its process."""
        self.group.store.append(_RECORDS, addition)  # type: ignore[attr-defined]  # Else get would wait for the key.
        return dict(map(json.loads, self.group.store.get(_RECORDS).splitlines()))

    def publish(self) -> dict[int, State]:
        """Add this rank's to the `records`, and give them."""
        records = self.records(json.dumps([self.rank, self.state()]) + "\n")
        if sum(state["closed"] for state in records.values()) == self.group.world_size:
            self.group.store.set(_RECORDS, "")
        return records
