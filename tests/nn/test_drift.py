"""Replicas that drift apart raise on every rank, and right programs never do."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import commlayer
from commlayer import agreement, nn
from tests.support.backends import pool


def network(comm, dtype=torch.float32, width=8):
    torch.manual_seed(comm.rank)
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2)).to(comm.device, dtype)


def train(model, steps, after_step=lambda step: None, optimizer=None):
    """Return the step whose backward pass has raised, and the message."""
    optimizer, like = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), next(model.parameters())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        try:
            model(torch.randn(3, 4).to(like)).abs().mean().backward()
        except commlayer.MismatchError as error:
            return step, str(error)
        optimizer.step()
        with torch.no_grad():
            after_step(step)
    return None


def test_the_schedule():
    assert [step for step in range(4100) if agreement.is_due(step)] == [*(2**n for n in range(12)), 3072, 4096]


def drifts(comm, options):
    model = nn.DistributedDataParallel(network(comm), **options)
    return train(model, 12, lambda step: step == 5 and comm.rank == 2 and model.module[1].bias.add_(0.01))


def assert_told(results):
    assert len(set(results)) == 1
    assert results[0][0] == 9
    assert "after step 8, 1.bias differs between rank 0 and rank 2" in results[0][1]


def test_the_error_names_the_parameter_and_the_rank(three_ranks):
    assert_told(three_ranks.run(drifts, {}))


def drifts_in_torchs_group(comm):
    return drifts(comm, {"process_group": dist.group.WORLD})


@pytest.mark.parametrize(
    "options",
    [{"algorithm": name} for name in ("half", "bytegrad", "powersgd")]
    + [{name: True} for name in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")],
    ids=str,
)
def test_it_holds_with_any_option(options):
    assert_told(pool(3, "shm").run(drifts, options))


def test_it_holds_in_torchs_group():
    assert_told(pool(3, "gloo").run(drifts_in_torchs_group))


CHANGES = {
    "one element": (True, lambda w: w[-1, -1].add_(0.05)),
    "the same sum": (True, lambda w: (w[0, 0].add_(0.5), w[1, 0].sub_(0.5))),
    "two rows swapped": (True, lambda w: w[:2].copy_(w[:2].flip(0))),
    "the signs": (True, lambda w: w.neg_()),
    "a NaN": (True, lambda w: w[0, 0].fill_(math.nan)),
    "rounding": (False, lambda w: w.copy_(w.nextafter(torch.full_like(w, 9)))),
}


def changed_on_one_rank(comm, name, dtype, width):
    model = nn.DistributedDataParallel(network(comm, dtype, width))
    return train(model, 3, lambda step: step == 1 and comm.rank and CHANGES[name][1](model.module[0].weight))


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 8), (torch.float32, 40_000), (torch.bfloat16, 3)], ids=str
)
def test_what_counts_as_a_difference(name, dtype, width):
    first, second = pool(2, "shm").run(changed_on_one_rank, name, dtype, width)
    assert first == second
    assert (first is not None and "0.weight differs" in first[1]) is CHANGES[name][0]


def shares_a_nan(comm):
    model = nn.DistributedDataParallel(network(comm))
    return train(model, 9, lambda _: model.module[0].weight[0].fill_(math.nan))


def rank_0_runs_passes_alone(comm):
    model = nn.DistributedDataParallel(network(comm))

    def alone(step):
        if comm.rank == 0 and step > 1:  # torch's DDP itself communicates in its second forward pass.
            with torch.enable_grad():
                torch.autograd.grad(model(x := torch.ones(4, requires_grad=True)).sum(), x)
        comm.barrier()

    return train(model, 9, alone)


def accumulates_unevenly(comm):
    model = nn.DistributedDataParallel(network(comm))

    def accumulate(step):
        for _ in range(comm.rank * (step > 1)):
            with model.no_sync(), torch.enable_grad():
                model(torch.ones(4)).sum().backward()

    return train(model, 9, accumulate)


def perturbs_each_replica_for_one_pass(comm):
    model = nn.DistributedDataParallel(network(comm))
    weight, optimizer = model.module[0].weight.data, torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        with model.no_sync():
            model(torch.randn(4)).sum().backward()
        before = weight.clone()
        weight.add_(model.module[0].weight.grad)
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        weight.copy_(before)
        optimizer.step()


def joins(comm):
    model = nn.DistributedDataParallel(network(comm))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with model.join():
            assert train(model, 2 + 7 * comm.rank, optimizer=optimizer) is None


def uses_torchs_local_sgd(comm):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local

    model = nn.DistributedDataParallel(network(comm))
    own = [dist.new_group([rank]) for rank in range(comm.world_size)][comm.rank]
    model.register_comm_hook(post_local.PostLocalSGDState(None, own, 1), post_local.post_localSGD_hook)
    return train(model, 9)


def shards_the_optimizer(comm):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It does not import on the simulator.

    model = nn.DistributedDataParallel(network(comm))
    return train(model, 9, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def checkpoints_and_copies(comm):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    model = nn.DistributedDataParallel(Checkpointed(*network(comm)))
    return train(model, 9, lambda _: copy.deepcopy(model.module))


def ignores_a_parameter(comm):
    module = network(comm)
    nn.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["0.weight"])
    return train(nn.DistributedDataParallel(module), 9)


def wants_them_to_differ(comm):
    with mock.patch.dict(comm.context.settings, compare_replicas=False):
        model = nn.DistributedDataParallel(network(comm))
    return train(model, 9, lambda _: model.module[0].weight.add_(comm.rank))


@pytest.mark.parametrize(
    "program",
    [
        shares_a_nan,
        rank_0_runs_passes_alone,
        accumulates_unevenly,
        perturbs_each_replica_for_one_pass,
        joins,
        uses_torchs_local_sgd,
        shards_the_optimizer,
        checkpoints_and_copies,
        ignores_a_parameter,
        wants_them_to_differ,
    ],
)
def test_a_right_program_does_not_raise(program):
    assert pool(2, "gloo").run(program, deadline=60) == [None, None]


def loads_a_frozen_layer_on_one_rank(comm):
    module = network(comm)
    module[0].requires_grad_(False)
    model = nn.DistributedDataParallel(module)
    module[0].weight.add_(comm.rank)
    return train(model, 2)[1]


def test_frozen_parameters_are_compared_too():
    assert "0.weight differs" in pool(2, "shm").run(loads_a_frozen_layer_on_one_rank)[0]


def unfreezes(comm):
    module = network(comm)
    module[0].requires_grad_(False)
    train(model := nn.DistributedDataParallel(module), 1)
    module[0].requires_grad_(True)
    with pytest.raises(commlayer.UnsupportedError, match=r"0\.weight was frozen.* Wrap \.module again"):
        train(model, 1)
    del model
    return train(nn.DistributedDataParallel(module), 3)


def test_a_parameter_that_is_unfrozen_later_is_refused_with_a_cure_that_works(three_ranks):
    assert three_ranks.run(unfreezes) == [None] * 3


def refuses(comm, name):
    model = nn.DistributedDataParallel(network(comm), algorithm=name)
    with pytest.raises(commlayer.UnsupportedError, match=r"join\(\) works with gradient_allreduce only"):
        model.join()
    with model.join(enable=False):
        train(model, 1)
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    with pytest.raises(commlayer.UnsupportedError, match="Leave out skip_all_reduce_unused_params"):
        nn.DistributedDataParallel(network(comm), algorithm=name, **options)


@pytest.mark.parametrize("name", ["powersgd", "decentralized", "local_sgd"])
def test_what_would_upset_an_algorithms_count_of_steps_is_refused_at_once(name):
    pool(2, "shm").run(refuses, name)


def restores_a_scaler_on_one_rank(comm):
    weight, scaler = torch.nn.Parameter(torch.ones(1, device=comm.device)), commlayer.optim.GradScaler()
    if comm.rank == 0:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 1024.0})
    scaler.scale(weight.sum()).backward()
    with pytest.raises(commlayer.MismatchError, match="scales differ, from 1024 to 65536"):
        scaler.step(torch.optim.SGD([weight], lr=0.1))
    return weight.item()


def test_scales_that_differ_raise_before_the_step():
    assert pool(2, "shm").run(restores_a_scaler_on_one_rank) == [1, 1]
