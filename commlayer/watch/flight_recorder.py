"""A rank's record of its collective calls on one communicator, and what it tells the other ranks of it."""

from __future__ import annotations

import functools
import hashlib
import threading
import zlib
from typing import TypedDict

from commlayer.watch.signatures import Signature, describe

#: How many calls are kept to show where ranks parted ways. The digest covers all.
KEPT = 32


class Snapshot(TypedDict):
    """It travels as JSON."""

    count: int
    digest: int
    #: The latest calls, of which the last has the number ``count``.
    calls: list[str]
    #: The calls that the rank is waiting in.
    waiting: list[str]
    #: Else one that it is waiting in on another communicator.
    elsewhere: str | None
    closed: bool
    #: Whether it closed with every call that it had begun at an end.
    finished: bool
    #: Whether it has given up, with an exception or after a failed call.
    failed: bool
    #: The name of the error that it found in another rank, and the cause.
    verdict: list[str] | None


class Entry(bytes):
    """A call's fingerprint, which is equal in all processes, as the hash of a string or a dtype is not."""

    signature: Signature


@functools.lru_cache(maxsize=4096)
def entry_for(signature: Signature) -> Entry:
    entry = Entry(hashlib.blake2b(describe(signature).encode(), digest_size=8).digest())
    entry.signature = signature
    return entry


class FlightRecorder:
    """A call only appends to `entries`. The watchdog folds the older ones into the digest, many at a time."""

    __slots__ = ("_digest", "_folded", "_lock", "active", "entries")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        #: Whether the latest call is still being made.
        self.active = False
        self._folded = self._digest = 0
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        with self._lock:
            return self._folded + len(self.entries)

    def latest(self) -> tuple[int, Signature]:
        """Give the last call, with its number."""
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
        """Give the count, the digest and the latest calls."""
        self.fold()
        with self._lock:
            entries = self.entries[:]
            return self._folded + len(entries), zlib.crc32(b"".join(entries), self._digest), entries[-KEPT:]

    def forget(self, count: int) -> None:
        """Start afresh after a mismatch that all ranks were told of."""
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
            verdict=None,
        )
