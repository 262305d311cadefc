"""Brings the ranks' timings to rank 0 through the store, on a thread, so that no call of the program waits for it."""

from __future__ import annotations

import functools
import math
import threading
import time
from pathlib import Path

import torch.distributed as dist

from commlayer.backend import Group
from commlayer.environment import is_writable
from commlayer.errors import ConfigError, first_line
from commlayer.profile import report
from commlayer.profile.summary import Summary, encode
from commlayer.profile.timeline import Timeline
from commlayer.profile.timings import Timings
from commlayer.watch.exits import print_report

_POST_EVERY_SECONDS = 0.5
#: The profile is also written during the run, so that a job that is killed leaves one.
_WRITE_EVERY_SECONDS = 10.0
#: How long rank 0 waits for the other ranks to close.
_LAST_BATCH_SECONDS = 3.0
#: This keeps a batch below the store's limit of 8 MB for a value.
_BATCH_RECORDS = 50_000


class Collector:
    def __init__(self, group: Group, backend: str, profile: str, timeline: str | None) -> None:
        self._rank, self._size, self._store = group.rank, group.world_size, dist.PrefixStore("profile", group.store)
        self._profile_path = Path(profile).expanduser().absolute()
        self._timeline_path = None if timeline is None else Path(timeline).expanduser().absolute()
        if self._rank == 0:
            for path in filter(None, (self._profile_path, self._timeline_path)):
                _require_writable(path)
            if self._timeline_path and self._timeline_path.resolve() == self._profile_path.resolve():
                raise ConfigError(f"profile and timeline are both {profile}. Give each a file of its own.")
            self._summary, self._timeline = _so_far(profile, backend, group.device.type, group.world_size)
        self.timings = Timings(group.device)
        self._read, self._counted_until = 0, time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="commlayer-profile", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Post the last calls. Rank 0 then writes the files, and prints the table."""
        self._closing.set()
        self._thread.join(20 * _LAST_BATCH_SECONDS if self._rank == 0 else _LAST_BATCH_SECONDS)

    def _run(self) -> None:
        try:
            self._collect()
        except RuntimeError as error:  # The store's host has ended, or the GPU has failed.
            print_report(f"commlayer: the profile ends early on rank {self._rank}: {first_line(error)}.")
            self.timings.discard()
        if self._rank == 0:
            print(f"\n{report.text(self._summary.profile())}", flush=True)
            self._write(self._timeline_path)
            self._summary.end_world()

    def _collect(self) -> None:
        written_at = -math.inf
        while not self._closing.wait(_POST_EVERY_SECONDS):
            self._post(is_last=False)
            if self._rank == 0 and time.monotonic() - written_at > _WRITE_EVERY_SECONDS:
                self._write(None)
                written_at = time.monotonic()
        self._post(is_last=True)
        deadline = time.monotonic() + _LAST_BATCH_SECONDS
        while self._rank == 0 and len(self._summary.finished) < self._size and time.monotonic() < deadline:
            time.sleep(0.01)
            self._receive()

    def _post(self, *, is_last: bool) -> None:
        is_full = True
        while is_full:
            taken = self.timings.take(_BATCH_RECORDS)
            is_full = sum(map(len, taken.values())) == _BATCH_RECORDS
            if taken or is_last:
                batch = encode(self._rank, taken, is_last=is_last and not is_full)
                self._store.set(str(self._store.add("batches", 1)), batch)  # type: ignore[arg-type]
            if self._rank == 0:
                now = time.monotonic()
                self._summary.seconds += now - self._counted_until
                self._counted_until = now
                self._receive()

    def _receive(self) -> None:
        while self._store.check([key := str(self._read + 1)]):
            for part in self._summary.add(self._store.get(key)):
                if self._timeline_path is not None:
                    self._timeline.add(part)
            self._store.delete_key(key)
            self._read += 1

    def _write(self, timeline_path: Path | None) -> None:
        try:
            self._summary.profile().write(self._profile_path)
            if timeline_path is not None:
                self._timeline.write(timeline_path, list(self._summary.kinds), list(self._summary.lines))
        except OSError as error:
            print_report(f"commlayer: the profile cannot be written: {error}.")


def _require_writable(path: Path) -> None:
    if not is_writable(path):
        raise ConfigError(f"The profile's file {path} cannot be written. Name a file in a folder that exists.")


@functools.cache
def _so_far(_file: str, backend: str, device: str, world_size: int) -> tuple[Summary, Timeline]:
    """A program that closes its world and opens one like it adds to the same profile."""
    return Summary(backend, device, world_size), Timeline(world_size)
