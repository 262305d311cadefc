"""torch.distributed's own calls. Where gloo has a call too, it is the reference."""

import json
import sys
import time
import warnings
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable

import commlayer
from tests.support.backends import BRIDGED, device_of, pool
from tests.support.programs import launcher, run, succeeds

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@pytest.fixture(params=BRIDGED)
def backend(request):
    return request.param


def of_rank(rank, rows=2):
    return torch.arange(rows * 2.0).view(rows, 2) + 10 * rank + 1


def of_all(rows=2):
    return [of_rank(rank, rows) for rank in range(3)]


def equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def collectives(comm, async_op):
    rank, checked = comm.rank, 0

    def call(function, *arguments, gives, **keywords):
        nonlocal checked
        work = function(*arguments, **keywords, async_op=async_op)
        if async_op:
            work.wait()

        equal(*gives)
        checked += 1

    def blank(rows=2):
        return torch.zeros(2, rows).T  # Not contiguous.

    total = sum(of_all())
    call(dist.all_reduce, t := of_rank(rank), gives=(t, total))
    call(dist.all_reduce, t := of_rank(rank), dist.ReduceOp.MAX, gives=(t, of_rank(2)))
    call(dist.all_reduce, t := torch.tensor([3 << rank]), dist.ReduceOp.BXOR, gives=(t, torch.tensor([3 ^ 6 ^ 12])))
    call(dist.all_reduce, t := of_rank(rank) * 1j, gives=(t, total * 1j))
    call(dist.reduce, t := of_rank(rank), 1, gives=(t, total if rank == 1 else of_rank(rank)))
    call(dist.broadcast, t := of_rank(rank), 2, gives=(t, of_rank(2)))
    call(dist.all_gather, parts := [blank() for _ in range(3)], of_rank(rank), gives=(parts, of_all()))
    uneven = [of_rank(r, r) for r in range(3)]
    call(dist.all_gather, parts := [blank(r) for r in range(3)], uneven[rank], gives=(parts, uneven))
    call(all_gather_single, t := blank(6), of_rank(rank), gives=(t, torch.cat(of_all())))
    call(all_gather_single, t := torch.zeros(3, 2, 2), of_rank(rank), gives=(t, torch.stack(of_all())))
    call(all_gather_single, t := torch.zeros(1, 12), of_rank(rank), gives=(t, torch.cat(of_all()).view(1, 12)))
    parts = [blank() for _ in range(3)] if rank == 2 else None
    call(dist.gather, of_rank(rank), parts, dst=2, gives=(parts, of_all() if rank == 2 else None))
    call(dist.scatter, t := blank(), of_all() if rank == 1 else None, src=1, gives=(t, of_rank(rank)))
    call(dist.reduce_scatter, t := blank(rank), uneven, gives=(t, 3 * uneven[rank]))
    call(reduce_scatter_single, t := blank(), of_rank(rank, 6), gives=(t, sum(of_all(6)).chunk(3)[rank]))
    arriving = [part.chunk(3)[rank] for part in of_all(6)]
    call(
        dist.all_to_all, parts := [blank() for _ in range(3)], list(of_rank(rank, 6).chunk(3)), gives=(parts, arriving)
    )
    call(dist.all_to_all_single, t := blank(6), of_rank(rank, 6), gives=(t, torch.cat(arriving)))
    arriving = torch.cat([part.split([0, 1, 2])[rank] for part in of_all(3)])
    call(dist.all_to_all_single, t := blank(3 * rank), of_rank(rank, 3), [rank] * 3, [0, 1, 2], gives=(t, arriving))
    call(dist.barrier, gives=(None, None))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated this one for years.
        call(dist.all_reduce_coalesced, pair := [of_rank(rank), of_rank(1)], gives=(pair, [total, 3 * of_rank(1)]))
    return dist.get_backend(), checked


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives(three_ranks, async_op):
    assert three_ranks.run(collectives, async_op) == [("commlayer", 20)] * 3


def on_the_group_itself(comm):
    group, t, parts = dist.group.WORLD, torch.tensor([comm.rank + 1.0]), [torch.zeros(1) for _ in range(3)]
    group.allgather(parts, t).wait()
    group.reduce(t, 1, dist.ReduceOp.MAX).wait()
    group.broadcast(t, root=1).wait()
    group.allreduce(t).wait()
    freed = weakref.ref(big := torch.ones(9))
    dist.all_reduce(big)
    del big
    dist.barrier()
    return torch.cat([*parts, t]).tolist(), freed()


def test_a_groups_methods_take_bare_tensors_and_keep_none(three_ranks):
    assert three_ranks.run(on_the_group_itself) == [([1, 2, 3, 9], None)] * 3


