"""Calls that differ between ranks, with and without the ``check`` setting, and calls in the profiler."""

import contextlib
import time

import pytest
import torch

import commlayer
from tests.support.backends import LENIENT, pool

#: name: (a call that differs by rank, what the error shows of rank 0, and of rank 2)
MISMATCHES = {
    "shape": (lambda comm: comm.all_reduce(torch.ones(2 + (comm.rank == 2))), "float32[2]", "float32[3]"),
    "dtype": (lambda comm: comm.all_gather(torch.ones(2, dtype=DTYPES[comm.rank])), "float32", "int32"),
    "op": (lambda comm: comm.all_reduce(torch.ones(2).int(), ["sum", "sum", "max"][comm.rank]), "sum", "max"),
    "root": (lambda comm: comm.broadcast(torch.ones(2), comm.rank // 2), "rank 0)", "rank 1)"),
    "call": (
        lambda comm: comm.barrier() if comm.rank == 2 else comm.all_reduce(torch.ones(2)),
        "all_reduce",
        "barrier",
    ),
    "async": (lambda comm: comm.all_reduce(torch.ones(2 + comm.rank // 2), async_op=True).wait(), "[2]", "[3]"),
    "many": (lambda comm: comm.all_reduce_many([torch.ones(1), torch.ones(2 + comm.rank // 2)]), "[2]", "[3]"),
}
DTYPES = (torch.float32, torch.float32, torch.int32)


@pytest.fixture(scope="module")
def checked_ranks():
    """Return three ranks of a backend under ``check``. Only this file uses them, so they end with it."""
    pools = {}
    yield lambda backend: pools.setdefault(backend, pool(3, backend, check=True))
    for ranks in pools.values():
        ranks.close()


def mismatch(comm, name):
    comm.all_reduce(torch.ones(2))  # An earlier, equal call must not open a way around the check.
    with pytest.raises(commlayer.MismatchError) as raised:
        MISMATCHES[name][0](comm)
    comm.barrier()
    assert comm.all_reduce(torch.ones(())).item() == 3
    return str(raised.value)


def wrong_recv_splits(comm):
    with pytest.raises(commlayer.MismatchError) as raised:
        comm.all_to_all(torch.ones(3), recv_splits=[3, 1, 1] if comm.rank == 1 else [1, 1, 1])
    return str(raised.value)


def test_every_rank_sees_each_ranks_call_and_line_and_can_go_on(backend, checked_ranks):
    ranks = checked_ranks(backend)
    for name, (_, *shown) in MISMATCHES.items():
        (message,) = set(ranks.run(mismatch, name))
        for line, who, call in zip(message.splitlines()[1:3], ("ranks 0, 1:", "rank 2:"), shown, strict=True):
            assert all(part in line for part in (who, call, "test_check.py:")), (name, message)
    assert all("rank 1 passed recv_splits [3, 1, 1]" in message for message in ranks.run(wrong_recv_splits))


def never_waited_for(comm):
    def differ(all_reduce):
        return all_reduce(torch.ones(2, 3) if comm.rank else torch.ones(3, 2), async_op=True)

    part = comm.split(0)
    for all_reduce, notice in (
        (comm.all_reduce, comm.barrier),
        (part.all_reduce, part.close),
        (torch.distributed.all_reduce, torch.distributed.barrier),
    ):
        differ(all_reduce)
        with pytest.raises(commlayer.MismatchError, match=r"nothing waited for it. Call #\d+ differs"):
            notice()
    comm.barrier()
    torch.distributed.barrier()


@pytest.mark.parametrize(("backend", "check"), [("shm", False), ("mpi", True)])
def test_an_async_call_that_differs_is_reported_without_its_handle(backend, check, checked_ranks):
    (checked_ranks(backend) if check else pool(3, backend)).run(never_waited_for)


def let_through(comm, calls_after):
    """Ranks that disagree on a shape of the same size get no complaint from any library."""
    for shape in ((2, 3), (3, 2), (3, 2) if comm.rank == 2 else (2, 3), *[(1,)] * calls_after):
        comm.all_reduce(torch.ones(shape))
    with pytest.raises(commlayer.MismatchError) as raised:
        comm.barrier()
    comm.barrier()
    return str(raised.value)


@pytest.mark.parametrize("backend", LENIENT, indirect=True)
def test_without_it_the_next_barrier_raises_once(three_ranks):
    for message in three_ranks.run(let_through, 2):
        assert "ranks 0, 1: all_reduce(float32[2, 3], sum)\n  rank 2: all_reduce(float32[3, 2], sum)" in message
    for message in three_ranks.run(let_through, 100):
        assert "a call before the last few differs between ranks 0, 1 and rank 2" in message


def closed_in_turn(comm):
    part, message = comm.split(0), None
    part.all_reduce(torch.ones(3, 2) if comm.rank == 2 else torch.ones(2, 3))
    for turn in range(3):
        try:
            if turn == comm.rank:
                part.close()
        except commlayer.MismatchError as error:
            message = str(error)
        comm.barrier()
    return message


@pytest.mark.parametrize("backend", LENIENT, indirect=True)
def test_close_compares_with_the_ranks_that_closed_before(three_ranks):
    first, second, third = three_ranks.run(closed_in_turn)
    assert (first, second) == (None, None)
    assert third.startswith("close on rank 2: call #1 differs between ranks:\n  ranks 0, 1: all_reduce(float32[2, 3]")


def profiled(comm):
    t = comm.all_reduce(torch.ones(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            comm.all_reduce(t)
        comm.all_gather(t, async_op=True).wait()
        comm.barrier()
    return {event.key: event.count for event in profile.key_averages() if event.key.startswith("commlayer")}


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_calls_show_in_the_profiler(three_ranks):
    expected = {"commlayer::all_reduce": 2, "commlayer::all_gather": 2, "commlayer::barrier": 1}
    assert three_ranks.run(profiled) == [expected] * 3


def profiled_training(comm):
    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(2, 2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        time.sleep(0.5 * (comm.rank == 1))
        model(torch.ones(2)).sum().backward()
    return max(event.cpu_time_total for event in profile.events() if event.name == "commlayer::all_reduce")


@pytest.mark.parametrize("backend", ["shm"])
def test_ddps_all_reduce_shows_in_the_profiler_until_it_ends(three_ranks):
    assert three_ranks.run(profiled_training)[0] > 100_000


def left_early(comm):
    """Rank 0 has sent its part, and leaves through an exception. Rank 1 is still waiting for rank 2."""
    with contextlib.suppress(KeyError), comm.split(0) as part:
        time.sleep(3 * (comm.rank == 2))
        total = part.reduce(torch.ones(1), dst=1)
        if comm.rank == 0:
            raise KeyError
    return total.item()


def test_a_rank_that_has_done_its_part_is_not_missed():
    assert pool(3, "mpi").run(left_early) == [1, 3, 1]


def through_torch(comm):
    matrix = torch.arange(6.0).view(3, 2)
    torch.distributed.all_reduce(matrix[:, 0])
    with pytest.raises(commlayer.MismatchError, match=r"(?s)float32\[2\].*test_check\.py.*float32\[3\]"):
        torch.distributed.all_reduce(torch.ones(2 + comm.rank // 2))
    return matrix.tolist()


def test_torchs_calls_on_gloo_are_compared_and_take_a_strided_view(checked_ranks):
    assert checked_ranks("gloo").run(through_torch) == [[[0, 1], [6, 3], [12, 5]]] * 3
