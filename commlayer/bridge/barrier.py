"""torch's ``monitored_barrier``. It meets at the store, since MPI's and Bagua's calls cannot be given up."""

from __future__ import annotations

import time
from datetime import timedelta

from commlayer.backend import Group
from commlayer.errors import CommTimeoutError
from commlayer.watch.reports import named


def monitored_barrier(group: Group, number: int, timeout: timedelta | float | None) -> None:
    """Raise on every rank that came, with all that did not come in time."""
    limit = group.timeout if timeout is None else timeout
    seconds, start = limit.total_seconds() if isinstance(limit, timedelta) else limit, time.monotonic()
    keys = [f"barriers/{rank}" for rank in range(group.world_size)]
    group.store.add(keys[group.rank], 1)
    while missing := [rank for rank, key in enumerate(keys) if group.store.add(key, 0) <= number]:
        if (waited := time.monotonic() - start) > seconds:
            late = named(group.ranks[rank] for rank in missing).capitalize()
            raise CommTimeoutError(f"{late} failed to pass monitoredBarrier in {seconds * 1000:g} ms.")
        time.sleep(min(waited / 10, 0.1))
