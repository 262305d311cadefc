"""A route depends on the size and on the number of ranks, so each is tried on both sides of its limits."""

import itertools
import math
from unittest import mock

import pytest
import torch

from commlayer.core import rows
from commlayer.testing.cases import Case, check_cases
from tests.support.backends import pool

CASES = [
    *itertools.product([torch.float32, torch.bfloat16], ["sum", "avg", "max"]),
    (torch.bool, "sum"),
    (torch.complex64, "sum"),
    (torch.int16, "prod"),
]
FOLDS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "prod": torch.prod}


def reductions_around(comm, nbytes):
    for (dtype, op), extra in itertools.product(CASES, (0, 1)):
        count = nbytes // comm.world_size // dtype.itemsize + extra
        values = torch.randint(5, (comm.world_size, count), generator=torch.Generator().manual_seed(0)) * 3
        expected = FOLDS[op](values.double(), 0).to(dtype)
        t = values[comm.rank].to(comm.device, dtype)
        assert torch.equal(comm.reduce_scatter(t, op).cpu(), expected.tensor_split(comm.world_size)[comm.rank])
        for _ in range(2):  # The second call is a remembered one.
            assert torch.equal(comm.all_reduce(t.clone(), op).cpu(), expected), (dtype, op, count)
        assert torch.equal(comm.all_reduce(t, op, async_op=True).wait().cpu(), expected)


@pytest.mark.parametrize("ranks", [2, 3], indirect=True)
def test_reductions_are_exact_around_each_limit(ranks):
    for nbytes in (2**17, 2**18, 2**21):
        ranks.run(reductions_around, nbytes)


def sum_with_an_infinite_part(comm, count):
    t = torch.full((count,), complex(1 if comm.rank else math.inf, 1), device=comm.device)
    return set(comm.reduce_scatter(t).tolist() + comm.all_reduce(t).tolist())


@pytest.mark.parametrize("ranks", [2, 3], indirect=True)
def test_an_infinity_stays_in_its_part_of_a_complex_number(ranks):
    for count in (1, 16, 40_000):
        assert ranks.run(sum_with_an_infinite_part, count) == [{complex(math.inf, ranks.nprocs)}] * ranks.nprocs


def library_calls(comm, nbytes):
    with torch.profiler.profile() as profile:
        comm.all_reduce(torch.ones(nbytes // 4))
    return [event.name for event in profile.events() if event.name.startswith("gloo:")]


@pytest.mark.parametrize(("nbytes", "call"), [(2**16, "gloo:all_to_all"), (2**16 + 4, "gloo:all_reduce")])
def test_a_small_all_reduce_on_gloo_is_one_exchange(nbytes, call):
    assert pool(2, "gloo").run(library_calls, nbytes) == [[call]] * 2


def large_max(comm):
    t = torch.arange(2.0**23) * (1 - 2 * comm.rank)
    t[comm.rank] = math.nan * (1 - 2 * comm.rank)
    with torch.profiler.profile() as profile:
        comm.all_reduce(t, "max")
    assert t[:2].isnan().all()
    assert torch.equal(t[2:], torch.arange(2.0, 2**23))
    return [event.name for event in profile.events() if event.name.startswith("gloo:")]


def test_a_large_float_max_on_gloo_is_one_all_reduce():
    assert pool(2, "gloo").run(large_max) == [["gloo:all_reduce"]] * 2


def with_counts_sent_one_by_one(comm):
    with mock.patch.object(rows, "_GATHERED_HEADERS", 1):  # As on many ranks.
        check_cases(comm, [Case("all_to_all", shape=(0, 5), rows=(2, 0, 3), tell_rows=False)] * 2)


def test_many_ranks_exchange_their_row_counts_in_an_all_to_all(three_ranks):
    three_ranks.run(with_counts_sent_one_by_one)
