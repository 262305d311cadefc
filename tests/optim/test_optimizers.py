"""commlayer's optimizers against torch's, in one process."""

import copy
import sys

import pytest
import torch

from commlayer import optim
from commlayer.optim import rows
from tests.support.programs import succeeds

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.6), "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(rows, "_CPU_TILE", 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(0)


@pytest.fixture(params=OPTIMIZERS, ids=str)
def pair(request):
    """Return a function that makes our optimizer and torch's, each on its own copy of some tensors."""
    name, options = request.param

    def make(*tensors):
        return [getattr(home, name)(map(parameter, tensors), lr=0.1, **options) for home in (optim, torch.optim)]

    return make


def parameter(t):
    return torch.nn.Parameter(t.double().clone())


def parameters(optimizer):
    return optimizer.param_groups[0]["params"]


def with_state(optimizer):
    state = optimizer.state_dict()["state"]
    return [
        {"weight": p.detach(), **{key: t for key, t in state.get(index, {}).items() if t is not None}}
        for index, p in enumerate(parameters(optimizer))
    ]


def sparse(indices, values, like):
    return torch.sparse_coo_tensor(
        torch.tensor([indices], dtype=torch.int64), values, like.shape, check_invariants=True
    )


def test_dense_parameters_small_and_large_go_as_in_torch_under_a_scheduler(pair):
    ours, theirs = pair(torch.randn(3), torch.randn(51, 3), torch.randn(200), torch.randn(()), torch.randn(2))
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7) for optimizer in (ours, theirs)]
    for _ in range(4):
        for one, other in zip(parameters(ours)[:-1], parameters(theirs), strict=False):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for stepped in (ours, theirs, *schedules):
            stepped.step()
        torch.testing.assert_close(with_state(ours), with_state(theirs), rtol=0, atol=1e-14)
        assert torch.equal(parameters(ours)[1].grad, parameters(theirs)[1].grad)
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))


def test_sparse_rows_go_as_in_torch_and_the_rest_stay(pair):
    ours, theirs = pair(torch.randn(12, 3))
    (one,), (other,) = parameters(ours), parameters(theirs)
    for indices in (list(range(12)), [1, 4, 5, 9, 11], [7, 1, 7, 0], [], [4]):
        one.grad = sparse(indices, torch.randn(len(indices), 3, dtype=torch.float64), one)
        other.grad = one.grad.to_dense()
        (before,) = copy.deepcopy(with_state(theirs))
        ours.step()
        theirs.step()
        rest = [row for row in range(12) if row not in indices]
        for key, t in with_state(theirs)[0].items():
            if rest and t.dim():
                t[rest] = before[key][rest]
        torch.testing.assert_close(with_state(ours), with_state(theirs), rtol=0, atol=1e-14)


def test_accumulated_gradients_of_an_embedding_count_as_their_sum(pair):
    ours, theirs = pair(torch.randn(6, 2))
    for optimizer in (ours, theirs):
        for indices in ([0, 3, 3], [5, 3]):
            found = torch.nn.functional.embedding(
                torch.tensor(indices), *parameters(optimizer), sparse=optimizer is ours
            )
            found.square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(parameters(ours)[0][[0, 3, 5]], parameters(theirs)[0][[0, 3, 5]], rtol=0, atol=1e-14)


def test_a_closure_and_hooks_run_once(pair):
    ours, _ = pair(torch.randn(6, 2))
    calls = []
    ours.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        torch.nn.functional.embedding(torch.tensor([2]), *parameters(ours), sparse=True).sum().backward()
        return 7

    before = parameters(ours)[0].detach().clone()
    assert (ours.step(closure), calls) == (7, ["closure", "hook"])
    assert (parameters(ours)[0] != before).any(1).tolist() == [row == 2 for row in range(6)]


@pytest.mark.slow
def test_a_step_works_after_torch_compile_has_patched_torchs_optimizers(script):
    program = script("""
        torch.compile(lambda t: t + 1, backend="eager")(torch.ones(1))
        weight = torch.nn.Parameter(torch.ones(()))
        weight.backward()
        commlayer.optim.SGD([weight], lr=0.25).step()
        print(weight.item())
    """)
    assert succeeds(sys.executable, program).stdout == "0.75\n"


def test_ascending_rows_are_not_copied():
    gradient = sparse([1, 4], torch.ones(2, 3), torch.empty(5, 3))
    assert rows.summed(gradient).values().data_ptr() == gradient._values().data_ptr()


def test_state_of_another_shard_and_other_sparse_layouts_are_refused():
    weight = parameter(torch.ones(4, 2))
    optimizer = optim.SGD([weight], lr=0.1, momentum=0.9)
    weight.grad = torch.ones_like(weight).to_sparse()
    with pytest.raises(ValueError, match="sparse in its rows alone"):
        optimizer.step()
    weight.grad = torch.ones_like(weight).to_sparse(1)
    optimizer.state[weight]["momentum_buffer"] = torch.ones(5, 2)
    with pytest.raises(ValueError, match=r"momentum_buffer has shape \[5, 2\].*head.load"):
        optimizer.step()
    assert weight.eq(1).all()


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_large_parameters_update_is_seen_by_autograd_and_refuses_state_of_another_shape(kind):
    weight = torch.nn.Parameter(torch.ones(2048, 1024 * torch.get_num_threads()))
    optimizer, weight.grad = (
        kind([weight], lr=0.1, **{"momentum": 0.9} if kind is optim.SGD else {}),
        weight.detach().clone(),
    )
    loss = weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    state = optimizer.state[weight]
    state |= {key: t[:-64] for key, t in state.items() if t.dim()}
    with pytest.raises((RuntimeError, ValueError)):
        optimizer.step()


def test_a_first_step_that_a_scaler_skips_leaves_no_momentum():
    weight, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD([weight], lr=0.25, momentum=0.9, dampening=0.5, fused=True)
    for factor in (torch.inf, 1):
        assert not optimizer.state
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [0.75] * 3
