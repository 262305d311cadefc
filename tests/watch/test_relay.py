"""A rank that takes over a peer's diagnosis gives the whole report."""

from datetime import timedelta

import pytest
import torch

import commlayer
from tests.support.backends import pool


def wait_for(comm, key):
    """Wait without a call, which a report would name."""
    comm.context.group.store.wait([key])


def time_out_one_by_one(world):
    """Rank 1 makes the call once rank 0 has timed out in it. Rank 2 never does, and moves on in between."""
    context = world.context.duplicate("one by one", timedelta(seconds=1))
    with commlayer.Communicator.over(context) as comm:
        world.barrier()
        if comm.rank == 2:
            wait_for(world, "rank 0 has timed out")  # The first place.
            world.context.group.store.set("rank 2 has moved on", "")
            wait_for(world, "rank 1 has timed out")
            return None
        if comm.rank == 1:
            wait_for(world, "rank 2 has moved on")
        with pytest.raises(commlayer.CommTimeoutError) as raised:
            comm.all_reduce(torch.ones(3))
        world.context.group.store.set(f"rank {comm.rank} has timed out", "")
        return str(raised.value).partition("): ")[2], str(context.monitor.snapshot())


def test_both_ranks_show_where_the_late_one_was_and_neither_publishes_that():
    (first, first_state), (second, second_state), _ = pool(3, "shm").run(time_out_one_by_one)
    assert "ranks 1, 2 never arrived" in first
    assert "Stack of rank 2" in first
    assert "The first place" in first
    assert second == first
    assert "The first place" not in first_state + second_state
