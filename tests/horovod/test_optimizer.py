"""DistributedOptimizer is right where Horovod's is not. Rank r's gradient is r + 1, so the mean on two ranks is 1.5."""

import copy
import functools
import time
from unittest import mock

import pytest
import torch

import commlayer
import commlayer.horovod as hvd
from tests.horovod.test_interface import run, with_horovod


def wrapped(count=1, **options):
    weights = [torch.nn.Parameter(torch.zeros(4, device=commlayer.current().device)) for _ in range(count)]
    return *weights, hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), **options)


def loss_of(*weights):
    return sum(w.sum() for w in weights) * (hvd.rank() + 1)


def steps_with_a_closure(comm):
    w, optimizer = wrapped(op=hvd.Sum)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(w)).backward()
        return loss

    optimizer.step(closure)
    assert optimizer.step(closure=closure).item() == -4 * 6 * (comm.rank + 1)
    optimizer.zero_grad()
    loss_of(w).backward()
    optimizer.step(lambda: None)
    return w[0].item()


def test_a_closures_gradients_are_reduced_once(three_ranks):
    assert three_ranks.run(with_horovod, steps_with_a_closure) == [-18] * 3


def searches_a_line(comm):
    w = torch.nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.LBFGS([w], line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        (loss := (w - 4 * comm.rank).pow(4).sum()).backward()
        return loss

    optimizer.step(closure)
    return w.tolist()


def test_lbfgs_decides_by_the_average_loss():
    first, second = run(searches_a_line, 2)
    assert first == second == pytest.approx([2, 2], abs=1e-3)


def loads_beside_a_scheduler(comm):
    w = torch.nn.Parameter(torch.zeros(1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain := torch.optim.SGD([w], lr=1.0), 0.5)
    optimizer = hvd.DistributedOptimizer(plain)
    (plain if comm.rank else optimizer).load_state_dict(plain.state_dict())
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(w).backward()
        optimizer.step()
        scheduler.step()
    return w.item()


def test_a_scheduler_on_the_plain_optimizer_survives_a_load():
    assert run(loads_beside_a_scheduler, 2) == [-2.625] * 2


TOUCHES = {
    "clip": (lambda w: torch.nn.utils.clip_grad_norm_([w], 1.0), 0.5),
    "data": (lambda w: w.grad.data.clamp_(max=1.25), 1.25),
    "foreach": (lambda w: torch._foreach_mul_([w.grad], 2), 3),
    "replace": (lambda w: setattr(w, "grad", w.grad * 2), 3),
    "read": (lambda w: hvd.rank() or torch.testing.assert_close(w.grad, torch.full((4,), 1.5)), 1.5),
    "drop": (lambda w: setattr(w, "grad", None), 0),
}


def touches(comm, name, compression):
    w, optimizer = wrapped(compression=compression)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step < 2)
        time.sleep(0.01 * ((step + comm.rank) % 2))
        loss_of(w).backward()
        TOUCHES[name][0](w)
        optimizer.step()
        assert w.grad is None or type(w.grad) is torch.Tensor
    return -w[0].item() / 4


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
@pytest.mark.parametrize("name", TOUCHES)
def test_code_between_backward_and_step_gets_the_average(name, compression):
    results = run(functools.partial(touches, name=name, compression=compression), 2)
    assert results == [pytest.approx(TOUCHES[name][1], rel=1e-5)] * 2


def clamps_a_flat_buffer(comm):
    a, b, optimizer = wrapped(2)
    a.grad, b.grad = (flat := torch.zeros(8)).split(4)
    for _ in range(2):
        flat.zero_()
        time.sleep(0.02 * comm.rank)
        loss_of(a, b).backward()
        flat.clamp_(max=1.25)
        optimizer.step()
    return a[0].item(), b[0].item(), type(flat)


def test_a_buffer_that_holds_the_gradients_waits_too():
    assert run(clamps_a_flat_buffer, 2) == [(-2.5, -2.5, torch.Tensor)] * 2


def scales(comm, kind):
    w, optimizer = wrapped()
    scaler = kind("cpu", init_scale=1024.0)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(loss_of(w) * (torch.inf if (step, comm.rank) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return w[0].item(), scaler.get_scale()


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, commlayer.optim.GradScaler])
def test_a_loss_scaler_needs_no_synchronize(kind):
    assert run(functools.partial(scales, kind=kind), 2) == [(-6, 512)] * 2


def changes_gradients_too_early(comm):
    a, b, _, optimizer = wrapped(3)
    loss_of(a, b).backward()
    a.grad.mul_(2)
    optimizer.step()  # No rank has a gradient for the third.
    optimizer.zero_grad()
    loss_of(a, b).backward()
    a.grad = torch.ones(4)
    with pytest.raises(commlayer.UnsupportedError, match=r"parameter 0 was reduced. Call optimizer.synchronize\(\)"):
        optimizer.step()
    optimizer.zero_grad()
    loss_of(*[a, b][: 1 + comm.rank]).backward()
    a.grad.mul_(2)
    if comm.rank == 0:
        with pytest.raises(commlayer.UnsupportedError, match=r"parameter 1 was reduced. Call optimizer.synchronize"):
            optimizer.step()
    else:
        with mock.patch.dict(comm.context.settings, compare_replicas=False):
            optimizer.step()


def test_a_change_that_misses_a_gradient_names_synchronize():
    run(changes_gradients_too_early, 2)


def grows(comm):
    first, frozen, added = (torch.nn.Parameter(torch.zeros(1), requires_grad=index != 1) for index in range(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first, frozen], lr=1))
    frozen.requires_grad_()
    optimizer.add_param_group({"params": [added]})
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(first, frozen, added).backward()
        optimizer.step()
    return first.item(), frozen.item(), added.item()


def test_parameters_that_are_unfrozen_or_added_later_are_averaged():
    assert run(grows, 2) == [(-3, -3, -3)] * 2


def loads_within_an_accumulation(comm):
    w, optimizer = wrapped(backward_passes_per_step=2)
    saved = copy.deepcopy(optimizer.state_dict())
    loss_of(w).backward()
    optimizer.load_state_dict(saved)
    optimizer.zero_grad()
    for _ in range(2):
        loss_of(w).backward()
    optimizer.step()
    return w[0].item()


def test_a_load_starts_the_count_of_passes_anew():
    assert run(loads_within_an_accumulation, 2) == [-3] * 2


def never_broadcasts(comm):
    torch.manual_seed(comm.rank)
    model = torch.nn.Linear(2, 2).to(comm.device)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
    optimizer.step()
    with pytest.raises(commlayer.MismatchError, match=r"after step 1, weight differs .* hvd.broadcast_parameters"):
        optimizer.step()


def test_replicas_that_differ_raise(three_ranks):
    three_ranks.run(with_horovod, never_broadcasts)
