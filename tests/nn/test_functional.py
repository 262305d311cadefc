"""Each collective gives the gradient of the sum of all ranks' losses."""

import pytest
import torch

import commlayer
from commlayer.nn import functional

ROWS = [2, 0, 3]


def sent(rank, size):
    return [ROWS[(rank + peer) % size] for peer in range(size)]


#: name: (a rank's input shape, the collective, all ranks' results from all ranks' inputs)
CASES = {
    "all_reduce": (lambda r, n: (2, 3), lambda x, r, n: functional.all_reduce(x), lambda xs, n: [sum(xs)] * n),
    "all_reduce avg": (
        lambda r, n: (),
        lambda x, r, n: functional.all_reduce(x, "avg"),
        lambda xs, n: [sum(xs) / n] * n,
    ),
    "all_gather": (lambda r, n: (2, 3), lambda x, r, n: functional.all_gather(x), lambda xs, n: [torch.cat(xs)] * n),
    "all_gather 0-d": (lambda r, n: (), lambda x, r, n: functional.all_gather(x), lambda xs, n: [torch.stack(xs)] * n),
    "all_gather uneven": (
        lambda r, n: (ROWS[r], 2),
        lambda x, r, n: functional.all_gather(x, uneven=True),
        lambda xs, n: [torch.cat(xs)] * n,
    ),
    "reduce_scatter": (
        lambda r, n: (5, 2),
        lambda x, r, n: functional.reduce_scatter(x),
        lambda xs, n: sum(xs).tensor_split(n),
    ),
    "reduce_scatter avg": (
        lambda r, n: (sum(ROWS[:n]), 2),
        lambda x, r, n: functional.reduce_scatter(x, "avg", splits=ROWS[:n]),
        lambda xs, n: (sum(xs) / n).split(ROWS[:n]),
    ),
    "broadcast": (lambda r, n: (3,), lambda x, r, n: functional.broadcast(x, n - 1), lambda xs, n: [xs[-1]] * n),
    "all_to_all": (
        lambda r, n: (sum(ROWS[:n]), 2),
        lambda x, r, n: functional.all_to_all(x, sent(r, n)),
        lambda xs, n: [torch.cat([x.split(sent(src, n))[dst] for src, x in enumerate(xs)]) for dst in range(n)],
    ),
}


def make_input(name, rank, size):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(CASES[name][0](rank, size), generator=generator, dtype=torch.float64, requires_grad=True)


def derivatives(inputs, results, ranks):
    """Return the gradient of a loss that differs by rank, and the gradient of that gradient's squared norm."""
    zero = sum((x**2).sum() * 0 for x in inputs)
    loss = zero + sum((result * (rank + 1)).sin().sum() for result, rank in zip(results, ranks, strict=True))
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return [g.detach() for g in first], torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


def on_rank(comm, name):
    x = make_input(name, comm.rank, comm.world_size)
    result = CASES[name][1](x, comm.rank, comm.world_size)
    assert torch.equal(x, make_input(name, comm.rank, comm.world_size))
    (first,), (second,) = derivatives([x], [result], [comm.rank])
    return result.detach(), first, second


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives(ranks, name):
    inputs = [make_input(name, rank, ranks.nprocs) for rank in range(ranks.nprocs)]
    results = CASES[name][2](inputs, ranks.nprocs)
    expected = zip(results, *derivatives(inputs, results, range(ranks.nprocs)), strict=True)
    torch.testing.assert_close(ranks.run(on_rank, name), list(expected), rtol=0, atol=1e-10)


def broadcast_into_placeholders(comm):
    t = torch.ones(2, requires_grad=True) if comm.rank == 0 else torch.empty(2)
    (functional.broadcast(t) * (comm.rank + 1)).sum().backward()
    assert not functional.broadcast(torch.ones(2)).requires_grad
    return t.grad


def test_placeholders_join_the_backward_pass_of_a_broadcast(three_ranks):
    assert three_ranks.run(broadcast_into_placeholders)[0].tolist() == [6, 6]


def reduce_with_max(comm):
    t = torch.full((3,), float(comm.rank), requires_grad=True)
    for collective in (functional.all_reduce, functional.reduce_scatter):
        with pytest.raises(ValueError, match="max has no gradient"):
            collective(t, "max")
    return functional.all_reduce(t.detach(), "max").tolist()


def test_an_op_without_a_derivative_is_refused_unless_detached(three_ranks):
    assert three_ranks.run(reduce_with_max) == [[2, 2, 2]] * 3


def within_a_subgroup(comm):
    with comm.split(comm.rank % 2) as part:
        t = torch.tensor([comm.rank + 1.0], requires_grad=True)
        functional.all_gather(t, comm=part).prod().backward()
        return t.grad.item()


def test_comm_chooses_the_group(three_ranks):
    assert three_ranks.run(within_a_subgroup) == [6, 1, 2]


PLACEHOLDER_CASES = {
    "all_gather uneven": (0, lambda x: functional.all_gather(x, uneven=True)),
    "all_gather splits": (0, lambda x: functional.all_gather(x, splits=[3, 0, 0])),
    "all_gather": (3, functional.all_gather),
    "all_reduce": (3, functional.all_reduce),
    "reduce_scatter": (3, functional.reduce_scatter),
    "all_to_all": (0, functional.all_to_all),
    "all_to_all recv_splits": (0, lambda x: functional.all_to_all(x, recv_splits=[1, 0, 0])),
}


def gradient_beside_placeholders(comm, name):
    rows, collective = PLACEHOLDER_CASES[name]
    x = torch.ones(3, 2, requires_grad=True) if comm.rank == 0 else torch.zeros(rows, 2)
    (collective(x) * torch.tensor(comm.rank + 1.0, requires_grad=True)).sum().backward()
    assert not collective(x.detach()).requires_grad
    with torch.set_grad_enabled(comm.rank == 1):
        collective(x.detach())
    comm.barrier()
    return x.grad


@pytest.mark.parametrize("name", PLACEHOLDER_CASES)
def test_ranks_with_a_plain_placeholder_join_the_backward_pass(three_ranks, name):
    expected = [[6, 6]] * 3 if name.startswith(("all_gather", "all_reduce")) else [[1, 1], [2, 2], [3, 3]]
    assert three_ranks.run(gradient_beside_placeholders, name, deadline=30)[0].tolist() == expected


def with_rows_that_differ(comm):
    for collective in (lambda x: functional.all_gather(x, uneven=True), functional.all_to_all):
        with pytest.raises(commlayer.MismatchError, match=r"float16 on rank 0 and 1 x torch.bfloat16 on rank 1"):
            collective(torch.ones(comm.rank + 1, dtype=torch.bfloat16 if comm.rank else torch.float16))
        with pytest.raises(commlayer.MismatchError, match=r"2 x torch.float32 on rank 0 and 3 x"):
            collective(torch.ones(3, 2 + comm.rank))
    comm.barrier()


def test_rows_of_another_dtype_or_width_are_refused_on_all_ranks(three_ranks):
    three_ranks.run(with_rows_that_differ, deadline=30)
