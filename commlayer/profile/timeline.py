"""The latest calls of every rank, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from commlayer.profile.summary import Matched
from commlayer.profile.timings import Kind

#: The number of records that are kept, over all ranks. They make a file of up to 30 MB.
KEPT = 100_000


class Timeline:
    def __init__(self, world_size: int) -> None:
        self._world_size, self._size = world_size, 0
        self._parts: collections.deque[Matched] = collections.deque()

    def add(self, part: Matched) -> None:
        self._parts.append(part := part._replace(rows=part.rows[:, -max(KEPT // len(part.ranks), 1) :]))
        self._size += part.rows.size
        while self._size > KEPT and len(self._parts) > 1:
            self._size -= self._parts.popleft().rows.size

    def write(self, path: Path, kinds: Sequence[Kind], lines: Sequence[str]) -> None:
        path.write_text(json.dumps({"traceEvents": list(self._events(kinds, lines))}), "utf-8")

    def _events(self, kinds: Sequence[Kind], lines: Sequence[str]) -> Iterator[dict[str, Any]]:
        """A rank is a process, and a channel is one of its threads. A call is a wait, and then a transfer."""
        offsets, tracks = self._offsets(), dict[tuple[int, str], int]()
        origin = min((min(p.rows["start"].min(1) - offsets[list(p.ranks)]) for p in self._parts), default=0)
        for name, ranks, rows in self._parts:
            transfers, lasts = rows["seconds"].min(0).tolist(), rows["seconds"].argmin(0).tolist()
            for rank, own in zip(ranks, rows, strict=True):
                track = {"pid": rank + 1, "tid": tracks.setdefault((rank, name), self._world_size + 1 + len(tracks))}
                for row, transfer, last in zip(own.tolist(), transfers, lasts, strict=True):
                    kind, line, _, nbytes, start, seconds, *_ = row
                    start, wait = start - offsets[rank] - origin, seconds - transfer
                    details = {"dtype": kinds[kind].dtype, "bytes": nbytes, "line": lines[line]}
                    if wait > 0:
                        yield _slice(f"waits for rank {ranks[last]}", start, start + wait) | track | {"args": details}
                    call = "recv" if kinds[kind].name == "send" and rank != ranks[0] else kinds[kind].name
                    yield _slice(call, start + wait, start + seconds) | track | {"args": details}
        for rank in range(self._world_size):
            yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
        for (rank, name), number in tracks.items():
            yield {"ph": "M", "name": "thread_name", "pid": rank + 1, "tid": number, "args": {"name": name}}

    def _offsets(self) -> npt.NDArray[np.float64]:
        """Return each rank's clock less rank 0's. The ranks end most of their common calls at about the same time."""
        ends = [
            (part.rows["start"] + part.rows["seconds"])[np.argsort(part.ranks)]
            for part in self._parts
            if len(part.ranks) == self._world_size
        ]
        together = np.concatenate(ends or [np.zeros((self._world_size, 1))], 1)
        offsets: npt.NDArray[np.float64] = np.median(together - together[0], 1)
        return offsets


def _slice(name: str, start: float, end: float) -> dict[str, Any]:
    """Times are in microseconds. Perfetto drops slices that overlap, so round the ends and not the length."""
    start, end = round(start * 1e6), round(end * 1e6)
    return {"ph": "X", "name": name, "ts": start, "dur": end - start}
