"""A contiguous tensor of a native dtype reaches the library as it lies."""

import threading

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from commlayer.testing.layouts import as_kind

NO_COPY = ("lift_fresh.default", "resize_.default")  # Horovod resizes out to the size that it already has.


class Operations(TorchDispatchMode):
    """Lists torch's operations other than views. Those on other threads are the library's own."""

    def __init__(self):
        super().__init__()
        self.seen, self.thread = [], threading.get_ident()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if threading.get_ident() == self.thread and not func.is_view and func.__name__ not in NO_COPY:
            self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def operations_in_native_calls(comm):
    whole, share = torch.ones(comm.world_size * 4, 1000), torch.ones(4, 1000)
    calls = [
        lambda whole, share: comm.all_reduce(whole),
        lambda whole, share: comm.all_reduce(whole, async_op=True).wait(),
        lambda whole, share: comm.broadcast(whole, 1),
        lambda whole, share: comm.all_gather(share, out=whole),
    ]
    if comm.context.adapter.defines("reduce_scatter"):
        calls.append(lambda whole, share: comm.reduce_scatter(whole, out=share))
    seen = []
    for kind in ("torch", "torch", "numpy"):  # A first call, a repeated one, and another kind of array.
        for call in calls:
            arrays = as_kind(whole, kind), as_kind(share, kind)
            with Operations() as operations:
                call(*arrays)
            seen += operations.seen
    with Operations() as inside_the_library:  # gloo's all_gather allocates a buffer of its own.
        pending = comm.context.adapter.all_gather(whole.view(-1), share.view(-1))
        assert pending is None or pending.wait()
    return seen, inside_the_library.seen * 3


def test_native_calls_allocate_and_copy_nothing(three_ranks):
    for ours, the_librarys_own in three_ranks.run(operations_in_native_calls):
        assert ours == the_librarys_own


def repeat_with_a_twist(comm):
    """Each second call agrees with the first in dtype and shape, and must not take its remembered route."""
    size, total = comm.world_size, sum(range(comm.world_size))
    comm.all_reduce(torch.ones(2, 2))
    matrix = torch.full((2, 4), float(comm.rank))
    comm.all_reduce(matrix[:, :2])
    assert matrix.tolist() == [[total, total, comm.rank, comm.rank]] * 2

    comm.all_gather(torch.ones(1))
    assert comm.all_gather(torch.tensor([-1j * comm.rank]).conj().imag).tolist() == list(range(size))

    comm.all_gather(torch.ones(1, dtype=torch.complex64))
    assert comm.all_gather(torch.tensor([1j]).conj()).tolist() == [-1j] * size

    out = torch.empty(size)
    comm.all_gather(torch.ones(1), out=out)
    out[0] = comm.rank
    assert comm.all_gather(out[:1], out=out).tolist() == list(range(size))

    t = torch.ones(3)
    comm.all_reduce(t)
    pending = comm.all_reduce(t, "avg", async_op=True)
    assert comm.all_reduce(t).tolist() == [size**2] * 3
    assert pending.is_completed()

    first, second = (comm.all_gather(torch.tensor([float(value)])) for value in (1, 2))
    return np.array([first.tolist(), second.tolist()])


def test_a_repeated_call_is_told_from_its_look_alikes(three_ranks):
    for results in three_ranks.run(repeat_with_a_twist):
        assert results.tolist() == [[1, 1, 1], [2, 2, 2]]
