"""torch's own wrappers, optimizers and checkpoints around a model that holds a head."""

import copy
import io

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import commlayer
from commlayer import nn
from commlayer.shard_tensor import ShardTensor
from tests.nn.partial_fc.test_head import head_with, mine, problem
from tests.support import reference
from tests.support.backends import pool


class Net(torch.nn.Module):
    """The head is attached last, deep inside, so nothing tells the root that it holds one."""

    def __init__(self, weight, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.parts = torch.nn.Linear(4, 4).double(), torch.nn.ModuleDict({"inner": torch.nn.Module()})
        self.parts["inner"].head = copy.deepcopy(head_with(weight))

    @property
    def head(self):
        return self.parts["inner"].head

    def forward(self, x, labels):
        return self.head(self.body(x), labels)


def train(comm, model, optimizer, steps=2):
    _, x, labels = problem(11, 6)
    for _ in range(steps):
        optimizer.zero_grad()
        model(mine(comm, x), mine(comm, labels)).backward()
        optimizer.step()


def in_one_process(frozen=False):
    weight, x, labels = problem(11, 6)
    torch.manual_seed(0)
    body = torch.nn.Linear(4, 4).double().requires_grad_(not frozen)
    optimizer = torch.optim.SGD([*body.parameters(), weight.requires_grad_()], lr=0.01, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        reference.loss(body(x), weight, labels, nn.ArcFace()).backward()
        optimizer.step()
    return body.weight.detach(), weight.detach()


def replicated(net):
    from torch.distributed._composable import replicate

    return replicate(net)


def trained_under(comm, wrap, frozen=False):
    net = Net(problem(11, 6)[0], seed=comm.rank)
    net.body.requires_grad_(not frozen)
    train(comm, wrap(net), torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9))
    return net.body.weight.detach(), net.head.full_weight()


@pytest.mark.parametrize("wrap", [TorchDDP, replicated])
def test_torchs_ddp_leaves_each_rank_its_shard(three_ranks, wrap):
    torch.testing.assert_close(three_ranks.run(trained_under, wrap), [in_one_process()] * 3)


def test_a_frozen_backbone_is_broadcast_and_the_head_trains(ranks):
    results = ranks.run(trained_under, nn.DistributedDataParallel, True)
    torch.testing.assert_close(results, [in_one_process(frozen=True)] * ranks.nprocs)


def with_nothing_to_average(comm):
    net = Net(problem(11, 6)[0])
    net.body.requires_grad_(False)
    for module in (net, net.head):
        with pytest.raises(commlayer.UnsupportedError, match=r"commlayer\.nn\.DistributedDataParallel"):
            TorchDDP(module)
    model = nn.DistributedDataParallel(net)
    net.body.requires_grad_(True)
    with pytest.raises(commlayer.UnsupportedError, match=r"body\.weight was frozen when"):
        model(None, None)
    return net.head.full_weight()


def test_what_cannot_be_averaged_is_refused_with_its_cure():
    torch.testing.assert_close(pool(3, "gloo").run(with_nothing_to_average), [problem(11, 6)[0]] * 3)


def under_zero(comm):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    net = Net(problem(11, 6)[0])
    model, options = TorchDDP(net), {"optimizer_class": torch.optim.SGD, "lr": 0.01, "momentum": 0.9}
    with pytest.raises(commlayer.UnsupportedError, match="an optimizer of its own"):
        train(comm, model, ZeroRedundancyOptimizer(net.parameters(), **options))
    shared, own = (
        ZeroRedundancyOptimizer(net.body.parameters(), **options),
        torch.optim.SGD([net.head.weight], 0.01, 0.9),
    )
    for _ in range(2):
        own.zero_grad()
        train(comm, model, shared, steps=1)
        own.step()
    return net.body.weight.detach(), net.head.full_weight()


def test_zero_is_refused_for_the_head_and_its_cure_works():
    torch.testing.assert_close(pool(2, "gloo").run(under_zero), [in_one_process()] * 2)


def state_dict_as_users_handle_it(comm):
    head, file = head_with(problem(11, 6)[0]), io.BytesIO()
    torch.save(copy.deepcopy(head.state_dict()), file)
    file.seek(0)
    assert {type(t) for t in torch.load(file, weights_only=True).values()} == {torch.Tensor}
    assert head.state_dict()["weight"].size() == head.weight.size()
    assert type(head.state_dict()["weight"] * 2) is torch.Tensor
    head.load_state_dict(head.state_dict(), assign=True)
    return type(head.weight)


def test_a_heads_state_dict_is_plain_to_other_code():
    assert pool(2, "gloo").run(state_dict_as_users_handle_it) == [torch.nn.Parameter] * 2


def under_fsdp(comm):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    mesh = init_device_mesh("cpu", (comm.world_size,))
    with pytest.raises(commlayer.UnsupportedError, match="ignored_modules"):
        FullyShardedDataParallel(Net(problem(12, 6)[0]), device_id=torch.device("cpu"))
    with pytest.raises(commlayer.UnsupportedError, match="ignored_params"):
        fully_shard(Net(problem(11, 6)[0]), mesh=mesh)
    net = Net(problem(11, 6)[0])
    fully_shard(net, mesh=mesh, ignored_params={net.head.weight})
    train(comm, net, torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9))
    return net.body.weight.detach().full_tensor(), net.head.full_weight()


def through_a_distributed_checkpoint(comm, folder, save):
    """Take one step and save, or load and take the second."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    net = Net(problem(11, 6)[0] * (1 if save else -1), seed=int(not save))
    model, optimizer = TorchDDP(net), torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    if save:
        train(comm, model, optimizer, steps=1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if save:
        outcome = getattr(dcp, save)(state, checkpoint_id=folder)
        return save == "async_save" and bool(outcome.result())
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(comm, model, optimizer, steps=1)
    return net.body.weight.detach(), net.head.full_weight()


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_fsdp_is_refused_around_the_head_and_its_cure_works(three_ranks):
    torch.testing.assert_close(three_ranks.run(under_fsdp), [in_one_process()] * 3)


@pytest.mark.parametrize(("saving", "save", "loading"), [(3, "save", 2), (2, "async_save", 1), (1, "save", 3)])
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_distributed_checkpoint_has_every_shard_and_its_momentum(tmp_path, backend, saving, save, loading):
    pool(saving, backend).run(through_a_distributed_checkpoint, tmp_path, save)
    resumed = pool(loading, backend).run(through_a_distributed_checkpoint, tmp_path, None)
    torch.testing.assert_close(resumed, [in_one_process()] * loading)


def test_a_deep_copy_of_many_shards_keeps_each_ones_values():
    shards = [ShardTensor.at(torch.full((2,), index), (index, 100)) for index in range(50)]
    copies = copy.deepcopy(shards)
    assert [(t.tolist(), t.place) for t in copies] == [([index] * 2, (index, 100)) for index in range(50)]
    assert not {t.data_ptr() for t in copies} & {t.data_ptr() for t in shards}
