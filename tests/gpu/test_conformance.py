"""The contract and the random programs on GPU tensors."""

import pytest

from commlayer.testing import Conformance
from tests.core.test_random_programs import run_program
from tests.gpu.jobs import BAGUA, HAS_CUPY, HOROVOD, SETTINGS, gpu_pool

pytestmark = pytest.mark.gpu


class OnGpus(Conformance):
    """Ranks that share a GPU pay milliseconds for each call, so there are fewer random cases than on the CPU."""

    settings, kinds, world_sizes, examples = SETTINGS, ("torch", "numpy", *["cupy"] * HAS_CUPY), (2,), 60


class TestNcclOnOneRank(OnGpus):
    backend, world_sizes = "nccl", (1,)


class TestNccl(OnGpus):
    backend = "nccl"


class TestNcclOnThreeRanks(OnGpus):
    backend, world_sizes = "nccl", (3,)


class TestGloo(OnGpus):
    backend = "gloo"


class TestMpi(OnGpus):
    backend, pytestmark = "mpi", pytest.mark.card


class TestShm(OnGpus):
    backend, pytestmark = "shm", pytest.mark.card


class TestHorovod(OnGpus):
    backend, pytestmark = "horovod", HOROVOD


class TestBagua(OnGpus):
    backend, pytestmark = "bagua", BAGUA


def test_random_programs(on_gpus):
    for seed in range(6):
        on_gpus.run(run_program, seed)


def test_random_programs_on_three_ranks_of_nccl():
    for seed in range(6):
        gpu_pool("nccl", 3).run(run_program, seed)
