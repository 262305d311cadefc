"""Matches the ranks' records of each call, and keeps only their sums, so that memory does not grow with the run."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from commlayer.profile.results import LONGEST_GAP_SECONDS, Calls, Profile
from commlayer.profile.timings import Channel, Kind, Record

#: A record as numbers. ``kind`` and ``line`` are indices of a table.
ROW = np.dtype(
    [("kind", "<i4"), ("line", "<i4"), ("tensors", "<i8"), ("bytes", "<i8")]
    + [(name, "<f8") for name in ("start", "seconds", "gap", "overlap")]
)
Rows = npt.NDArray[np.void]

#: A straggler's peers wait this much of the run longer than it does.
_LEAST_SHARE = 0.05
#: Ranks start up at different speeds. So a wait that does not recur must be this long to name a straggler.
_LEAST_SINGLE_SECONDS = 1.0
_PAUSES = 3


class Matched(NamedTuple):
    """Consecutive calls of a channel. `rows` is ranks by calls."""

    name: str
    ranks: tuple[int, ...]
    rows: Rows


class _Indices(dict[Any, int]):
    def __missing__(self, key: object) -> int:
        return self.setdefault(key, len(self))


def encode(rank: int, taken: Mapping[Channel, Sequence[Record]], *, is_last: bool) -> bytes:
    """Return a batch: a line of JSON with the tables, and then each channel's rows."""
    kinds, lines = _Indices(), _Indices()
    rows = [
        (kinds[kind], lines[line], tensors, nbytes, *times)
        for records in taken.values()
        for (kind, tensors, nbytes), line, *times in records
    ]
    channels = [(*key, len(records)) for key, records in taken.items()]
    return json.dumps([rank, is_last, channels, list(kinds), list(lines)]).encode() + b"\n" + np.array(rows, ROW).data