def objects(comm):
    everyone, from_one, gathered, scattered = [None] * 3, [comm.rank, "x" * comm.rank], [None] * 3, [None]
    dist.all_gather_object(everyone, {"rank": comm.rank})
    dist.broadcast_object_list(from_one, src=2)
    dist.gather_object("y" * comm.rank, gathered if comm.rank == 1 else None, dst=1)
    dist.scatter_object_list(scattered, ["a", ["b"], None] if comm.rank == 0 else None, src=0)
    return everyone, from_one, gathered, scattered, list(torch.utils.data.DistributedSampler(range(7), seed=3))


def test_object_collectives_and_the_sampler(three_ranks):
    assert three_ranks.run(objects) == pool(3, "gloo").run(objects)


def in_new_groups(comm):
    ends, t = dist.new_group([0, 2]), torch.tensor([comm.rank + 1.0])
    everyone, on_gloo = dist.new_group(), dist.new_group(backend="gloo")
    if comm.rank != 1:
        dist.all_reduce(t, group=ends)
        (dist.send if comm.rank == 2 else dist.recv)(t.add_(comm.rank), 2 - comm.rank, group=ends)
        dist.destroy_process_group(ends)
    mine = t.item()
    for group in (everyone, on_gloo):
        dist.all_reduce(t, group=group)
        dist.destroy_process_group(group)
    return mine, t


def test_new_group(three_ranks):
    assert three_ranks.run(in_new_groups) == [(6, 42), (2, 42), (6, 42)]


def exchange_with_both_neighbours(comm):
    """The messages are too large for any library to buffer, and every rank sends first."""
    mine, peers = torch.full((500_000,), float(comm.rank)), [(comm.rank + step) % 3 for step in (1, 2)]
    theirs = [torch.empty_like(mine) for _ in peers]
    sends = [dist.P2POp(dist.isend, mine, peer) for peer in peers]
    for work in dist.batch_isend_irecv([*sends, *map(dist.P2POp, [dist.irecv] * 2, theirs, peers)]):
        work.wait()
    return [t.unique().item() for t in theirs]


def test_ranks_may_all_send_first(three_ranks):
    assert three_ranks.run(exchange_with_both_neighbours) == [[1, 2], [2, 0], [0, 1]]


def tagged(comm):
    first, second, third = (torch.zeros(1) for _ in range(3))
    if comm.rank == 0:
        late = dist.irecv(third, 1, tag=3)
        dist.recv(second, 1, tag=2)
        dist.recv(first, 1, tag=1)
        assert not late.is_completed()
        dist.send(first, 1)
        late.wait()
    elif comm.rank == 1:
        works = [dist.isend(torch.tensor([float(tag)]), 0, tag=tag) for tag in (1, 2)]
        dist.recv(first, 0)
        dist.send(first + 2, 0, tag=3)
        assert all(work.wait() for work in works)
    return first.item(), second.item(), third.item()


def test_messages_match_by_tag(three_ranks):
    assert three_ranks.run(tagged)[0] == (1, 2, 3)


def from_any_rank(comm):
    t = torch.tensor([10.0 * comm.rank])
    if comm.rank == 0:
        arrived = [(dist.recv(t), t.item())]
        dist.send(t, 1)
        return [*arrived, (dist.recv(t), t.item())]
    if comm.rank == 1:
        dist.recv(torch.empty(1), 0)
    return dist.send(t, 0)


def test_a_receive_from_any_rank_names_the_sender(three_ranks):
    assert three_ranks.run(from_any_rank)[0] == [(2, 20), (1, 10)]


def failing_calls(comm):
    work = dist.all_reduce(torch.ones(1, dtype=torch.int64), dist.ReduceOp.AVG, async_op=True)
    with pytest.raises(TypeError, match=r"avg of torch\.int64"):
        work.wait()
    with pytest.raises(RuntimeError, match=r"avg of torch\.int64"):
        work.get_future().wait()
    with pytest.raises(ValueError, match="the list has 2 tensors, but needs one for each of the 3 ranks"):
        dist.all_gather([torch.ones(1)] * 2, torch.ones(1))
    with pytest.raises(ValueError, match="4 rows do not divide among 3 ranks"):
        dist.all_to_all_single(torch.ones(4), torch.ones(4))
    if comm.rank == 0:
        dist.send(torch.ones(3), 1)
    if comm.rank == 1:
        with pytest.raises(commlayer.MismatchError, match=r"holds 2 x torch\.float32, but rank 0 sent 3 x"):
            dist.recv(torch.ones(2), 0)
    return comm.all_gather_object(comm.rank)


def test_errors_reach_the_caller(three_ranks):
    assert three_ranks.run(failing_calls) == [[0, 1, 2]] * 3


