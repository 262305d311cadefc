"""A rank's record of its collective calls on one communicator, and what it tells the other ranks of it."""

from __future__ import annotations

import collections
import functools
import zlib
from typing import TypedDict

from commlayer.watch.calls import Signature, describe

#: How many calls are kept to show where ranks parted ways. The digest covers all.
KEPT = 32


class State(TypedDict):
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
    #: Whether it has given up, with an exception or after a failed call.
    failed: bool
    #: The name of the error that it found in another rank, and the cause.
    verdict: list[str] | None


class CallLog:
    __slots__ = ("active", "count", "digest", "recent")

    def __init__(self) -> None:
        self.count = self.digest = 0
        self.recent: collections.deque[Signature] = collections.deque(maxlen=KEPT)
        #: Whether the latest call is still being made.
        self.active = False

    def record(self, signature: Signature) -> None:
        """`commlayer.core.repeats` has these lines too, where a call of a function would show."""
        self.count += 1
        self.digest = hash((self.digest, code_of(signature)))
        self.recent.append(signature)

    def forget(self, count: int) -> None:
        """Start afresh after a mismatch that all ranks were told of."""
        self.count, self.digest = count, 0
        self.recent.clear()

    def state(self) -> State:
        while True:  # Another thread may be making a call.
            count, digest, recent = self.count, self.digest, self.recent.copy()
            if count == self.count:
                break
        calls = [describe(signature)[:200] for signature in recent]
        return State(
            count=count,
            digest=digest,
            calls=calls,
            waiting=[],
            elsewhere=None,
            closed=False,
            failed=False,
            verdict=None,
        )


@functools.lru_cache(maxsize=4096)
def code_of(signature: Signature) -> int:
    """Give a number that is equal in all processes, as the hash of a string or a dtype is not."""
    return zlib.crc32(describe(signature).encode())
