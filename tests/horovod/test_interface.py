"""What commlayer.horovod refuses, explains or does beyond Horovod. It needs no Horovod."""

import copy
import time

import pytest
import torch

import commlayer
import commlayer.horovod as hvd
from commlayer import nn
from tests.horovod.workloads import values
from tests.support.backends import pool


def with_horovod(comm, function):
    hvd.init()
    try:
        return function(comm)
    finally:
        hvd.shutdown()


def run(function, nprocs=3, backend="shm", **settings):
    return pool(nprocs, backend, **settings).run(with_horovod, function)


def shuffled(comm):
    tensors = {f"t{index}": torch.full((index,), comm.rank + 1.0, device=comm.device) for index in range(40)}
    order = torch.randperm(40, generator=torch.Generator().manual_seed(comm.rank)).tolist()
    handles = [hvd.allreduce_async_(tensors[f"t{index}"], name=f"t{index}") for index in order]
    assert comm.all_reduce(torch.ones(1, device=comm.device)) == comm.world_size  # The world keeps its own order.
    for handle in handles:
        hvd.synchronize(handle)
    assert all(t.eq((comm.world_size + 1) / 2).all() for t in tensors.values())
    assert hvd.allgather(tensors["t1"]).tolist() == [(comm.world_size + 1) / 2] * comm.world_size


def test_calls_are_matched_by_name(ranks):
    ranks.run(with_horovod, shuffled)


def test_calls_are_matched_by_name_when_all_are_checked():
    run(shuffled, 2, "gloo", check=True)


def differing(comm):
    last = comm.rank == 2
    cases = {
        r"rank 0 has torch.float32 \[2\].*rank 2 has torch.float32 \[3\]": lambda: hvd.allreduce(torch.ones(2 + last)),
        "rank 0 has .*avg.*rank 2 has .*sum": lambda: hvd.allreduce(torch.ones(2), op=hvd.Sum if last else None),
        "broadcast 'w' differs.*root 0.*root 1": lambda: hvd.broadcast(torch.ones(2), int(last), name="w"),
        r"rows of \[2\].*rows of \[3\]": lambda: hvd.allgather(torch.ones(1, 2 + last)),
    }
    for message, call in cases.items():
        with pytest.raises(hvd.HorovodInternalError, match=message):
            call()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3


def test_calls_that_differ_raise_on_every_rank_and_leave_the_job_usable():
    run(differing)


def misnamed(comm):
    mine, theirs = f"loss {comm.rank}", f"loss {1 - comm.rank}"
    with pytest.raises(commlayer.CommTimeoutError, match=f"'{mine}'.* within 5 s. It waits in allreduce '{theirs}'"):
        hvd.allreduce(torch.ones(1), name=mine)


def test_names_that_never_match_are_told():
    run(misnamed, 2, timeout=5)


def left_behind(comm):
    hvd.init()
    if comm.rank == 0:
        hvd.allreduce_async(torch.ones(1), name="forgotten")
        with pytest.raises(commlayer.PeerLostError, match=r"nothing waited for it\. allreduce 'forgotten'"):
            hvd.shutdown()
    else:
        with pytest.raises(commlayer.PeerLostError, match=r"'awaited' on rank 1: rank 0 .* before it shut down"):
            hvd.allreduce(torch.ones(1), name="awaited")
        hvd.shutdown()


def test_a_rank_that_shuts_down_ends_the_calls_that_it_never_made():
    (ranks := pool(2, "gloo", timeout=31)).run(left_behind)
    ranks.close()


