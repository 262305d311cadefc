"""What MPI is handed for CUDA tensors and CuPy arrays: real MPI, on host-backed device memory."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

import commlayer
from commlayer.testing import RankPool
from commlayer_mpi import Mpi, library
from tests.support import fake_cuda

CALLS = {
    "all_reduce": lambda inputs, rank: sum(inputs),
    "broadcast": lambda inputs, rank: inputs[0],
    "reduce": lambda inputs, rank: inputs[rank] if rank else sum(inputs),
    "all_gather": lambda inputs, rank: np.concatenate(inputs),
    "reduce_scatter": lambda inputs, rank: np.split(sum(inputs), 2)[rank],
    "all_to_all": lambda inputs, rank: np.concatenate([np.split(each, 2)[rank] for each in inputs]),
    "scatter": lambda inputs, rank: np.split(inputs[0], 2)[rank],
}


@pytest.fixture(scope="module")
def pool():
    with RankPool(2, backend="mpi", device="cpu") as ranks:
        yield ranks


class Recorder:
    """Notes the kind of memory of every buffer that goes to an mpi4py communicator."""

    def __init__(self, comm):
        self.comm, self.kinds = comm, set()

    def __getattr__(self, name):
        def call(*arguments):
            buffers = [spec[0] for spec in arguments if isinstance(spec, tuple) and len(spec[0])]
            self.kinds.update(fake_cuda.kind_of(buffer.address) for buffer in buffers)
            return getattr(self.comm, name)(*arguments)

        return call


@contextlib.contextmanager
def on_fake_gpu(world, *, reports, setting=None):
    fake_cuda.install()
    group = dataclasses.replace(world.context.group, device=fake_cuda.DEVICE, options={"cuda_aware": setting})
    with mock.patch.object(library, "reports_cuda_support", return_value=reports):
        adapter = Mpi(group)
    adapter._comm = recorder = Recorder(adapter._comm)
    with commlayer.Communicator(adapter, "mpi") as comm:
        yield comm, recorder.kinds


def still_being_produced(values, kind, layout):
    """Return a device array whose values are yet to be written by its library's current stream."""
    memory = np.full((len(values), 2), -1, values.dtype)
    host = {"dense": memory.reshape(-1)[: len(values)], "column": memory[:, 0], "reversed": memory[::-1, 0]}[layout]
    stream = fake_cuda.cupy_stream if kind == "cupy" else fake_cuda.current_stream()
    stream.later(lambda: np.copyto(host, values))
    return fake_cuda.CupyArray(host) if kind == "cupy" else fake_cuda.on_device(torch.from_numpy(host))


def every_call(world, aware, kind, layout, async_op):
    with on_fake_gpu(world, reports=aware) as (comm, kinds), fake_cuda.use_stream(fake_cuda.Stream()):
        for dtype in (np.float32, np.int16):  # A native reduction, and a derived one.
            inputs = [np.arange(6, dtype=dtype) + 10 * rank for rank in range(2)]
            for call, expected in CALLS.items():
                array = still_being_produced(inputs[comm.rank], kind, layout)
                result = getattr(comm, call)(array, async_op=async_op)
                result = result.wait() if async_op else result
                fake_cuda.current_stream().synchronize()
                assert type(result) is type(array)
                actual = result.host if kind == "cupy" else fake_cuda.peek(result).numpy()
                np.testing.assert_array_equal(actual, expected(inputs, comm.rank), err_msg=f"{call} of {dtype}")
    return kinds


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("torch", "dense"), ("torch", "column"), ("cupy", "dense"), ("cupy", "column"), ("cupy", "reversed")],
)
@pytest.mark.parametrize("aware", [False, True], ids=["staged", "cuda-aware"])
def test_mpi_waits_for_the_producer_and_gets_memory_that_it_can_take(pool, aware, kind, layout, async_op):
    for kinds in pool.run(every_call, aware, kind, layout, async_op):
        assert kinds - {"host"} == {"device" if aware else "pinned"}


def passes_device_memory(world, reports, setting):
    with on_fake_gpu(world, reports=reports, setting=setting) as (comm, kinds):
        t = fake_cuda.on_device(torch.ones(4))
        if comm.rank == 0:
            comm.send(t, 1)
        else:
            comm.recv(t, 0)
        return kinds == {"device"}


@pytest.mark.parametrize(
    ("reports", "setting", "direct"),
    [(True, None, True), (False, None, False), (None, None, False), (None, True, True), (True, False, False)],
)
def test_doubt_about_cuda_support_means_staging(pool, reports, setting, direct):
    assert pool.run(passes_device_memory, reports, setting) == [direct] * 2


def force_cuda_aware(world):
    from mpi4py import MPI

    if library.reports_cuda_support(MPI) is not False:
        return None
    with pytest.raises(commlayer.ConfigError, match="cuda_aware") as raised:
        Mpi(dataclasses.replace(world.context.group, options={"cuda_aware": True}))
    return str(raised.value)


def test_the_setting_cannot_overrule_an_mpi_that_says_no(pool):
    message = pool.run(force_cuda_aware)[0]
    if message is None:
        pytest.skip("this MPI does not deny CUDA support")
    assert "cannot take device memory" in message
