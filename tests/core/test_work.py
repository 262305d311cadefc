"""An async call keeps its tensors' memory until it has ended, and no longer."""

import time
import weakref

import pytest
import torch

from commlayer.core import work as work_module
from tests.support.backends import pool


def given_other_data_meanwhile(comm):
    p = torch.nn.Parameter(torch.ones(1 << 18))
    total = p.data
    time.sleep(0.2 * comm.rank)
    work = comm.all_reduce(p, async_op=True)
    gathered = comm.all_gather(p, async_op=True)
    p.data = torch.zeros(1)
    work.wait()
    return total.unique().tolist(), gathered.wait().unique().tolist(), p.tolist()


def test_an_async_call_uses_the_memory_that_its_tensor_had_at_the_call(backend):
    assert pool(2, backend).run(given_other_data_meanwhile) == [([2], [2], [0])] * 2


def waited_for_while_the_thread_runs_it(comm):
    t = torch.ones(4)
    time.sleep(0.2 * comm.rank)
    work, alive = comm.all_reduce(t, async_op=True), weakref.ref(t)
    time.sleep(0.05)
    work.wait()
    del t, work
    deadline = time.monotonic() + 5
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return alive() is None


def test_a_finished_call_keeps_no_tensor(backend):
    assert pool(2, backend).run(waited_for_while_the_thread_runs_it) == [True] * 2


def test_the_queue_keeps_running_when_a_poll_expires_before_it_begins(monkeypatch):
    """A busy host does that to the real interval, by preempting the queue's thread."""
    monkeypatch.setattr(work_module, "_POLL_SECONDS", 1e-9)
    queue = work_module.WorkQueue()
    for _ in range(5000):
        queue.submit(int, (), []).wait()
        time.sleep(1e-5)
        assert queue.submit(int, (), []).join(10)
    queue.stop()


def gives_up_with_a_receive_pending(comm):
    part = comm.split(0)
    work = part.recv(torch.zeros(1), 1 - comm.rank, async_op=True)
    time.sleep(0.2)
    if comm.rank == 0:
        part.context.close(wait=False)
    has_ended = work.is_completed()
    comm.barrier()
    part.context.close(wait=False)
    return has_ended


@pytest.mark.parametrize("name", ["gloo", "shm"])
def test_an_error_ends_a_pending_message(name):
    """Otherwise its thread could leave the library while Python exits, which aborts the process."""
    assert pool(2, name).run(gives_up_with_a_receive_pending)[0]