def in_the_background(comm):
    t = torch.ones(1)
    work = dist.all_reduce(t, async_op=True) if comm.rank == 0 else None
    pending = work is not None and not work.is_completed()
    comm.barrier()
    work = work or dist.all_reduce(t, async_op=True)
    deadline = time.monotonic() + 30
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)
    return pending, t.item()


def test_an_async_call_returns_at_once_and_ends_unattended(three_ranks):
    assert three_ranks.run(in_the_background) == [(True, 3), (False, 3), (False, 3)]


def gradients(comm):
    calls = {
        "all_reduce": differentiable.all_reduce,
        "broadcast": lambda x: differentiable.broadcast(x, 1),
        "all_gather": lambda x: torch.cat(differentiable.all_gather(x)),
        "gather": lambda x: torch.cat(differentiable.gather(x, 2)),
        "scatter": lambda x: differentiable.scatter(x.chunk(3), 1),
        "all_to_all": lambda x: torch.cat(differentiable.all_to_all([torch.empty(1, 2) for _ in x], x.chunk(3))),
        "all_to_all_single": lambda x: differentiable.all_to_all_single(torch.empty(3, 2), x),
    }
    results = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for name, call in calls.items():
            x = of_rank(comm.rank, 3).requires_grad_()
            y = call(x)
            (y.square().sum() * (comm.rank + 1)).backward()
            results[name] = y.tolist(), x.grad.tolist()
    return results


def test_torchs_differentiable_collectives(three_ranks):
    assert three_ranks.run(gradients) == pool(3, "gloo").run(gradients)


@pytest.mark.slow
def test_a_receive_may_wait_unattended_for_longer_than_the_timeout_or_for_ever(script, backend):
    program = script("""
        comm, dist, t = commlayer.init(timeout=4), torch.distributed, torch.zeros(1)
        never = dist.irecv(torch.zeros(1), 1) if comm.rank == 0 else None
        for pause in (0, 5):
            work = dist.irecv(t, 0) if comm.rank == 1 else None
            time.sleep(pause)
            work.wait() if work else dist.send(t.add_(1), 1)
        print(t.item())
    """)
    env = {"COMMLAYER_BACKEND": backend, "COMMLAYER_DEVICE": device_of(backend)}
    assert succeeds(*launcher("run"), program, env=env).stdout == "2.0\n" * 2


@pytest.mark.slow
def test_a_receive_from_any_rank_outlasts_a_peer_that_has_closed(script):
    program = script("""
        comm, t = commlayer.init(), torch.zeros(1)
        time.sleep(4 * (comm.rank == 2))
        torch.distributed.send(t, 0) if comm.rank else print(torch.distributed.recv(t), torch.distributed.recv(t))
    """)
    assert succeeds(*launcher("run", 3), "--backend", "mpi", program).stdout == "1 2\n"


@pytest.mark.slow
def test_a_message_that_is_never_received_is_an_error_at_exit(script):
    program = script("commlayer.init().rank and torch.distributed.isend(torch.ones(1), 0)")
    done = run(*launcher("run"), "--backend", "mpi", program, deadline=60)
    assert done.returncode == 1
    assert "send(rank 0) failed on rank 1 (mpi): rank 0 closed without making this call" in done.stderr


@pytest.mark.slow
def test_a_failed_receive_whose_handle_is_dropped_fails_the_job(script):
    program = script("""
        comm, dist = commlayer.init(), torch.distributed
        work = dist.irecv(torch.ones(2), 0) if comm.rank else dist.isend(torch.ones(3), 1)
        while not work.is_completed():
            time.sleep(0.01)
    """)
    done = run(*launcher("run"), "--backend", "shm", program, deadline=60)
    assert done.returncode == 1
    assert "nothing waited for it. recv on rank 1: the buffer holds 2 x" in done.stderr


