"""The owner of a communicator's state, and of the record of what its rank is waiting for."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence

from commlayer.backend import Backend, Group
from commlayer.errors import CommError, ConfigError
from commlayer.watch.flight_recorder import FlightRecorder, Snapshot
from commlayer.watch.reports import Wait
from commlayer.watch.signatures import Signature, describe

_RECORDS = "last-states"
_CLOSED = ConfigError, "the communicator is closed. Make the call before close(), or init() again."


State = enum.Enum("State", "OPEN FAILED CLOSED")
OPEN, FAILED, CLOSED = State


class Monitor:
    def __init__(self, group: Group, backend_name: str, adapter: Backend | None = None) -> None:
        #: The adapter is None until the library has connected.
        self.group, self.backend_name, self.adapter = group, backend_name, adapter
        self.log = FlightRecorder()
        #: Only `fail`, `close` and `disown` change it.
        self.state = OPEN
        #: The kind of error that ended it.
        self.failure: type[CommError] | None = None
        #: What the watchdog has found out from the peers.
        self.verdict: CommError | None = None
        self._refusal: tuple[type[CommError], str] = _CLOSED
        self._finished = self._aborted = False
        self.peers = tuple(rank for rank in group.ranks if rank != self.rank)
        self._waits: dict[object, tuple[Signature, int | None, Sequence[int] | None]] = {}

    @property
    def rank(self) -> int:
        """This process's rank in the whole job."""
        return self.group.ranks[self.group.rank]

    @property
    def gave_up(self) -> bool:
        return self._aborted or self.failure is not None

    def fail(self, kind: type[CommError], call: str, cause: object) -> None:
        if self.state is OPEN:
            self.state, self.failure = FAILED, kind
            self._refusal = kind, f"the communicator is unusable since {call} failed: {cause}"

    def close(self, *, finished: bool, aborted: bool) -> None:
        """``finished`` tells whether every call that this rank has begun is at an end."""
        self._finished, self._aborted, self.state = finished and self.state is OPEN, aborted, CLOSED
        self._refusal = _CLOSED

    def disown(self) -> None:
        """Close in a forked child, which shares its parent's connections and must not touch them."""
        self.state = CLOSED
        self._refusal = ConfigError, "this is a forked process, and the communicator belongs to its parent."

    def refusal(self, call: str) -> CommError:
        """Give the error for a call that comes when the state is not open."""
        return self._refusal[0](f"{call} on rank {self.group.rank}: {self._refusal[1]}")

    def begin(self, signature: Signature, number: int | None = None, ranks: Sequence[int] | None = None) -> object:
        """Have a wait timed that is not the making of a collective. ``ranks`` count within the group."""
        self._waits[key := object()] = signature, number, ranks
        return key

    def end(self, key: object) -> None:
        self._waits.pop(key, None)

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

    def snapshot(self) -> Snapshot:
        state = self.log.snapshot()
        state["waiting"] = [wait.call for wait in map(self.wait, self.keys()) if wait is not None]
        state["closed"], state["finished"], state["failed"] = self.state is CLOSED, self._finished, self.gave_up
        state["verdict"] = None if self.verdict is None else [type(self.verdict).__name__, str(self.verdict)]
        return state

    def report(self, call: str, cause: object) -> str:
        return f"{call} failed on rank {self.rank} ({self.backend_name}): {cause}"

    # These two may hang with the store, so they run on its thread.

    def records(self, addition: str = "") -> dict[int, Snapshot]:
        """Give the last state of each rank that has closed or failed, which outlives its process."""
        self.group.store.append(_RECORDS, addition)  # type: ignore[attr-defined]  # Else get would wait for the key.
        return dict(map(json.loads, self.group.store.get(_RECORDS).splitlines()))

    def publish(self) -> dict[int, Snapshot]:
        """Add this rank's to the `records`, and give them."""
        records = self.records(json.dumps([self.rank, self.snapshot()]) + "\n")
        if sum(state["closed"] for state in records.values()) == self.group.world_size:
            self.group.store.set(_RECORDS, "")
        return records
