"""torch.distributed's own calls, over MPI."""

import pytest
import torch
import torch.distributed as dist

import commlayer
from commlayer.nn import functional
from tests.backends import pool


@pytest.fixture
def over_mpi():
    return pool(3, "mpi")


def collectives(comm):
    def mine():
        return torch.tensor([comm.rank + 1.0, 0.5])

    largest, copy = mine(), mine()
    work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
    dist.broadcast(copy, 2)
    work.wait()
    parts, joined, share, objects = [torch.empty(2) for _ in range(3)], torch.empty(6), torch.empty(2), [None] * 3
    dist.all_gather(parts, mine())
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(joined, mine())
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(share, joined)
    dist.reduce_scatter(parts[0], [part.clone() for part in parts])
    dist.all_gather_object(objects, f"rank {comm.rank}")
    dist.barrier()
    return dist.get_backend(), *(t.tolist() for t in (largest, copy, parts[2], joined, share, parts[0])), objects


def test_collectives(over_mpi):
    for rank, results in enumerate(over_mpi.run(collectives)):
        share = [3 * (rank + 1), 1.5]
        names = ["rank 0", "rank 1", "rank 2"]
        assert results == ("commlayer", [3, 0.5], [3, 0.5], [3, 0.5], [1, 0.5, 2, 0.5, 3, 0.5], share, share, names)


def in_a_new_group(comm):
    group, t = dist.new_group([0, 2]), torch.tensor(comm.rank + 1.0)
    if comm.rank != 1:
        dist.all_reduce(t, group=group)
        dist.destroy_process_group(group)
    return t.item()


def test_new_group(over_mpi):
    assert over_mpi.run(in_a_new_group) == [4, 2, 4]


def failing_calls(comm):
    with pytest.raises(commlayer.UnsupportedError, match=r"current\(\).reduce"):
        dist.reduce(torch.ones(1), 0)
    work = dist.all_reduce(torch.ones(1, dtype=torch.int64), dist.ReduceOp.AVG, async_op=True)
    with pytest.raises(TypeError, match=r"avg of torch\.int64"):
        work.wait()
    with pytest.raises(RuntimeError, match=r"avg of torch\.int64"):
        work.get_future().wait()
    return comm.all_gather_object(comm.rank)


def test_errors_reach_the_caller(over_mpi):
    assert over_mpi.run(failing_calls) == [[0, 1, 2]] * 3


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
