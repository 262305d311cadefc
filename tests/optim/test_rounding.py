"""Stochastic rounding of bfloat16 rows. `tests/gpu` runs these on the kernels too."""

import copy
import math

import pytest
import torch

from commlayer import optim
from commlayer.optim import rows


@pytest.fixture
def device():
    return "cpu"


def with_gradient(values, gradient, device="cpu"):
    weight = torch.nn.Parameter(values.to(device, torch.bfloat16))
    indices, gradient = torch.arange(len(values))[None].to(device), gradient.to(device, torch.bfloat16)
    weight.grad = torch.sparse_coo_tensor(indices, gradient, values.shape, check_invariants=False, is_coalesced=True)
    return weight


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_updates_below_the_precision_add_up(kind, device):
    """bfloat16's step below 1 is 0.004, so rounding to the nearest would lose every update."""
    weight, exact = (
        with_gradient(torch.ones(16, 64), torch.full((16, 64), 0.125), device),
        torch.ones(()).requires_grad_(),
    )
    options, exact.grad = {"lr": 5e-4, "momentum": 0.5} if kind is optim.SGD else {"lr": 5e-4}, torch.tensor(0.125)
    ours, theirs = kind([weight], **options), getattr(torch.optim, kind.__name__)([exact], **options)
    for _ in range(100):
        ours.step()
        theirs.step()
    assert 1 - weight.float().mean().item() == pytest.approx(1 - exact.item(), rel=0.05)
    for key, t in theirs.state[exact].items():
        assert ours.state[weight][key].float().mean().item() == pytest.approx(t.item(), rel=0.01)
        assert key == "step" or ours.state[weight][key].dtype is torch.bfloat16


def test_a_value_rounds_to_a_neighbour_with_the_right_mean(device):
    signs = torch.tensor([1.0, -1.0])[:, None].expand(2, 4099)
    weight = with_gradient(signs, -signs, device)
    optim.SGD([weight], lr=2**-9).step()
    for row in weight.detach().float().cpu().abs():
        assert set(row.tolist()) == {1, 1 + 2**-7}
        assert row.gt(1).float().mean() == pytest.approx(0.25, abs=0.025)


def test_nan_and_infinity_stay(device):
    values = torch.tensor([math.inf, -math.inf, math.nan, 0, 1.5])[:, None].repeat(1, 500)
    values.view(torch.int32)[2] = 0x7FFF0000
    weight = with_gradient(torch.zeros_like(values), -values, device)
    optim.SGD([weight], lr=1).step()
    torch.testing.assert_close(weight.detach().float().cpu(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_replicas_and_resumed_runs_round_alike_whatever_their_seeds_and_tiles(kind, monkeypatch):
    values, results, saved = torch.randn(40, 7), [], None
    for seed, tile in enumerate([2**16, 21]):
        monkeypatch.setattr(rows, "_CPU_TILE", tile)
        torch.manual_seed(seed)
        optimizer = kind([weight := with_gradient(values, values.flip(0))], lr=1e-3)
        for _ in range(2):
            optimizer.step()
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), kind([weight], lr=1e-3)
            optimizer.load_state_dict(saved)
        results.append(weight)
        assert saved["state"][0]["step"] == 2
    assert torch.equal(*results)


def test_a_dense_bfloat16_parameter_that_is_no_heads_goes_as_in_torch():
    weights = [torch.nn.Parameter(torch.ones(2048, 1024 * torch.get_num_threads(), dtype=torch.bfloat16)) for _ in "ab"]
    for weight, home in zip(weights, (optim, torch.optim), strict=True):
        weight.grad = torch.ones_like(weight)
        home.SGD([weight], lr=1e-3).step()
    assert torch.equal(*weights)
