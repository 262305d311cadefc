"""The backends that the tests run on, and their ranks. A test that is marked with a name needs that library."""

import pytest

from commlayer.testing import RankPool

BACKENDS = (
    "gloo",
    "mpi",
    "shm",
    *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("horovod", "bagua")),
)

#: The backends that torch.distributed reaches over the bridge.
BRIDGED = BACKENDS[1:]

#: The backends that do not compare calls between ranks by themselves.
LENIENT = tuple(backend for backend in BACKENDS if backend != "shm")

_pools = {}


def device_of(backend):
    return "cuda" if backend == "bagua" else "cpu"


def pool(nprocs, backend, **settings):
    """Return ranks that live on from test to test, since starting them takes seconds."""
    settings = {"backend": backend, "device": device_of(backend), **settings}
    chosen = _pools.setdefault(repr((nprocs, settings)), RankPool(nprocs, **settings))
    close_busy_pools(but=chosen)
    return chosen


def close_busy_pools(but=None):
    """Idle Horovod ranks keep polling each other, and would starve the ranks that are under test."""
    for other in _pools.values():
        if other is not but and other.settings["backend"] == "horovod":
            other.close()
