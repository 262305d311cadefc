from commlayer.testing import Conformance


class TestGloo(Conformance):
    backend = "gloo"


class TestMpi(Conformance):
    backend = "mpi"


class TestRequiredPrimitivesAlone(Conformance):
    backend = "minimal"
    world_sizes = (1, 3)
    examples = 100


class TestWithChecking(Conformance):
    backend = "mpi"
    settings = {"device": "cpu", "check": True}  # noqa: RUF012
    world_sizes = (2,)
    examples = 100