def wrong_arguments(comm):
    t, weight = torch.ones(4), torch.nn.Parameter(torch.ones(2))
    sgd = torch.optim.SGD([weight], lr=0.1)
    cases = [
        (TypeError, "Pass a torch tensor", lambda: hvd.allreduce([1.0])),
        (ValueError, "not both", lambda: hvd.allreduce(t, average=True, op=hvd.Sum)),
        (ValueError, "Use hvd.Average", lambda: hvd.allreduce(t, op="sum")),
        (ValueError, "root_rank is 3", lambda: hvd.broadcast(t, 3)),
        (ValueError, "4 rows do not divide among 3", lambda: hvd.alltoall(t)),
        (ValueError, "add up to 3", lambda: hvd.alltoall(t, [1, 1, 1])),
        (ValueError, "0-d", lambda: hvd.reducescatter(t.sum())),
        (ValueError, "lacks a parameter", lambda: hvd.DistributedOptimizer(sgd, [("other", t)])),
        (ValueError, "has w twice", lambda: hvd.DistributedOptimizer(sgd, [("w", weight), ("w", t)])),
        (ValueError, "not 1 or more", lambda: hvd.DistributedOptimizer(sgd, backward_passes_per_step=0)),
        (commlayer.UnsupportedError, "Adasum", lambda: hvd.allreduce(t, op=hvd.Adasum)),
        (commlayer.UnsupportedError, "Adasum", lambda: hvd.DistributedOptimizer(sgd, op=hvd.Adasum)),
        (commlayer.UnsupportedError, "same number of steps", hvd.join),
        (commlayer.UnsupportedError, "split", lambda: hvd.ProcessSet([0, 1])),
        (commlayer.UnsupportedError, "split", lambda: hvd.allreduce(t, process_set=object())),
        (commlayer.UnsupportedError, "split", lambda: hvd.init(comm=[0, 1])),
        (commlayer.UnsupportedError, "elastic.run", lambda: hvd.elastic.run),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()
    if comm.rank == 0:
        handle = hvd.allreduce_async(t, name="twice")
        with pytest.raises(ValueError, match="'twice' is still under way"):
            hvd.allreduce_async(t, name="twice")
    comm.barrier()
    assert hvd.synchronize(handle if comm.rank == 0 else hvd.allreduce_async(t, name="twice")).equal(t)


def test_a_wrong_argument_is_refused_before_anything_is_sent():
    run(wrong_arguments)


def test_before_init_a_rank_is_a_value_error_as_in_horovod():
    assert not hvd.is_initialized()
    with pytest.raises(ValueError, match=r"Call hvd.init\(\) first"):
        hvd.rank()


def misused_optimizer(comm):
    weight, steps = torch.nn.Parameter(torch.ones(2)), []
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0.1))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    weight.sum().backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    time.sleep(0.1)
    with pytest.raises(AssertionError, match="raise backward_passes_per_step"):
        weight.sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    hvd.DistributedOptimizer(plain := torch.optim.SGD([other := torch.nn.Parameter(torch.ones(2))], lr=0.1))
    other.sum().backward()
    plain.register_step_post_hook(lambda *_: steps.append(2))
    plain.step()
    assert steps.count(1) == steps.count(2)
    with pytest.raises(AssertionError, match="before step"):
        other.sum().backward()


def test_an_optimizer_that_is_misused_says_so():
    run(misused_optimizer)


def trains_a_head_and_batch_norm(comm):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), hvd.SyncBatchNorm(4))
    model = torch.nn.ModuleList([backbone, nn.PartialFC(4, 6)]).to(comm.device)
    twin = copy.deepcopy(model)
    nn.SyncBatchNorm.convert_sync_batchnorm(twin)
    plain = torch.optim.SGD(twin.parameters(), lr=0.01, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    x, labels = values(hvd, 3, 4).to(comm.device), torch.arange(3, device=comm.device) + comm.rank
    for _ in range(2):
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for each, stepper in ((twin, plain), (model, optimizer)):
            stepper.zero_grad()
            each[1](each[0](x), labels).backward()
            if each is twin:
                nn.average_gradients(twin)
            stepper.step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


def test_sync_batch_norm_works_and_a_heads_shard_is_neither_broadcast_nor_averaged(three_ranks):
    three_ranks.run(with_horovod, trains_a_head_and_batch_norm)
