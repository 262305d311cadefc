from commlayer.testing import Conformance


class TestGloo(Conformance):
    backend = "gloo"


class TestMpi(Conformance):
    backend = "mpi"
