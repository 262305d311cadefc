import pytest

from commlayer.testing import Conformance


class TestGloo(Conformance):
    backend = "gloo"


class TestMpi(Conformance):
    backend = "mpi"


class TestShm(Conformance):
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
