"""torch.distributed's own calls, over MPI."""

import pytest
import torch
import torch.distributed as dist

import commlayer
from commlayer.testing import RankPool


@pytest.fixture
def over_mpi():
    return RankPool.shared(3, backend="mpi", device="cpu")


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


def calls_made_by_ddp(comm):
    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(2, 2))
    before = comm.stats().get("all_reduce", {"calls": 0})["calls"]
    model(torch.ones(1, 2)).sum().backward()
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return comm.stats().get("all_reduce", {"calls": 0})["calls"] - before


@pytest.mark.parametrize(("backend", "calls"), [("gloo", 0), ("mpi", 1)])
def test_ddp_goes_through_the_communicator_only_where_torch_lacks_the_library(backend, calls):
    assert RankPool.shared(2, backend=backend, device="cpu").run(calls_made_by_ddp) == [calls] * 2
