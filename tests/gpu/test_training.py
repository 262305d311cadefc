"""Training on GPUs."""

import warnings

import pytest
import torch

from commlayer import nn
from tests.bridge.test_wrappers import fully_sharded
from tests.examples import test_contrastive
from tests.examples.test_partial_fc import EXAMPLE
from tests.gpu.jobs import GPU_BACKENDS, gpu_pool, run_on_gpus
from tests.nn import test_algorithms
from tests.nn.partial_fc.test_head import assert_all_equal, dense_step, problem, rows_drawn, step
from tests.nn.test_training import UNEVEN, assert_equals_one_process

pytestmark = pytest.mark.gpu


def test_training_equals_one_process(on_gpus):
    assert_equals_one_process(on_gpus, nn.ArcFace(), UNEVEN)


def test_the_contrastive_loss_equals_one_process(on_gpus):
    test_contrastive.assert_equals_one_process(on_gpus)


def trains_on_a_side_stream(comm, name):
    with torch.cuda.stream(torch.cuda.Stream()):
        return [p.cpu() for p in test_algorithms.train(comm, name)]


@pytest.mark.parametrize("name", test_algorithms.NAMES)
@pytest.mark.parametrize("backend_name", ["nccl", "gloo"])
def test_an_algorithm_equals_its_simulation(backend_name, name):
    results = gpu_pool(backend_name).run(trains_on_a_side_stream, name)
    tolerance = {"bytegrad": 2e-4, "half": 2e-5}.get(name, 2e-6)  # A value between two levels may round either way.
    torch.testing.assert_close(results, test_algorithms.simulate(name, 2), atol=tolerance, rtol=0)


def overflows_on_one_rank(comm, name):
    model, finite = test_algorithms.wrapped(comm, test_algorithms.network(), name), []
    for number in range(5):
        model.zero_grad()
        (
            test_algorithms.loss_of(model, comm.rank, number) * (torch.inf if (comm.rank, number) == (1, 3) else 1)
        ).backward()
        finite.append(all(p.grad.isfinite().all() for p in model.parameters()))
    return finite


@pytest.mark.parametrize("name", test_algorithms.NAMES)
def test_on_nccl_an_overflow_reaches_every_rank_in_that_step_alone(nccl, name):
    assert nccl.run(overflows_on_one_rank, name) == [[True, True, True, False, True]] * 2


def random_numbers_after_powersgd(comm, device):
    model = torch.nn.Linear(64, 64).to(device or comm.device)
    model = nn.DistributedDataParallel(model, algorithm="powersgd")
    torch.manual_seed(comm.rank)
    before = torch.cuda.get_rng_state()
    for _ in range(12):
        model(torch.ones(4, 64, device=device or comm.device)).sum().backward()
    return torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_powersgd_on_gloo_leaves_the_gpus_random_numbers_alone(device):
    assert gpu_pool("gloo").run(random_numbers_after_powersgd, device) == [True, True]


def float16_error_with_long_centres(comm):
    results = []
    for device, dtype in ((comm.device, torch.float16), ("cpu", None)):
        head, data = (
            nn.PartialFC(128, 999, nn.CosFace(), compute_dtype=dtype).to(device),
            torch.Generator().manual_seed(0),
        )
        head.weight.data.copy_(torch.randn(head.weight.shape, generator=data) * 3)
        x = torch.randn(1, 128, generator=data).to(device).requires_grad_()
        head(x, torch.tensor([5])).backward()
        results.append([x.grad.cpu(), head.weight.grad.cpu()])
    return [float((half - exact).norm() / exact.norm()) for half, exact in zip(*results, strict=True)]


def test_a_float16_head_on_nccl_takes_long_centres_and_a_batch_of_1():
    assert all(error < 0.02 for error in gpu_pool("nccl", 1).run(float16_error_with_long_centres)[0])


def torchs_backend(comm):
    return torch.distributed.get_backend()


def test_torchs_calls_on_gloo_cross_the_bridge():
    assert gpu_pool("gloo").run(torchs_backend) == ["commlayer"] * 2


@pytest.mark.card
@pytest.mark.parametrize("backend_name", ["nccl", "gloo"])
def test_fsdp2_trains_as_one_process_does(backend_name):
    for sharded, whole in gpu_pool(backend_name, 3).run(fully_sharded, "cuda"):
        torch.testing.assert_close(sharded, whole, check_device=False)


def sampled_step(comm, *arguments):
    on_gpu = (t.to(comm.device) for t in arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sparse invariant")
        return [t.cpu() for t in step(comm, *on_gpu, {"sample_rate": 0.4, "sparse": True, "max_logits_bytes": 500})]


def test_a_sampled_sparse_step_is_exact(on_gpus):
    data = problem(61, 9)
    results = on_gpus.run(sampled_step, *data)
    assert_all_equal(results, dense_step(*data, rows_drawn(results[0][1])))


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_example(backend):
    done = run_on_gpus(backend, EXAMPLE, "--epochs", 6, deadline=280)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.splitlines()[-1].split()[2].rstrip("%")) >= 95
