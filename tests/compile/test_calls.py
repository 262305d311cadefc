"""The Communicator's calls in a compiled graph give what they give outside it."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commlayer
from commlayer import ReduceOp
from tests.compile.compiling import COMPILE_SECONDS, HAS_OPS, compiled, on_two_ranks, values
from tests.support.backends import pool


def own_rows(comm):
    return list(range(comm.world_size))


def ring(comm, t):
    if comm.rank == 0:
        comm.send(t, 1)
    return comm.recv(t, 0) if comm.rank == 1 else t


#: Each takes a tensor of 6 rows.
CALLS = {
    "broadcast": lambda comm, t: comm.broadcast(t, comm.world_size - 1),
    "all_reduce": lambda comm, t: comm.all_reduce(t),
    "allreduce": lambda comm, t: comm.allreduce(t, "MAX"),
    "our op": lambda comm, t: comm.all_reduce(t, ReduceOp.AVG),
    "torch's op": lambda comm, t: comm.all_reduce(t, op=dist.ReduceOp.PRODUCT),
    "a view": lambda comm, t: comm.all_reduce(t.T[:, ::2]),
    "reduce": lambda comm, t: comm.reduce(t, 1, "min"),
    "all_gather": lambda comm, t: comm.all_gather(t),
    "all_gather 0-d": lambda comm, t: comm.all_gather(t.sum()),
    "all_gather into": lambda comm, t: comm.all_gather(t[:2].clone(), out=t[: 2 * comm.world_size]),
    "all_gather splits": lambda comm, t: comm.all_gather(t[: comm.rank], splits=own_rows(comm)),
    "all_gather uneven": lambda comm, t: comm.all_gather(t[: comm.rank], uneven=True) * 2,
    "reduce_scatter": lambda comm, t: comm.reduce_scatter(t[:5], "avg"),
    "reduce_scatter splits": lambda comm, t: comm.reduce_scatter(t[: sum(own_rows(comm))], splits=own_rows(comm)),
    "all_to_all": lambda comm, t: comm.all_to_all(t[comm.rank :]),
    "all_to_all known": lambda comm, t: comm.all_to_all(t, recv_splits=[6 // comm.world_size] * comm.world_size),
    "gather": lambda comm, t: comm.gather(t[comm.rank :], 1),
    "scatter": lambda comm, t: comm.scatter(t[:5] if comm.rank == 1 else torch.empty(5, 2, device="meta"), 1),
    "all_reduce_many": lambda comm, t: comm.all_reduce_many(x for x in (t[0], t[1:].long())),
    "broadcast_many": lambda comm, t: comm.broadcast_many([t[0], t[1:]], 1),
    "async": lambda comm, t: comm.all_gather(t, async_op=True).wait(),
    "async, never waited for": lambda comm, t: [comm.all_reduce(t, async_op=True), comm.barrier()][1],
    "send and recv": ring,
    "sendrecv": lambda comm, t: comm.sendrecv(
        t, (comm.rank + 1) % comm.world_size, t * 0, (comm.rank - 1) % comm.world_size
    ),
    "the current one": lambda _, t: commlayer.current().all_reduce(t),
}


def same_as_eager(comm, name):
    t, twin = values(comm, 6, 2), values(comm, 6, 2)
    torch.testing.assert_close(compiled(CALLS[name])(comm, t), CALLS[name](comm, twin))
    torch.testing.assert_close(t, twin)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_compiles_whole_and_gives_the_eager_result(name):
    pool(3, "shm").run(same_as_eager, name)


def unused_and_independent(comm, a, b):
    late = (a @ a).sin()
    comm.all_gather(b[:1])
    first = comm.all_reduce(late)
    second = comm.all_reduce(b + 1, "max")
    again = comm.all_reduce(b + 1, "max")
    comm.reduce_scatter(a)
    return second + again, first


def meets_eager_ranks(comm, compiler):
    a, b = values(comm, 4, 4), values(comm, 4, 4) * 2
    function = compiled(unused_and_independent, compiler) if comm.rank == 0 else unused_and_independent
    torch.testing.assert_close(function(comm, a, b), unused_and_independent(comm, a, b))
    comm.barrier()  # It compares the ranks' calls.


@on_two_ranks
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.matrix)])
def test_no_call_is_dropped_merged_or_moved_so_a_compiled_rank_meets_eager_ones(ranks, compiler):
    ranks.run(meets_eager_ranks, compiler, deadline=COMPILE_SECONDS)


def gathers_in_vain(comm):
    def gather(t):
        comm.all_gather(t)

    (compiled(gather) if comm.rank == 0 else gather)(torch.ones(1))
    comm.barrier()


def test_a_graph_with_nothing_but_a_call_whose_result_is_unused_still_makes_it():
    pool(3, "shm").run(gathers_in_vain)


def follows_arguments(comm):
    def step(on, t, op, src):
        return on.broadcast(on.all_gather(on.reduce_scatter(t, op)), src)

    function = compiled(step)
    with comm.split(0, -comm.rank) as reverse:
        for on, rows, op, src in [
            (comm, 6, dist.ReduceOp.SUM, 0),
            (comm, 6, dist.ReduceOp.MAX, 0),
            (comm, 9, "min", 1),
            (comm, 12, "min", 2),
            (reverse, 12, "min", 2),
            (comm, 6, commlayer.ReduceOp.SUM, 0),
            (comm, 6, commlayer.ReduceOp.MAX, 0),
        ]:
            t = values(comm, rows, 2)
            torch.testing.assert_close(function(on, t, op, src), step(on, t, op, src))
    with pytest.raises(commlayer.CommError, match="closed"):
        function(reverse, t, "min", 2)


def test_a_graph_follows_its_communicator_op_root_and_size():
    pool(3, "shm").run(follows_arguments)


def hides_from_autograd(comm):
    def loss(comm, x):
        return (comm.all_reduce(x * 2) * comm.all_gather(x)[:3]).sum()

    x = values(comm, 3).requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(compiled(loss)(comm, x), x), torch.autograd.grad(loss(comm, x), x))


def test_autograd_does_not_see_a_call_in_a_graph_either():
    pool(3, "shm").run(hides_from_autograd)


def breaks_the_graph(comm):
    def step(comm, t, pending):
        names = comm.all_gather_object(f"rank {comm.rank}")
        counts = comm.all_reduce(np.ones(2))
        rows = comm.all_gather(t[: comm.rank] + 1, splits=torch.arange(comm.world_size))
        return len(names) * pending.wait() + counts.sum().item(), comm.all_gather(rows, uneven=True)

    t = values(comm, 3)
    results = [each(comm, t, comm.all_gather(t, async_op=True)) for each in (compiled(step, fullgraph=False), step)]
    torch.testing.assert_close(*results)


def test_what_no_graph_can_hold_runs_between_two():
    pool(3, "shm").run(breaks_the_graph)


WRONG = {
    "op 'median' is not known": lambda comm, t: comm.all_reduce(t, "median"),
    "src is 7, but": lambda comm, t: comm.broadcast(t, 7),
    "Give 3 row counts": lambda comm, t: comm.reduce_scatter(t, splits=[6]),
    "out has shape": lambda comm, t: comm.all_gather(t, out=t.clone()),
}


def swaps_between_graphs(comm):
    def step(t):
        sending = comm.send(t * 2, 1 - comm.rank, async_op=True)
        theirs = comm.recv(torch.empty_like(t), 1 - comm.rank, async_op=True).wait()
        sending.wait()
        return theirs + comm.all_reduce(0.5)

    return compiled(step, fullgraph=False)(torch.full((100_000,), comm.rank + 1.0)).unique().tolist()


def test_async_messages_and_scalars_run_between_two_graphs():
    assert pool(2, "shm").run(swaps_between_graphs, deadline=COMPILE_SECONDS) == [[5], [3]]


def refuses(comm, message):
    with pytest.raises(Exception, match=message):
        compiled(WRONG[message])(comm, torch.ones(6))
    comm.barrier()


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_gets_the_eager_error(message):
    pool(3, "shm").run(refuses, message)


def whole_graph(comm):
    function = compiled(lambda t: comm.all_reduce(t + 1), fullgraph=True)
    if HAS_OPS:
        assert function(torch.zeros(())) == 3
    else:
        with pytest.raises(Exception, match=r"torch.2.13"):
            function(torch.zeros(()))


def test_a_whole_graph_needs_a_recent_torch_and_says_so():
    pool(3, "shm").run(whole_graph)


def torch_calls(comm, fullgraph):
    def step(t):
        dist.all_reduce(t := t + 1)
        dist.all_gather(parts := [torch.empty_like(t) for _ in range(2)], t * dist.get_rank())
        if not fullgraph:
            dist.broadcast(t, 1, async_op=True).wait()
            dist.barrier()
        return torch.cat([t, *parts])

    t = values(comm, 3)
    torch.testing.assert_close(compiled(step, fullgraph=fullgraph)(t), step(t))


@on_two_ranks
@pytest.mark.parametrize("fullgraph", [False, True][: 1 + HAS_OPS])
def test_torchs_own_calls_compile_over_the_bridge(ranks, fullgraph):
    ranks.run(torch_calls, fullgraph)
