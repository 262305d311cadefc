"""Counts of a communicator's calls."""

from typing import TypedDict


class CallStats(TypedDict):
    calls: int
    bytes: int
    seconds: float


class Totals:
    __slots__ = ("bytes", "calls", "seconds")

    def __init__(self) -> None:
        self.calls = self.bytes = 0
        self.seconds = 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        self.calls += 1
        self.bytes += nbytes
        self.seconds += seconds


class Counters(dict[str, Totals]):
    """Totals by the name of the call."""

    def __missing__(self, name: str) -> Totals:
        return self.setdefault(name, Totals())

    def snapshot(self) -> dict[str, CallStats]:
        return {
            name: CallStats(calls=t.calls, bytes=t.bytes, seconds=t.seconds)
            for name, t in list(self.items())
            if t.calls
        }
