from unittest import mock

import pytest

from commlayer.backend import variables
from commlayer.jobs import mpiexec
from commlayer.testing import Conformance, RankPool
from tests.support import backends, clusters


class OnSharedRanks(Conformance):
    """Uses the ranks that other tests use too, since starting them takes seconds."""

    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, world_size):
        return backends.pool(world_size, cls.backend)


class TestGloo(OnSharedRanks):
    backend = "gloo"


class TestMpi(OnSharedRanks):
    backend = "mpi"


def mpi_vendor(comm):
    from mpi4py import MPI

    return MPI.get_vendor()[0]


@pytest.mark.matrix
class TestOpenMpi(Conformance):
    backend = "mpi"
    world_sizes = (2, 3)

    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, world_size):
        its_mpiexec = mock.patch.object(
            mpiexec, "find_mpiexec", return_value=str(clusters.OPEN_MPI / "bin" / "mpiexec")
        )
        with (
            variables(clusters.open_mpi_variables()),
            its_mpiexec,
            RankPool(world_size, backend="mpi", **cls.settings) as pool,
        ):
            assert pool.run(mpi_vendor) == ["Open MPI"] * world_size
            yield pool


class TestShm(OnSharedRanks):
    backend = "shm"


@pytest.mark.horovod
class TestHorovodOnMpi(Conformance):
    backend = "horovod"


@pytest.mark.horovod
class TestHorovodOnGloo(Conformance):
    backend = "horovod"
    settings = {"device": "cpu", "horovod": {"controller": "gloo"}}  # noqa: RUF012
    examples = 100


@pytest.mark.bagua
class TestBagua(Conformance):
    backend = "bagua"
    settings = {"device": "cuda"}  # noqa: RUF012


class TestRequiredPrimitivesAlone(Conformance):
    backend = "minimal"
    world_sizes = (1, 3)
    examples = 100


class TestWithChecking(Conformance):
    backend = "mpi"
    settings = {"device": "cpu", "check": True}  # noqa: RUF012
    world_sizes = (2,)
    examples = 100