STARTED_BY_TORCH = """
import sys
import torch
import torch.distributed as dist

dist.init_process_group("commlayer")
t = torch.ones(1)
dist.all_reduce(t)
import commlayer
print("torch", t.item(), commlayer.current().backend)
with commlayer.init() as comm:
    print("ours", comm.all_reduce(t).item(), commlayer.current() is comm)
dist.all_reduce(t, group=dist.new_group([0, 1]))
print("again", commlayer.current().all_reduce(t).item())
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", *BRIDGED])
def test_init_process_group_takes_the_backend_from_the_settings(backend, tmp_path):
    (tmp_path / "program.py").write_text(STARTED_BY_TORCH)
    env = {"COMMLAYER_BACKEND": backend, "COMMLAYER_DEVICE": "auto" if backend == "bagua" else "cpu"}
    lines = succeeds(*launcher("run"), tmp_path / "program.py", env=env).stdout.splitlines()
    assert sorted(lines) == sorted([f"torch 2.0 {backend}", "ours 4.0 True", "again 16.0"] * 2)


@pytest.mark.slow
def test_importing_torch_loads_no_more_of_commlayer_than_the_registration(script):
    program = script("print(sorted(name for name in sys.modules if name.startswith('commlayer.')))")
    loaded = succeeds(sys.executable, program).stdout
    assert "torch_backend" in loaded
    assert not any(name in loaded for name in ("core", "bridge", "startup"))


def premultiplied(comm):
    scaled, total = dist._make_nccl_premul_sum, sum(of_all(6))
    dist.all_reduce(t := of_rank(comm.rank, 6), scaled(0.5))
    equal(t, total / 2)
    dist.reduce(t := of_rank(comm.rank, 6), 1, scaled(torch.tensor([2.0])))
    equal(t, total * 2 if comm.rank == 1 else of_rank(comm.rank, 6))
    reduce_scatter_single(share := torch.zeros(2, 2), t := of_rank(comm.rank, 6), scaled(comm.rank + 1.0))
    equal(share, sum((rank + 1) * each for rank, each in enumerate(of_all(6))).chunk(3)[comm.rank])
    equal(t, of_rank(comm.rank, 6))


def test_a_premultiplied_sum_scales_each_ranks_input_by_its_own_factor(three_ranks):
    three_ranks.run(premultiplied)


def monitored(comm):
    group = dist.new_group()
    dist.monitored_barrier(group, timedelta(seconds=60))
    if comm.rank != 1:
        with pytest.raises(commlayer.CommTimeoutError, match="Rank 1 failed to pass monitoredBarrier in 500 ms"):
            dist.monitored_barrier(group, timedelta(seconds=0.5))
    dist.all_reduce(t := torch.ones(1), group=group)
    dist.destroy_process_group(group)
    return t.item()


def test_a_monitored_barrier_names_the_missing_rank_and_leaves_the_group_usable(three_ranks):
    assert three_ranks.run(monitored) == [3] * 3


def made_twice(comm):
    for _ in range(2):
        group = dist.new_group([0, 1, 2], use_local_synchronization=True)
        dist.monitored_barrier(group, timedelta(seconds=60))
        if comm.rank == 0:
            with pytest.raises(commlayer.CommTimeoutError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier(group, timedelta(seconds=0.1))
        comm.barrier()
        if comm.rank != 0:
            dist.monitored_barrier(group, timedelta(seconds=60))
        dist.destroy_process_group(group)


def test_a_group_that_is_made_again_under_the_same_name_starts_afresh(three_ranks):
    three_ranks.run(made_twice)


def lists_under_autocast(comm):
    inputs, outputs = ([torch.full((2,), rank, dtype=torch.float16) for rank in range(3)] for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        dist.all_to_all(outputs, inputs)
    return torch.cat(outputs).tolist()


def test_autocast_does_not_touch_a_list_of_tensors(three_ranks):
    assert three_ranks.run(lists_under_autocast) == [[rank] * 6 for rank in range(3)]


def alone_in_a_group_with_a_timeout(comm):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if comm.rank == 0:
        with pytest.raises(commlayer.CommTimeoutError, match="after 1 s, rank 1 never arrived"):
            dist.all_reduce(torch.ones(1), group=group)
    comm.barrier()
    dist.destroy_process_group(group)


def test_a_group_has_its_own_timeout():
    pool(2, "shm").run(alone_in_a_group_with_a_timeout)


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["mpi", "shm"])
def test_torchs_own_suite_passes_but_for_the_backends_name(backend, tmp_path):
    suite = Path(__file__).with_name("torch_suite.py")
    succeeds(*launcher("run", 3), "--backend", backend, suite, "commlayer", tmp_path, deadline=280)
    for rank in range(3):
        outcomes = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        failures = {name: outcome for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}
        assert list(failures) == ["test_get_backend"], "\n".join(failures.values())
        assert list(outcomes.values()).count("passed") >= 82


def on_columns(comm):
    calls = [
        dist.all_reduce,
        lambda t: dist.broadcast(t, 1, async_op=True).wait(),
        lambda t: dist.reduce(t, comm.world_size - 1),
        lambda t: dist.scatter(t, [t, t] if comm.rank == 0 else None),
        lambda t: dist.reduce_scatter(t, [t.clone(), t.clone()]),
        lambda t: dist.all_to_all_single(t, t.clone()),
    ]
    for call in calls:
        matrix = torch.arange(8.0).view(4, 2) + 10 * comm.rank
        columns = [column.clone() for column in matrix.unbind(1)]
        call(matrix[:, 0])
        call(columns[0])
        assert torch.equal(matrix, torch.stack(columns, 1))
    return dist.get_backend()


def test_torchs_own_gloo_is_right_on_a_strided_view():
    assert pool(2, "gloo").run(on_columns) == ["gloo"] * 2
