"""The ``check`` setting."""

import pytest
import torch

import commlayer
from tests.backends import pool

#: name: (a call that differs by rank, what the error shows of rank 0, and of rank 1)
MISMATCHES = {
    "shape": (lambda comm: comm.all_reduce(torch.ones(2 + comm.rank)), "float32[2]", "float32[3]"),
    "dtype": (lambda comm: comm.all_gather(torch.ones(2).int() if comm.rank else torch.ones(2)), "float32", "int32"),
    "op": (lambda comm: comm.all_reduce(torch.ones(2), ["sum", "max"][comm.rank]), "sum", "max"),
    "root": (lambda comm: comm.broadcast(torch.ones(2), comm.rank), "rank 0)", "rank 1)"),
    "call": (lambda comm: comm.barrier() if comm.rank else comm.all_reduce(torch.ones(2)), "all_reduce", "barrier"),
    "async": (lambda comm: comm.all_reduce(torch.ones(2 + comm.rank), async_op=True).wait(), "[2]", "[3]"),
    "many": (lambda comm: comm.all_reduce_many([torch.ones(1), torch.ones(2 + comm.rank)]), "[2]", "[3]"),
}


@pytest.fixture
def checking():
    return pool(2, "mpi", check=True)


def mismatch(comm, name):
    comm.all_reduce(torch.ones(2))  # An earlier, equal call must not open a way around the check.
    with pytest.raises(commlayer.MismatchError) as raised:
        MISMATCHES[name][0](comm)
    assert comm.all_reduce(torch.ones(())).item() == 2
    return str(raised.value)


@pytest.mark.parametrize("name", MISMATCHES)
def test_every_rank_sees_each_ranks_call_and_line_and_can_go_on(checking, name):
    first, second = checking.run(mismatch, name)
    assert first == second
    for line, shown in zip(first.splitlines()[1:3], MISMATCHES[name][1:], strict=True):
        assert shown in line
        assert "test_check.py:" in line


def wrong_recv_splits(comm):
    with pytest.raises(commlayer.MismatchError) as raised:
        comm.all_to_all(torch.ones(2), recv_splits=[3, 1] if comm.rank else [1, 1])
    return str(raised.value)


def test_recv_splits_are_compared_with_what_is_sent(checking):
    assert all("rank 1 passed recv_splits [3, 1]" in message for message in checking.run(wrong_recv_splits))
