"""The backends that the tests run on."""

BACKENDS = ("gloo", "mpi")
