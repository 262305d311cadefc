"""The flight recorder: a rank's log of its collectives on one communicator, and the snapshot that peers get."""

from __future__ import annotations

import functools
import hashlib
import threading
import zlib
from collections.abc import Sequence
from typing import Any, TypedDict

from commlayer.watch.signatures import Signature, describe

#: How many recent calls are kept, to show where ranks diverged. The digest covers all calls.
KEPT = 32


class Snapshot(TypedDict):
    """A rank's state on one communicator. It is sent to the peers as JSON."""

    count: int
    digest: int
    #: The latest calls, of which the last has the number ``count``.
    calls: list[str]
    #: The calls that the rank is waiting in.
    waiting: list[str]
    #: If `waiting` is empty, a call that the rank is waiting in on another communicator.
    elsewhere: str | None
    closed: bool
    #: Whether the rank had finished all its calls when it closed.
    finished: bool
    #: Whether the rank has given up, with an exception or after a failed call.
    failed: bool
    #: The fields of the rank's `reports.Diagnosis`, if its watchdog has made one.
    diagnosis: Sequence[Any] | None
    #: The number of collectives in torch's own NCCL group of the same ranks, if there is one.
    torch_count: int | None


class Entry(bytes):
    """A digest of a call's signature. Unlike Python's hash of a string or a dtype, it is equal in all processes."""

    signature: Signature


@functools.lru_cache(maxsize=4096)
def entry_for(signature: Signature) -> Entry:
    entry = Entry(hashlib.blake2b(describe(signature).encode(), digest_size=8).digest())
    entry.signature = signature
    return entry


class FlightRecorder:
    """The log of calls. A call only appends to `entries`. The watchdog later folds old entries into the digest."""

    __slots__ = ("_digest", "_folded", "_lock", "active", "entries")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        #: Whether the latest call is still running.
        self.active = False
        self._folded = self._digest = 0
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        with self._lock:
            return self._folded + len(self.entries)

    def latest(self) -> tuple[int, Signature]:
        """Return the last call, with its number."""
        with self._lock:
            kept = len(self.entries)
            return self._folded + kept, self.entries[kept - 1].signature if kept else ("an earlier call",)

    def fold(self) -> None:
        with self._lock:
            if (old := len(self.entries) - KEPT) > 0:
                self._digest = zlib.crc32(b"".join(self.entries[:old]), self._digest)
                self._folded += old
                del self.entries[:old]

    def summary(self) -> tuple[int, int, list[Entry]]:
        """Return the count, the digest and the latest calls."""
        self.fold()
        with self._lock:
            entries = self.entries[:]
            return self._folded + len(entries), zlib.crc32(b"".join(entries), self._digest), entries[-KEPT:]

    def forget(self, count: int) -> None:
        """Restart the log at call number ``count``, after a mismatch that all ranks have reported."""
        with self._lock:
            self._folded, self._digest = count, 0
            self.entries.clear()

    def snapshot(self) -> Snapshot:
        count, digest, entries = self.summary()
        calls = [describe(entry.signature)[:200] for entry in entries]
        return Snapshot(
            count=count,
            digest=digest,
            calls=calls,
            waiting=[],
            elsewhere=None,
            closed=False,
            finished=False,
            failed=False,
            diagnosis=None,
            torch_count=None,
        )
