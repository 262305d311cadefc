"""The contract and the training on real GPUs. One is enough: the ranks then share it.

GPU_TESTS_DEVICE=cpu rehearses those tests that need no GPU.
"""

import importlib.util
import os
import warnings

import pytest
import torch

from commlayer import nn, optim
from commlayer.testing import Conformance
from tests.core.test_random_programs import run_program
from tests.examples import test_contrastive
from tests.examples.test_partial_fc import EXAMPLE
from tests.nn.partial_fc.test_head import assert_all_equal, dense_step, problem, rows_drawn, step
from tests.nn.test_training import UNEVEN, assert_equals_one_process
from tests.support.backends import pool
from tests.support.programs import ROOT, launcher, succeeds

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("GPU_TESTS_DEVICE", "cuda")
GPUS = max(1, torch.cuda.device_count())
KINDS = ("torch", "numpy", *(["cupy"] if DEVICE == "cuda" and importlib.util.find_spec("cupy") else []))
SETTINGS = {"device": DEVICE, "devices": [rank % GPUS for rank in range(3)]}
NCCL_SIZES = (1, 2, 3)
JOBS = [("gloo", 2), ("mpi", 2), ("shm", 2), *(("nccl", size) for size in NCCL_SIZES)]


@pytest.fixture(scope="module", autouse=True)
def nccl_may_share_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        if max(NCCL_SIZES) > GPUS:
            patch.setenv("PYTHONPATH", str(ROOT / "tests" / "support" / "shared_gpu"), prepend=os.pathsep)
        yield


class TestGloo(Conformance):
    backend, settings, kinds, world_sizes = "gloo", SETTINGS, KINDS, (2,)


class TestMpi(Conformance):
    backend, settings, kinds, world_sizes = "mpi", SETTINGS, KINDS, (2,)


class TestShm(Conformance):
    backend, settings, kinds, world_sizes = "shm", SETTINGS, KINDS, (2,)


class TestNccl(Conformance):
    backend, settings, kinds, world_sizes = "nccl", SETTINGS, KINDS, NCCL_SIZES


@pytest.mark.horovod
class TestHorovod(Conformance):
    backend, settings, kinds, world_sizes = "horovod", SETTINGS, KINDS, NCCL_SIZES


@pytest.mark.skipif(importlib.util.find_spec("bagua") is None, reason="Bagua is not installed")
class TestBagua(Conformance):
    backend, settings, kinds, world_sizes = "bagua", SETTINGS, KINDS, NCCL_SIZES


@pytest.fixture(params=JOBS, ids=str)
def on_gpus(request):
    return pool(request.param[1], request.param[0], **SETTINGS)


def reduce_behind_a_slow_kernel(comm, kind, async_op):
    t = torch.zeros(1000, device=comm.device)
    array = t
    if kind == "cupy":
        import cupy

        array = cupy.from_dlpack(t)
    torch.cuda.synchronize()
    producer = torch.cuda.Stream()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(200_000_000)
        t.fill_(1)
    # The call is made, and its result read, with the producer as the current stream of the array's own library.
    with cupy.cuda.ExternalStream(producer.cuda_stream) if kind == "cupy" else torch.cuda.stream(producer):
        result = comm.all_reduce(array, async_op=async_op)
        return float((result.wait() if async_op else result).sum()) / 1000


@pytest.mark.skipif(DEVICE != "cuda", reason="the CPU has no streams")
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("kind", ["torch", "cupy"])
def test_calls_wait_for_the_producing_stream(on_gpus, kind, async_op):
    if kind not in KINDS:
        pytest.skip("CuPy is not installed: pip install '.[cupy-cuda12]' or '.[cupy-cuda13]'")
    assert on_gpus.run(reduce_behind_a_slow_kernel, kind, async_op) == [on_gpus.nprocs] * on_gpus.nprocs


def test_random_programs(on_gpus):
    for seed in range(10):
        on_gpus.run(run_program, seed)


def test_training_equals_one_process(on_gpus):
    assert_equals_one_process(on_gpus, nn.ArcFace(), UNEVEN)


def test_the_contrastive_loss_equals_one_process(on_gpus):
    test_contrastive.assert_equals_one_process(on_gpus)


def waits_in_a_step(comm):
    head = nn.PartialFC(16, 1000)
    optimizer = optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
    embeddings, labels = torch.randn(8, 16, device=comm.device, requires_grad=True), torch.arange(8, device=comm.device)
    head(embeddings, labels).backward()
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head(embeddings, labels).backward()
        nn.clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("nprocs", NCCL_SIZES)
def test_on_nccl_a_full_softmax_step_waits_for_the_host_once(nprocs):
    assert pool(nprocs, "nccl", **SETTINGS).run(waits_in_a_step) == [1] * nprocs


def sampled_step(comm, *arguments):
    on_gpu = (t.to(comm.device) for t in arguments)
    return [t.cpu() for t in step(comm, *on_gpu, {"sample_rate": 0.4, "sparse": True, "max_logits_bytes": 500})]


def test_a_sampled_sparse_step_is_exact(on_gpus):
    data = problem(61, 9)
    results = on_gpus.run(sampled_step, *data)
    assert_all_equal(results, dense_step(*data, rows_drawn(results[0][1])))


@pytest.mark.parametrize(("backend", "nprocs"), JOBS)
def test_the_example(backend, nprocs):
    devices = ",".join(map(str, SETTINGS["devices"]))
    command = [*launcher("run", nprocs), "--backend", backend, "--devices", devices, EXAMPLE]
    last_line = succeeds(*command, env={"COMMLAYER_DEVICE": DEVICE}).stdout.splitlines()[-1]
    assert float(last_line.split()[2].rstrip("%")) >= 95
