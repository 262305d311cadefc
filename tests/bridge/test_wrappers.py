"""torch's own wrappers, over the bridge. Where gloo is under test too, one process is the reference."""

import contextlib
import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import commlayer
from commlayer.nn import functional
from tests.support.backends import BRIDGED, pool


@pytest.fixture
def over_mpi():
    return pool(3, "mpi")


class Network(torch.nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.spare = torch.nn.Linear(2, 2) if spare else None

    def forward(self, x):
        return self.second(self.first(x).tanh())


def trained(comm, feature):
    torch.manual_seed(comm.rank)
    options = {feature: True} if feature in ("static_graph", "find_unused_parameters") else {}
    model = DistributedDataParallel(Network(spare=bool(options)), bucket_cap_mb=0.0001, **options)
    if feature == "hook":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join() if feature == "join" else contextlib.nullcontext():
        for _ in range(3 + comm.rank * (feature == "join")):
            optimizer.zero_grad()
            if feature == "no_sync":
                with model.no_sync():
                    model(torch.randn(4, 8)).square().mean().backward()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("backend", BRIDGED)
@pytest.mark.parametrize("feature", ["hook", "no_sync", "join", "static_graph", "find_unused_parameters"])
def test_ddp_trains_as_on_gloo(three_ranks, feature):
    torch.testing.assert_close(three_ranks.run(trained, feature), pool(3, "gloo").run(trained, feature))


def gradient_after_compression(comm):
    torch.manual_seed(comm.rank)
    model = DistributedDataParallel(torch.nn.Linear(32, 32))
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(4, 32)).square().mean().backward()
    return model.module.weight.grad


def test_power_sgd_chains_its_calls_as_on_gloo(over_mpi):
    torch.testing.assert_close(
        over_mpi.run(gradient_after_compression), pool(3, "gloo").run(gradient_after_compression)
    )


def reduced_before_the_backward_pass_ends(comm):
    model = DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=1
    )
    x = torch.ones(1, 600, requires_grad=True)
    for _ in range(2):  # DDP settles its buckets after the first pass.
        model(x).sum().backward()
    before, seen = comm.stats()["all_reduce"]["calls"], []

    def wait_for_a_bucket(_):
        deadline = time.monotonic() + 30
        while comm.stats()["all_reduce"]["calls"] == before and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(comm.stats()["all_reduce"]["calls"] > before)

    model.module[0].weight.register_hook(wait_for_a_bucket)
    model(x).sum().backward()
    return seen


@pytest.mark.parametrize("backend", BRIDGED)
def test_reduction_overlaps_the_backward_pass(three_ranks):
    assert three_ranks.run(reduced_before_the_backward_pass_ends) == [[True]] * 3


def fully_sharded(comm, device="cpu"):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(0)
    model, batches, mesh = Network().to(device), torch.randn(2, 6, 8).to(device), init_device_mesh(device, (3,))
    whole = copy.deepcopy(model)
    for part in (model.first, model):
        fully_shard(part, mesh=mesh)
    for network, rows in ((model, slice(2 * comm.rank, 2 * comm.rank + 2)), (whole, slice(None))):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            network(batch[rows]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close(distribute_tensor(batches, mesh, [Shard(1)]).full_tensor(), batches)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), whole.state_dict()


# Bagua's stand-in names a GPU cpu:N, which FSDP2 takes for another device than its mesh's.
@pytest.mark.parametrize("backend", BRIDGED[:-1])
def test_fsdp2_trains_as_one_process_does(three_ranks):
    for sharded, whole in three_ranks.run(fully_sharded):
        torch.testing.assert_close(sharded, whole)


class Branches(torch.nn.Module):
    """Rank 1 skips ``b``, so that bucket leaves before the model's own backward collective there, and after it here."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.ones(300_000)) for _ in range(2))

    def forward(self, rank):
        extra = 0 if rank == 1 else (self.b * 6).sum()
        return extra + functional.all_reduce(self.a * (rank + 1)).sum()


def gradients_of_branches(comm):
    model = commlayer.nn.DistributedDataParallel(Branches(), find_unused_parameters=True, bucket_cap_mb=0.1)
    model(comm.rank).backward()
    return [parameter.grad.unique().tolist() for parameter in model.parameters()]


def test_ddps_calls_never_pair_with_the_models_own(three_ranks):
    assert three_ranks.run(gradients_of_branches) == [[[6], [4]]] * 3


def sparse_gradient(comm):
    model = commlayer.nn.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
    (3 * model(torch.tensor([0, comm.rank]))).sum().backward()
    return model.module.weight.grad.to_dense().flatten().tolist()


def test_sparse_gradients(over_mpi):
    assert over_mpi.run(sparse_gradient) == [[4, 1, 1, 0]] * 3


def gradient_with_a_chained_hook(comm):
    def twice(state, bucket):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model.register_comm_hook(None, twice)
    model(torch.tensor([comm.rank + 1.0])).backward()
    return model.module.weight.grad.item()


def test_a_comm_hook_may_wait_for_a_call_in_its_callback(over_mpi):
    assert over_mpi.run(gradient_with_a_chained_hook) == [18] * 3


def calls_made_by_ddp(comm):
    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(2, 2))
    before = comm.stats().get("all_reduce", {"calls": 0})["calls"]
    model(torch.ones(1, 2)).sum().backward()
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return comm.stats().get("all_reduce", {"calls": 0})["calls"] - before


@pytest.mark.parametrize(("backend", "calls"), [("gloo", 0), ("mpi", 1)])
def test_ddp_goes_through_the_communicator_only_where_torch_lacks_the_library(backend, calls):
    assert pool(2, backend).run(calls_made_by_ddp) == [calls] * 2
