"""The contract's promises about time and groups, as functions that every rank runs. Each is a test."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from commlayer.backend import DTYPES
from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError
from commlayer.nn import DistributedDataParallel
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, check_cases, raises, rank_sum, start_case, values
from commlayer.testing.layouts import Placed, on_host, same_bits


def async_calls_keep_their_order(comm: Communicator) -> None:
    """Each call reads what the one before it wrote, on native and on derived routes."""
    size = comm.world_size
    t = torch.full((50_000,), comm.rank + 1.0, dtype=torch.float64, device=comm.device)
    works = [comm.all_reduce(t, op, async_op=True) for op in ("sum", "sum", "avg", "sum", "max", "sum")]
    works.append(comm.all_gather(t[:4:2], async_op=True))
    comm.all_reduce(t)
    total = (rank_sum(comm) + size) * size**3
    assert t.eq(total * size).all(), t
    assert works[-1].wait().tolist() == [total] * 2 * size
    assert all(work.wait() is t for work in reversed(works[:-1]))


def async_calls_progress_unattended(comm: Communicator) -> None:
    for op in ("sum", "max"):
        t = torch.ones(500_000, device=comm.device)
        work = comm.all_reduce(t, op, async_op=True)
        deadline = time.monotonic() + 60
        while not work.is_completed():
            assert time.monotonic() < deadline, "the call did not end without wait()"
            time.sleep(0.005)
        assert work.wait().eq(comm.world_size if op == "sum" else 1).all()


def async_calls_return_while_a_peer_is_late(comm: Communicator) -> None:
    """The last rank begins only once the others have started every kind of small call."""
    if comm.device.type == "cuda":  # Making a case's input waits for the GPU, and so for the calls before it.
        return
    size, store, last = comm.world_size, comm.context.group.store, comm.world_size - 1
    keys = [f"late-peer-{comm.context.monitor.log.count}/{rank}" for rank in range(size)]
    cases = [Case(call, shape=(size, 1), tell_rows=False, async_op=True) for call in (*MOVEMENTS, *REDUCTIONS)]
    cases.append(Case("all_reduce", torch.bfloat16, (1,), "avg", async_op=True))
    check_cases(comm, cases)  # gloo connects at its first call, which blocks.
    deadline = time.monotonic() + 60
    while comm.rank == last and not all(store.add(key, 0) for key in keys[:last]):
        assert time.monotonic() < deadline, "an async call has blocked its caller"
        time.sleep(0.005)
    finishers = [start_case(comm, case) for case in cases]
    store.add(keys[comm.rank], 1)
    for finish in finishers:
        finish()


def point_to_point_overtakes_pending_calls(comm: Communicator) -> None:
    """Rank 1 joins the collective only after a message that rank 0 sends while its own is pending."""
    t, note = torch.ones(4, device=comm.device), torch.zeros(1, device=comm.device)
    if comm.rank == 1:  # NCCL and gloo connect at their first call, which blocks.
        comm.recv(note, 0)
    elif comm.rank == 0 and comm.world_size > 1:
        comm.send(note, 1)
    # CUDA loads a kernel at its first launch, and that waits for a running collective. So launch each one before.
    comm.all_reduce(t, "max")
    five = note + 5
    comm.barrier()
    if comm.rank == 1:
        assert comm.recv(note, 0).item() == 5
    work = comm.all_reduce(t, "max", async_op=True)
    if comm.rank == 0 and comm.world_size > 1:
        assert not work.is_completed()
        comm.send(five, 1)
    assert work.wait().eq(1).all()


def messages_pass_around_a_ring(comm: Communicator) -> None:
    before, after = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
    messages = [(dtype, (3, 2)) for dtype in DTYPES] + [(torch.float32, shape) for shape in ((), (0,), (400_000,))]
    for dtype, shape in messages if comm.world_size > 1 else []:
        mine, theirs = (values(Case("send", dtype), rank, shape) for rank in (comm.rank, before))
        sent = Placed(mine, "transposed", "torch", comm.device)
        received = Placed(torch.zeros_like(mine), "column" if comm.rank else "offset", "torch", comm.device)
        if comm.rank == 0:
            comm.send(sent.array, after)
        assert comm.recv(received.array, before) is received.array
        if comm.rank != 0:
            comm.send(sent.array, after)
        assert same_bits(on_host(received.array), theirs), f"{dtype}{list(shape)}"
        assert received.surroundings_intact()


def a_ring_of_async_messages_never_deadlocks(comm: Communicator) -> None:
    """Every rank sends first, more than a library buffers. The second round finds the ranks connected."""
    before, after = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
    for counts in [(300_000, 0, 1, 300_000)] * 2 if comm.world_size > 1 else []:
        sends = [
            comm.send(torch.full((count,), 10.0 * comm.rank + index, device=comm.device), after, async_op=True)
            for index, count in enumerate(counts)
        ]
        *early, last = (torch.zeros(count, device=comm.device) for count in counts)
        receives = [comm.recv(t, before, async_op=True) for t in early]
        assert comm.recv(last, before).eq(10 * before + 3).all(), "a blocking recv overtook the async ones"
        for index, (work, t) in enumerate(zip(receives, early, strict=True)):
            assert work.wait() is t
            assert t.eq(10 * before + index).all()
        assert [work.wait() for work in sends] == [None] * len(counts)


def sendrecv_rotates_a_ring(comm: Communicator) -> None:
    before, after = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
    t, out = torch.full((300, 1000), float(comm.rank), device=comm.device), torch.zeros(1000, 300, device=comm.device).T
    assert comm.sendrecv(t, after, out, before) is out
    assert out.eq(before).all()
    assert t.eq(comm.rank).all()
    for _ in range(2):
        comm.sendrecv(t, after, t, before)
    assert t.eq((comm.rank - 2) % comm.world_size).all(), "a message was overwritten before it was sent"


def messages_may_outgrow_a_sockets_buffers(comm: Communicator) -> None:
    """Ranks that all send before they receive would wait for each other."""
    size, count = comm.world_size, 10 << 20
    before, after = (comm.rank - 1) % size, (comm.rank + 1) % size
    t = torch.full((count,), float(comm.rank), device=comm.device)
    assert comm.all_to_all(t, [count if rank == after else 0 for rank in range(size)]).eq(before).all()
    assert all(part.eq(rank).all() for rank, part in enumerate(comm.all_gather(t).chunk(size)))


def barrier_holds_until_the_last_rank(comm: Communicator) -> None:
    time.sleep(0.2 if comm.rank == comm.world_size - 1 else 0)
    arrived = time.time()
    comm.barrier()
    left = time.time()
    assert left >= max(comm.all_gather_object(arrived))


def split_orders_by_key_and_counts_roots_within(comm: Communicator) -> None:
    members = [rank for rank in range(comm.world_size) if rank % 2 == comm.rank % 2][::-1]
    part = comm.split(comm.rank % 2, key=-comm.rank)
    assert part is not None
    with part:
        assert (part.rank, part.world_size, part.device) == (members.index(comm.rank), len(members), comm.device)
        assert part.all_gather_object(comm.rank) == members
        assert part.broadcast(torch.tensor(comm.rank, device=comm.device)).item() == members[0]
        pending = comm.all_reduce(torch.tensor(comm.rank, device=comm.device), async_op=True)
        assert pending.wait().item() == rank_sum(comm)
        check_cases(part, [Case(call, root=len(members) - 1) for call in (*MOVEMENTS, *REDUCTIONS)])
        messages_pass_around_a_ring(part)
    with raises(ConfigError, "barrier", "closed"):
        part.barrier()


def split_leaves_ranks_out_and_nests(comm: Communicator) -> None:
    rest = comm.split(None if comm.rank == 0 else 7)
    assert (rest is None) == (comm.rank == 0)
    if rest is not None:
        inner = rest.split(0, key=-rest.rank)  # Rank 0 takes no part in this one.
        assert inner is not None
        assert inner.all_gather_object(comm.rank) == list(range(comm.world_size - 1, 0, -1))
        rest.close()
        with raises(ConfigError, "closed"):
            inner.barrier()
    again = comm.split(0)
    assert again is not None
    with again:
        assert again.all_reduce(torch.tensor(comm.rank, device=comm.device)).item() == rank_sum(comm)


def torch_distributed_is_initialised(comm: Communicator) -> None:
    assert (dist.get_rank(), dist.get_world_size()) == (comm.rank, comm.world_size)
    t = torch.tensor([comm.rank + 1.0], device=comm.device)
    dist.all_reduce(t)
    assert t.item() == rank_sum(comm) + comm.world_size


def data_parallel_averages_gradients(comm: Communicator) -> None:
    part = comm.split(comm.rank % 2, key=-comm.rank)
    assert part is not None
    with part:
        for group in (comm, part):
            ranks = group.all_gather_object(comm.rank)
            layer = torch.nn.Linear(2, 1, bias=False, device=comm.device)
            torch.nn.init.constant_(layer.weight, comm.rank)
            model = DistributedDataParallel(layer, comm=group)
            assert layer.weight.eq(ranks[0]).all(), "the first rank's weights were not broadcast"
            for _ in range(3):  # torch rebuilds its buckets after the first step.
                layer.zero_grad()
                model(torch.full((1, 2), float(comm.rank), device=comm.device)).sum().backward()
                torch.testing.assert_close(layer.weight.grad, torch.full_like(layer.weight, sum(ranks) / len(ranks)))