class Summary:
    def __init__(self, backend: str, device: str, world_size: int) -> None:
        self._job, self.seconds = (backend, device, world_size), 0.0
        self.kinds, self.lines = _Indices(), _Indices()
        #: The ranks that have posted their last batch.
        self.finished: set[int] = set()
        self._unmatched: dict[Channel, dict[int, Rows]] = collections.defaultdict(dict)
        #: The sums that `Calls` has, by the kind, the power of two of the size, and the number of ranks.
        self._sums: dict[tuple[int, int, int], npt.NDArray[np.float64]] = collections.defaultdict(lambda: np.zeros(7))
        self._waits = np.zeros(world_size)
        self._squared_waits = 0.0
        #: The calls with the longest waits: the others' mean wait, and each rank's.
        self._longest: list[tuple[float, npt.NDArray[np.float64]]] = []
        #: The others' waits, by the rank that came last and their own line.
        self._waits_by_place: dict[tuple[int, int], float] = collections.defaultdict(float)

    def add(self, batch: bytes) -> Iterator[Matched]:
        """Take one rank's batch. Add up and yield the calls that all their ranks have now reported."""
        header, _, data = batch.partition(b"\n")
        rank, is_last, channels, kinds, lines = json.loads(header)
        rows = np.frombuffer(data, ROW).copy()
        rows["kind"] = np.array([self.kinds[Kind(*kind)] for kind in kinds], int)[rows["kind"]]
        rows["line"] = np.array([self.lines[line] for line in lines], int)[rows["line"]]
        if is_last:
            self.finished.add(rank)
        for name, ranks, count in channels:
            by_rank = self._unmatched[name, tuple(ranks)]
            by_rank[rank], rows = np.concatenate([by_rank.get(rank, rows[:0]), rows[:count]]), rows[count:]
            if len(by_rank) == len(ranks) and (common := min(map(len, by_rank.values()))):
                matched = np.stack([by_rank[member][:common] for member in ranks])
                by_rank.update({member: own[common:].copy() for member, own in by_rank.items()})
                if not any(map(len, by_rank.values())):
                    del self._unmatched[name, tuple(ranks)]
                if (matched := matched[:, np.isfinite(matched["seconds"]).all(0)]).size:
                    self._add_up(np.array(ranks), matched)
                    yield Matched(name, tuple(ranks), matched)

    def end_world(self) -> None:
        """Drop what some rank never reported, so that a later world's calls are matched with each other."""
        self._unmatched.clear()
        self.finished.clear()

    def profile(self) -> Profile:
        stragglers, by_line = self._stragglers(), collections.defaultdict[str, float](float)
        kinds: list[Kind] = list(self.kinds)
        lines = list(self.lines)
        for (rank, line), seconds in self._waits_by_place.items():
            if rank in stragglers and lines[line]:
                by_line[lines[line]] += seconds
        calls = []
        for (kind, _, ranks), sums in self._sums.items():
            count, tensors, nbytes, *seconds = sums.tolist()
            calls.append(Calls(*kinds[kind], ranks, int(count), int(tensors), int(nbytes), *seconds))
        calls.sort(key=lambda each: -each.transfer_seconds - each.wait_seconds)
        worst = max(by_line, key=by_line.__getitem__, default="")
        return Profile(*self._job, self.seconds, calls, self._waits.tolist(), stragglers, worst)

    def _add_up(self, ranks: npt.NDArray[np.int64], rows: Rows) -> None:
        last, transfer = rows["seconds"].argmin(0), rows["seconds"].min(0)
        waits, nbytes = (rows["seconds"] - transfer - rows["overlap"]).clip(0), rows["bytes"].max(0)
        others_wait = waits.sum(0) / max(len(ranks) - 1, 1)
        lasts = rows[last, np.arange(len(last))]
        self._waits[ranks] += waits.sum(1)
        self._squared_waits += float(others_wait @ others_wait)
        for index in np.argsort(others_wait)[-_PAUSES:]:
            own = np.zeros_like(self._waits)
            own[ranks] = waits[:, index]
            self._longest = sorted([*self._longest, (others_wait[index], own)], key=lambda call: call[0])[-_PAUSES:]

        size_classes = np.frexp(nbytes)[1]
        columns: tuple[Any, ...] = np.ones(len(last)), rows["tensors"][0], nbytes, transfer, others_wait
        columns += lasts["gap"].clip(0, LONGEST_GAP_SECONDS), lasts["overlap"]
        for (kind, size_class), sums in _grouped(rows["kind"][0], size_classes, columns):
            self._sums[kind, size_class, len(ranks)] += sums
        for place, sums in _grouped(np.broadcast_to(ranks[last], waits.shape), rows["line"], [waits]):
            self._waits_by_place[place] += sums[0]

    def _stragglers(self) -> list[int]:
        """Look first without the longest waits, since one pause of another rank would hide a steady straggler."""
        steady = self._waits - sum(waits for _, waits in self._longest)
        squared = max(self._squared_waits - sum(wait**2 for wait, _ in self._longest), 0)
        return self._late(steady, squared) or self._late(self._waits, self._squared_waits)

    def _late(self, waits: npt.NDArray[np.float64], squared_waits: float) -> list[int]:
        """Return the ranks that wait far less than the others. Where ranks are late by chance, all wait alike."""
        others = (waits.sum() - waits) / max(len(waits) - 1, 1)
        # Recurring waits may add up to less than a second: five equal ones exceed twice the root of their squares.
        least = max(_LEAST_SHARE * self.seconds, min(_LEAST_SINGLE_SECONDS, 2 * math.sqrt(squared_waits)))
        late = np.flatnonzero((waits < others / 2) & (others - waits > least)).tolist()
        return late if len(late) <= len(waits) / 2 else []


def _grouped(first: Any, second: Any, columns: Sequence[Any]) -> Iterator[tuple[tuple[int, int], list[float]]]:
    """Yield each pair of keys, with the sum of each column over the places that have it."""
    keys, groups = np.unique(first.ravel().astype(np.int64) << 32 | second.ravel(), return_inverse=True)
    sums = np.stack([np.bincount(groups, column.ravel()) for column in columns], 1)
    return zip((divmod(key, 1 << 32) for key in keys.tolist()), sums.tolist(), strict=True)
