"""What MPI is handed for CUDA tensors and CuPy arrays: real MPI, on simulated GPUs."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

import commlayer
from commlayer_mpi import Mpi, library
from tests.gpu.jobs import gpu_pool

pytestmark = pytest.mark.simulated

CALLS = {
    "all_reduce": lambda inputs, rank: sum(inputs),
    "broadcast": lambda inputs, rank: inputs[0],
    "reduce": lambda inputs, rank: inputs[rank] if rank else sum(inputs),
    "all_gather": lambda inputs, rank: np.concatenate(inputs),
    "reduce_scatter": lambda inputs, rank: np.split(sum(inputs), 2)[rank],
    "all_to_all": lambda inputs, rank: np.concatenate([np.split(each, 2)[rank] for each in inputs]),
    "scatter": lambda inputs, rank: np.split(inputs[0], 2)[rank],
}


@pytest.fixture
def pool():
    return gpu_pool("mpi")


class Recorder:
    """Notes the kind of memory of every buffer that goes to an mpi4py communicator."""

    def __init__(self, comm):
        self.comm, self.kinds = comm, set()

    def __getattr__(self, name):
        def call(*arguments):
            from simulated_gpu import memory

            buffers = [spec[0] for spec in arguments if isinstance(spec, tuple) and len(spec[0])]
            self.kinds.update(memory.kind_of(buffer.address) for buffer in buffers)
            return getattr(self.comm, name)(*arguments)

        return call


@contextlib.contextmanager
def with_recorded_mpi(world, *, reports, setting=None):
    group = dataclasses.replace(world.context.group, options={"cuda_aware": setting})
    with mock.patch.object(library, "reports_cuda_support", return_value=reports):
        adapter = Mpi(group)
    adapter._comm = recorder = Recorder(adapter._comm)
    with commlayer.Communicator(adapter, "mpi") as comm:
        yield comm, recorder.kinds


def still_being_produced(values, kind, layout):
    """Return a device array whose values are yet to be written by its library's current stream."""
    import cupy

    memory = torch.from_numpy(np.full((len(values), 2), -1, values.dtype)).cuda()
    t = memory.view(-1)[: len(values)] if layout == "dense" else memory[:, 0]
    source = torch.from_numpy(values[:: -1 if layout == "reversed" else 1].copy()).cuda()
    with cupy.on_own_stream() if kind == "cupy" else contextlib.nullcontext():
        t.copy_(source)
        source.record_stream(torch.cuda.current_stream())
    return t if kind == "torch" else cupy.ndarray(t)[::-1] if layout == "reversed" else cupy.ndarray(t)


def every_call(world, aware, kind, layout, async_op):
    with with_recorded_mpi(world, reports=aware) as (comm, kinds), torch.cuda.stream(torch.cuda.Stream()):
        for dtype in (np.float32, np.int16):  # A native reduction, and a derived one.
            inputs = [np.arange(6, dtype=dtype) + 10 * rank for rank in range(2)]
            for call, expected in CALLS.items():
                array = still_being_produced(inputs[comm.rank], kind, layout)
                result = getattr(comm, call)(array, async_op=async_op)
                result = result.wait() if async_op else result
                assert type(result) is type(array)
                actual = result.get() if kind == "cupy" else result.cpu().numpy()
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
    with with_recorded_mpi(world, reports=reports, setting=setting) as (comm, kinds):
        t = torch.ones(4, device=comm.device)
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
