"""Calls are ordered with the streams around them, and keep their memory for as long as they need it, and no longer."""

import gc
import time

import pytest
import torch
import torch.distributed as dist

import commlayer.horovod as hvd
from commlayer.core.streams import Lane
from tests.gpu import stream_programs
from tests.gpu.jobs import HAS_CUPY, gpu_pool

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("program", stream_programs.ON_TORCH + (stream_programs.ON_CUPY if HAS_CUPY else ()))
def test_a_program_gets_the_right_values(on_gpus, program):
    for _ in range(4):
        assert on_gpus.run(stream_programs.on_a_side_stream, program) == [True, True]


def distinct_streams_of_lanes(comm):
    def stream_of(lane):
        return lane.enqueue(comm.device, torch.cuda.current_stream, ())[0]

    stream_of(first := Lane())
    lanes = [first]
    for _ in range(33):
        for _ in range(31):  # Short-lived lanes bring torch's pool round to the same stream.
            stream_of(Lane())
        stream_of(lane := Lane())
        lanes.append(lane)
    return len(set(map(stream_of, lanes)))


def test_lanes_share_no_stream_however_many_came_before(nccl):
    assert nccl.run(distinct_streams_of_lanes) == [34, 34]


def test_closing_waits_for_the_enqueued_calls(nccl):
    assert nccl.run(stream_programs.closing) == [True, True]


def memory_left_by_calls(comm):
    def calls(sizes):
        for size in sizes:
            t = torch.ones(size, device=comm.device)
            comm.all_reduce(t * 2, "max", async_op=True).wait()
            comm.all_gather(t[comm.rank :], uneven=True, async_op=True).wait()
            comm.all_reduce(t * 2, async_op=True)
            dist.all_reduce(t, async_op=True).wait()
            comm.sendrecv(t, 1 - comm.rank, t, 1 - comm.rank)
        comm.barrier()

    calls([1000])
    gc.collect()
    gc.disable()
    before = torch.cuda.memory_allocated()
    calls(range(5000, 5010))
    gc.enable()
    return torch.cuda.memory_allocated() - before


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_finished_calls_keep_no_memory(backend):
    assert all(growth <= 20_480 for growth in gpu_pool(backend).run(memory_left_by_calls))


def synchronises_before_the_peer_has_come(comm):
    """Rank 1 makes its call only once rank 0 has synchronised."""
    hvd.init()
    hvd.allreduce(t := torch.ones(4, device=comm.device))
    store = comm.context.group.store
    if comm.rank == 1:
        store.get("synchronised")
    handle = hvd.allreduce_async(t, name="late")
    time.sleep(0.2)
    torch.cuda.synchronize()
    store.set("synchronised", "")
    return hvd.synchronize(handle).tolist()


def test_an_unmatched_call_of_horovods_interface_launches_nothing_on_nccl(nccl):
    assert nccl.run(synchronises_before_the_peer_has_come, deadline=30) == [[1] * 4] * 2
