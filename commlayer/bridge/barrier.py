"""torch's ``monitored_barrier``. The ranks meet at the store, since MPI's and Bagua's calls cannot be interrupted."""

from __future__ import annotations

import time
from datetime import timedelta

from commlayer.backend import Group
from commlayer.errors import CommTimeoutError
from commlayer.watch.reports import named


def monitored_barrier(group: Group, number: int, timeout: timedelta | float | None) -> None:
    """Wait for all ranks. At the timeout, every rank that arrived raises an error that names the missing ones."""
    limit = group.timeout if timeout is None else timeout
    seconds, start = limit.total_seconds() if isinstance(limit, timedelta) else limit, time.monotonic()
    store, arrivals = group.store, f"barriers/arrivals/{number}"
    store.add(f"barriers/entered/{group.rank}", 1)
    store.add(arrivals, 1)
    while store.add(arrivals, 0) < group.world_size:
        waited = time.monotonic() - start
        if waited > seconds:
            _raise_if_any_is_missing(group, number, seconds)
        time.sleep(min(waited / 10, 0.1))
    if group.rank == 0:
        store.delete_key(f"barriers/arrivals/{number - 1}")


def _raise_if_any_is_missing(group: Group, number: int, seconds: float) -> None:
    entered = [group.store.add(f"barriers/entered/{rank}", 0) for rank in range(group.world_size)]
    missing = [rank for rank, count in zip(group.ranks, entered, strict=True) if count <= number]
    if not missing:
        return
    # Programs match on gloo's text, so ours includes it.
    if group.rank == 0:
        gloos = "timed out in monitoredBarrier"
    else:
        gloos = "successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0"
    raise CommTimeoutError(
        f"{named(missing).capitalize()} failed to pass monitoredBarrier in {seconds * 1000:g} ms. The timeout has "
        f"passed; as gloo puts it: Rank {group.rank} {gloos}."
    )
