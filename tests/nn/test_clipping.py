"""Clipping and loss scaling over a sharded head and a replicated backbone."""

import copy
import math

import pytest
import torch

import commlayer
from commlayer import nn
from tests.nn.partial_fc.test_head import head_with, mine
from tests.nn.test_training import EVEN, batches, make_model
from tests.support import reference
from tests.support.backends import pool


def clipped_training(parameters, losses, clip, optimizer_class, norm_type):
    """Take a step for every two batches."""
    optimizer, norms = optimizer_class(parameters, lr=0.05, momentum=0.9), []
    for number, loss in enumerate(losses):
        loss.backward()
        if number % 2:
            norms.append(clip(parameters, 0.5 if number < 3 else 1e6, norm_type))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def clipped_on_ranks(comm, sparse, norm_type, clip=nn.clip_grad_norm_):
    backbone, weight = make_model(0)
    model, head = nn.DistributedDataParallel(backbone), copy.deepcopy(head_with(weight, sparse=sparse))
    losses = (head(model(mine(comm, inputs)), mine(comm, labels)) for inputs, labels, _ in batches(EVEN))
    parameters = [*model.parameters(), *head.parameters()]
    norms = clipped_training(parameters, losses, clip, commlayer.optim.SGD, norm_type)
    return norms, backbone.state_dict(), head.full_weight()


@pytest.mark.parametrize(("sparse", "norm_type"), [(False, 2), (True, 2), (True, 1), (False, math.inf)])
def test_clipping_accumulated_gradients_equals_one_process(three_ranks, sparse, norm_type):
    backbone, weight = make_model(0)
    parameters = [*backbone.parameters(), weight.requires_grad_()]
    losses = (reference.loss(backbone(inputs), weight, labels, nn.ArcFace()) for inputs, labels, _ in batches(EVEN))
    norms = clipped_training(parameters, losses, torch.nn.utils.clip_grad_norm_, torch.optim.SGD, norm_type)
    results = three_ranks.run(clipped_on_ranks, sparse, norm_type)
    torch.testing.assert_close(results[0], (norms, backbone.state_dict(), weight.detach()), rtol=0, atol=1e-9)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


def odd_norms(comm):
    head = nn.PartialFC(4, 2, sparse=True)  # The last rank has no class.
    head(torch.ones(1, 4), torch.tensor([0])).backward()
    exact = comm.all_gather(head.weight.grad.to_dense(), uneven=True).norm()
    half = torch.nn.Parameter(torch.ones(400, dtype=torch.float16))
    half.grad = torch.full_like(half, 60000)
    torch.testing.assert_close(nn.clip_grad_norm_([head.weight, head.weight], math.inf), exact)
    with comm.split(comm.rank) as alone, pytest.raises(ValueError, match=r"comm=head\.comm"):
        nn.clip_grad_norm_(head.parameters(), 1, comm=alone)
    with pytest.raises(ValueError, match="max_norm -1"):
        nn.clip_grad_norm_(half, -1)
    return nn.clip_grad_norm_(half, 20).item(), half.grad[0].item(), nn.clip_grad_norm_([], 1).item()


def test_empty_shards_repeated_parameters_and_half_precision():
    assert pool(3, "gloo").run(odd_norms) == [pytest.approx((1_200_000, 1, 0), rel=2e-3)] * 3


def scaled_training(comm, sparse, options, overflows):
    """Return the weights and the scale after each step. Where ``overflows`` says so, the last rank's shard does."""
    backbone, weight = make_model(0)
    model, head = nn.DistributedDataParallel(backbone.float()), head_with(weight.float(), sparse=sparse)
    optimizer = commlayer.optim.AdamW([*model.parameters(), *head.parameters()], **options)
    scaler, history = commlayer.optim.GradScaler(init_scale=1024, enabled=any(overflows)), []
    inputs, labels, _ = next(batches(EVEN))
    for overflow in overflows:
        optimizer.zero_grad()
        scaler.scale(head(model(mine(comm, inputs).float()), mine(comm, labels))).backward()
        if overflow and comm.rank == comm.world_size - 1:
            (head.weight.grad._values() if sparse else head.weight.grad)[0, 0] = math.inf
        if not options:
            scaler.unscale_(optimizer)
            nn.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        scaler.step(optimizer)
        scaler.update()
        moment = optimizer.state[head.weight]["exp_avg"].clone()
        history.append(([backbone[0].weight.detach().clone(), head.full_weight(), moment], scaler.get_scale()))
    return history


@pytest.mark.parametrize(
    ("sparse", "options"), [(False, {}), (True, {}), (True, {"foreach": True}), (True, {"fused": True})], ids=str
)
def test_an_overflow_in_one_shard_makes_every_rank_skip_the_step(three_ranks, sparse, options):
    scaled = three_ranks.run(scaled_training, sparse, options, [False, True, False])
    plain = three_ranks.run(scaled_training, sparse, options, [False, False])
    for history, ((first, _), (second, _)) in zip(scaled, plain, strict=True):
        torch.testing.assert_close(history, [(first, 1024.0), (first, 512.0), (second, 512.0)])


def with_an_infinite_shard(comm):
    head = nn.PartialFC(4, 6)
    head.weight.grad = torch.full_like(head.weight, math.inf if comm.rank == 1 else 1)
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.clip_grad_norm_(head.parameters(), 1, error_if_nonfinite=True)
    return head.weight.grad[0, 0].item()


def test_error_if_nonfinite_raises_on_every_rank_and_clips_nothing(three_ranks):
    assert three_ranks.run(with_an_infinite_shard) == [1, math.inf, 1]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("nprocs", [1, 3])
def test_torchs_own_clipping_gets_the_norm_of_all_shards(nprocs, sparse):
    ranks = pool(nprocs, "gloo")
    ours, torchs = (ranks.run(clipped_on_ranks, sparse, 2, *more) for more in ((), (torch.nn.utils.clip_grad_norm_,)))
    torch.testing.assert_close(torchs, ours, rtol=0, atol=1e-9)
