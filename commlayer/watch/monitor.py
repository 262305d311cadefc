"""Holds a communicator's state (open, failed or closed), and records what its rank is waiting for."""

from __future__ import annotations

import enum
import json
from collections.abc import Callable, Sequence
from typing import Any

from commlayer.backend import Backend, Group
from commlayer.errors import CommError, ConfigError
from commlayer.watch.flight_recorder import FlightRecorder, Snapshot
from commlayer.watch.reports import Diagnosis, Wait
from commlayer.watch.signatures import Signature

_RECORDS = "last-states"
_CLOSED = ConfigError, "the communicator is closed. Make the call before close(), or init() again."


State = enum.Enum("State", "OPEN FAILED CLOSED")
OPEN, FAILED, CLOSED = State


class Monitor:
    def __init__(self, group: Group, backend_name: str, adapter: Backend | None = None) -> None:
        #: The adapter is None until the library has connected.
        self.group, self.backend_name, self.adapter = group, backend_name, adapter
        self.log = FlightRecorder()
        #: Only `fail`, `close` and `disown` change the state.
        self.state = OPEN
        #: The class of the error that failed the communicator.
        self.failure: type[CommError] | None = None
        #: The error that the watchdog has diagnosed from the peers' states, with the suspects' stacks.
        self.diagnosis: CommError | None = None
        #: The same without the stacks, as the peers get it.
        self.shared_diagnosis: Diagnosis | None = None
        self._refusal: tuple[type[CommError], str] = _CLOSED
        self._finished = self._aborted = False
        self.peers = tuple(rank for rank in group.ranks if rank != self.rank)
        #: Functions that each return the oldest of some calls that have not ended on the GPU, as `describe` takes them.
        self.on_gpu: list[Callable[[], Sequence[Any]]] = []
        #: Returns the number of collectives that this rank has enqueued in torch's own NCCL group, if it has one.
        self.torch_count: Callable[[], int | None] = lambda: None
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

    def diagnose(self, diagnosis: Diagnosis, stacks: str) -> CommError:
        """Record a diagnosis, unless there is one already, and return the recorded one's error."""
        if self.diagnosis is None:
            self.shared_diagnosis, self.diagnosis = diagnosis, diagnosis.error(stacks)
        return self.diagnosis

    def close(self, *, finished: bool, aborted: bool) -> None:
        """Mark the communicator as closed. ``finished`` is whether all of this rank's calls have ended."""
        self._finished, self._aborted, self.state = finished and self.state is OPEN, aborted, CLOSED
        self._refusal = _CLOSED

    def disown(self) -> None:
        """Close in a forked child, which shares its parent's connections and must not touch them."""
        self.state = CLOSED
        self._refusal = ConfigError, "this is a forked process, and the communicator belongs to its parent."

    def refusal(self, call: str) -> CommError:
        """Return the error for a call on a communicator that is not open."""
        return self._refusal[0](f"{call} on rank {self.group.rank}: {self._refusal[1]}")

    def begin(self, signature: Signature, number: int | None = None, ranks: Sequence[int] | None = None) -> object:
        """Register a wait that is not a new collective, for the watchdog to time. ``ranks`` count within the group."""
        self._waits[key := object()] = signature, number, ranks
        return key

    def end(self, key: object) -> None:
        self._waits.pop(key, None)

    def waits(self) -> dict[object, Wait]:
        """Return the running waits, each under a key that stays the same while it runs."""
        waits: dict[object, Wait] = {}
        number, signature = self.log.latest()
        if self.log.active:
            waits[number] = self.describe(signature, number, None)
        waits |= {key: self.describe(*parts) for key, parts in self._waits.copy().items()}
        if self.state is not CLOSED:
            on_gpu = [call for running in list(self.on_gpu) for call in running()]
            waits |= {call: self.describe(*call[:3])._replace(may_trail=call[1] is None) for call in on_gpu}
        return waits

    def describe(self, signature: Signature, number: int | None, ranks: Sequence[int] | None) -> Wait:
        peers = self.peers if ranks is None else (self.group.ranks[rank] for rank in ranks if rank != self.group.rank)
        return Wait(signature, number, tuple(peers))

    def snapshot(self) -> Snapshot:
        state = self.log.snapshot()
        state["waiting"] = [wait.call for wait in self.waits().values()]
        state["closed"], state["finished"], state["failed"] = self.state is CLOSED, self._finished, self.gave_up
        state["diagnosis"], state["torch_count"] = self.shared_diagnosis, self.torch_count()
        return state

    def report(self, call: str, cause: object) -> str:
        return f"{call} failed on rank {self.rank} ({self.backend_name}): {cause}"

    # The next two methods block if the store hangs, so they run on the `StoreThread`.

    def records(self, addition: str = "") -> dict[int, Snapshot]:
        """Return the last state of each rank that has closed or failed. The store keeps it after the process ends."""
        # Appending creates the key, which get would otherwise wait for.
        self.group.store.append(_RECORDS, addition)  # type: ignore[attr-defined]
        return dict(map(json.loads, self.group.store.get(_RECORDS).splitlines()))

    def publish(self) -> dict[int, Snapshot]:
        """Add this rank's state to the `records`, and return them all."""
        records = self.records(json.dumps([self.rank, self.snapshot()]) + "\n")
        if sum(state["closed"] for state in records.values()) == self.group.world_size:
            self.group.store.set(_RECORDS, "")
        return records
