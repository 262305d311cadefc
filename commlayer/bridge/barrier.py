"""torch's ``monitored_barrier``. The ranks meet at the store, since MPI's and Bagua's calls cannot be interrupted."""

from __future__ import annotations

import time
from datetime import timedelta

from commlayer.backend import Group
from commlayer.errors import CommTimeoutError
from commlayer.watch.reports import named

#: gloo's messages on rank 0 and on the other ranks. Programs match on this text, so ours includes it.
_GLOO_WORDING = (
    "Rank {} timed out in monitoredBarrier.",
    "Rank {} successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0.",
)


def monitored_barrier(group: Group, number: int, timeout: timedelta | float | None) -> None:
    """Wait for all ranks. At the timeout, every rank that arrived raises an error that names the missing ones."""
    limit = group.timeout if timeout is None else timeout
    seconds, start = limit.total_seconds() if isinstance(limit, timedelta) else limit, time.monotonic()
    store, arrivals = group.store, f"barriers/arrivals/{number}"
    store.add(f"barriers/entered/{group.rank}", 1)
    store.add(arrivals, 1)
    while store.add(arrivals, 0) < group.world_size:
        waited = time.monotonic() - start
        suspects = range(group.world_size if waited > seconds else 0)
        if missing := [rank for rank in suspects if store.add(f"barriers/entered/{rank}", 0) <= number]:
            late = f"{named(group.ranks[rank] for rank in missing).capitalize()} failed to pass monitoredBarrier"
            gloos = _GLOO_WORDING[group.rank > 0].format(group.rank)
            raise CommTimeoutError(f"{late} in {seconds * 1000:g} ms. The timeout has passed; as gloo puts it: {gloos}")
        time.sleep(min(waited / 10, 0.1))
    if group.rank == 0:
        store.delete_key(f"barriers/arrivals/{number - 1}")
