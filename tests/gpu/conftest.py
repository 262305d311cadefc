import os

import pytest

from commlayer import kernels
from tests.gpu.jobs import GPU_BACKENDS, GPUS, gpu_pool
from tests.support.programs import ROOT


@pytest.fixture(scope="package", autouse=True)
def nccl_may_share_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        if GPUS < 3:
            patch.setenv("PYTHONPATH", str(ROOT / "tests" / "support" / "shared_gpu"), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def no_kernel_gives_way_to_torch():
    yield
    assert not kernels._unavailable


@pytest.fixture(params=GPU_BACKENDS)
def on_gpus(request):
    return gpu_pool(request.param)


@pytest.fixture
def nccl():
    return gpu_pool("nccl")
