"""The optimizers' kernels, clipping and unscaling give on a GPU what their torch forms give on the CPU."""

import math

import pytest
import torch

from commlayer import UnsupportedError, nn, optim
from tests.optim import test_rounding
from tests.optim.test_optimizers import OPTIMIZERS, with_state

pytestmark = pytest.mark.gpu


def sparse(rows, values, like):
    indices, values = torch.tensor([rows], dtype=torch.int64).to(like.device), values.to(like.device, like.dtype)
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


@pytest.mark.parametrize("shape", [(12, 300), (12,), (12, 2, 8)], ids=str)
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_sparse_rows_go_as_on_the_cpu(name, options, shape, monkeypatch):
    results = []
    for device in ("cpu", "cuda"):
        data = torch.Generator().manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(shape, generator=data).to(device))
        optimizer = getattr(optim, name)([weight], lr=0.1, **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        for rows in (list(range(12)), [1, 4, 5, 9, 11], [7, 1, 7, 0], [], [4]):
            weight.grad = sparse(rows, torch.randn(len(rows), *shape[1:], generator=data), weight)
            optimizer.step()
            schedule.step()
        results.append({key: t.cpu() for key, t in with_state(optimizer)[0].items()})
        monkeypatch.setattr(optimizer.__class__, "_in_tiles", None)
    torch.testing.assert_close(*results, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_bfloat16_keeps_small_updates(kind):
    test_rounding.test_updates_below_the_precision_add_up(kind, "cuda")


def test_bfloat16_rounds_to_a_neighbour_and_keeps_what_is_not_finite():
    test_rounding.test_a_value_rounds_to_a_neighbour_with_the_right_mean("cuda")
    test_rounding.test_nan_and_infinity_stay("cuda")


def scaled_steps(comm, name, dtype, fused, device):
    """Train a head and a layer under a loss scaler. The second step overflows on rank 1's shard alone."""
    data = torch.Generator().manual_seed(0)
    head, layer = nn.PartialFC(8, 21, sparse=True, dtype=dtype).to(device), torch.nn.Linear(8, 8, bias=False)
    head.load_full_weight(torch.randn(21, 8, generator=data))
    layer.weight.data.copy_(torch.randn(8, 8, generator=data))
    parameters, options = [head.weight, layer.to(device).weight], {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(optim, name)(parameters, lr=0.01, fused=fused, **options)
    scaler, found = optim.GradScaler(device), []
    for number in range(4):
        optimizer.zero_grad()
        scaler.scale(head(layer(torch.randn(3, 8, generator=data).to(device)), torch.arange(3) * 7)).backward()
        if (number, comm.rank) == (1, 1):
            head.weight.grad._values()[-1, -1] = math.inf
        if number > 1:
            scaler.unscale_(optimizer)
            found.append(nn.clip_grad_norm_(parameters, 1 if number == 2 else 1e6).cpu())
        scaler.step(optimizer)
        scaler.update()
        found.append(head.weight.detach().float().cpu().clone())
    assert torch.equal(found[0], found[1])
    return [*found, layer.weight.detach().cpu(), scaler.get_scale()]


@pytest.mark.parametrize(
    ("name", "dtype", "fused"), [("SGD", None, None), ("AdamW", None, True), ("SGD", torch.bfloat16, True)], ids=str
)
def test_a_scaler_and_a_clip_on_nccl_go_as_on_the_cpu(nccl, name, dtype, fused):
    on_gpu, on_cpu = (nccl.run(scaled_steps, name, dtype, fused, device) for device in ("cuda", "cpu"))
    tolerance = 1e-4 if dtype is None else 0.05
    torch.testing.assert_close(on_gpu, on_cpu, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "is_warm"), [(torch.float32, False), (torch.float64, True)], ids=str)
def test_a_capture_that_would_replay_wrongly_is_refused(dtype, is_warm):
    weight = torch.nn.Parameter(torch.ones(4, 2, dtype=dtype, device="cuda"))
    optimizer, weight.grad = optim.SGD([weight], lr=0.1, momentum=0.9), sparse([1], torch.ones(1, 2), weight).coalesce()
    if is_warm:
        optimizer.step()
    reason = "needs its Triton kernel" if is_warm else "Take a step before the capture"
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedError, match=reason):
        optimizer.step(lambda: weight.sum())


def test_a_gradient_that_may_repeat_rows_is_not_captured():
    weight = torch.nn.Parameter(torch.ones(4, 2, device="cuda"))
    weight.grad = sparse([1, 1], torch.ones(2, 2), weight)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedError, match="one backward pass for each"):
        optim.SGD([weight], lr=0.1).step(lambda: weight.sum())
