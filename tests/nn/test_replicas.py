"""What hand-written loops use: broadcast_parameters, average_gradients and EvalSampler."""

import pytest
import torch

import commlayer
from commlayer import nn
from tests.support.backends import pool


def model_with_a_head(comm):
    torch.manual_seed(comm.rank)
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2)})
    model["head"] = nn.PartialFC(2, 7)
    model["norm"].num_batches_tracked += comm.rank
    return model


def states_around_a_broadcast(comm):
    model = model_with_a_head(comm)
    before = {name: t.clone() for name, t in model.state_dict().items()}
    nn.broadcast_parameters(model, src=comm.world_size - 1)
    return before, model.state_dict()


def test_the_broadcast_covers_buffers_and_spares_the_shard(ranks):
    states = ranks.run(states_around_a_broadcast)
    for before, after in states:
        own = {name: t for name, t in before.items() if name.startswith("head")}
        torch.testing.assert_close(after, states[-1][0] | own, rtol=0, atol=0)


def with_a_hand_made_shard(comm):
    model = torch.nn.Linear(1, 1)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, comm.rank)
    nn.broadcast_parameters(torch.nn.Sequential(model))
    return model.weight.item(), model.bias.item()


def test_what_ddp_is_told_to_ignore_is_spared_too():
    assert pool(2, "mpi").run(with_a_hand_made_shard) == [(0, 0), (0, 1)]


def averaged(comm):
    model, mine = model_with_a_head(comm), comm.rank + 1.0
    model["table"], model["mixed"] = (torch.nn.Embedding(3, 1, sparse=True) for _ in range(2))
    for parameter in (model["body"].weight, model["head"].weight, *[model["body"].bias] * (comm.rank == 2)):
        parameter.grad = torch.full_like(parameter, mine)
    if comm.rank:
        (3 * model["table"](torch.tensor([comm.rank, 2]))).sum().backward()
        (3 * (model["mixed"].weight if comm.rank == 1 else model["mixed"](torch.tensor([0])))).sum().backward()
    nn.average_gradients(model)
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert grads["table.weight"].is_sparse
    return {name: grad.to_dense().flatten().tolist()[:3] for name, grad in grads.items()}


def test_a_missing_gradient_counts_as_zero_unless_all_ranks_miss_it(three_ranks):
    for rank, grads in enumerate(three_ranks.run(averaged)):
        assert grads == {
            "body.weight": [2, 2, 2],
            "body.bias": [1, 1],
            "head.weight": [rank + 1] * 3,
            "table.weight": [0, 1, 3],
            "mixed.weight": [2, 1, 1],
        }


def calls_for_many_gradients(comm):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(50)))
    model(torch.ones(2)).sum().backward()
    before = sum(entry["calls"] for entry in comm.stats().values())
    nn.average_gradients(model)
    return sum(entry["calls"] for entry in comm.stats().values()) - before


def test_gradients_travel_in_buckets():
    assert pool(2, "mpi").run(calls_for_many_gradients) == [2, 2]


def with_different_models(comm):
    with pytest.raises(TypeError, match="module is a generator"):
        nn.average_gradients(torch.nn.Linear(1, 1).parameters())
    with pytest.raises(commlayer.MismatchError) as caught:
        nn.broadcast_parameters(torch.nn.Linear(1, 1 + comm.rank))
    return str(caught.value)


def test_different_models_are_named():
    for message in pool(2, "mpi").run(with_different_models):
        assert "weight torch.float32[1, 1] on rank 0, but weight torch.float32[2, 1] on rank 1" in message


def gathered_samples(comm, count):
    sampler = commlayer.data.EvalSampler(range(count))
    mine = [sample for batch in torch.utils.data.DataLoader(range(count), 2, sampler=sampler) for sample in batch]
    assert len(sampler) == len(mine) in (count // 3, count // 3 + 1)
    return comm.all_gather(torch.tensor(mine, dtype=torch.int64), uneven=True).tolist()


@pytest.mark.parametrize("count", [0, 2, 3, 10])
def test_evaluation_counts_each_sample_once_in_order(count):
    assert pool(3, "mpi").run(gathered_samples, count) == [list(range(count))] * 3
