"""commlayer.horovod gives the real Horovod's figures, on every backend."""

import sys

import pytest
import torch

import commlayer.horovod as hvd
from commlayer.jobs import mpiexec
from tests.horovod import workloads
from tests.support.backends import close_busy_pools, pool
from tests.support.programs import succeeds

pytestmark = pytest.mark.horovod


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    close_busy_pools()
    folder = tmp_path_factory.mktemp("horovod")
    succeeds(mpiexec.find_mpiexec(), "-n", 3, sys.executable, workloads.__file__, folder, env=mpiexec.on_loopback())
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


def ours(comm):
    hvd.init()
    figures = {name: function(hvd) for name, function in workloads.WORKLOADS.items()}
    hvd.shutdown()
    return figures


@pytest.mark.parametrize("backend", ["gloo", "mpi", "shm", "horovod"])
def test_the_figures_are_horovods(real, backend):
    for figures, expected in zip(pool(3, backend).run(ours), real, strict=True):
        # Three float16 values add up differently in each order.
        torch.testing.assert_close(figures.pop("fp16"), expected["fp16"], atol=1e-4, rtol=0)
        assert figures["objects"] == expected["objects"]
        torch.testing.assert_close(figures, {name: expected[name] for name in figures}, atol=1e-6, rtol=1e-6)


def test_the_signatures_are_horovods(real):
    theirs, mine = real[0]["signatures"], workloads.signatures(hvd)
    shared = (theirs.keys() & mine.keys()) - {"init", "shutdown", "add_process_set", "remove_process_set"}
    assert len(shared) == 28
    assert {name: mine[name] for name in shared} == {name: theirs[name] for name in shared}
