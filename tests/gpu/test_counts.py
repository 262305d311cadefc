"""What each case of benchmarks/gpu_calls.py asks of the GPU: library calls, kernels and waits of the host."""

from unittest import mock

import pytest
import torch

from commlayer import nn
from commlayer.core import context, staging
from commlayer.core.settings import ALGORITHMS
from commlayer.nn.algorithms.quantised import Blocks, ByteGrad
from tests.gpu.jobs import gpu_pool, run_on_gpus
from tests.support.programs import ROOT

pytestmark = pytest.mark.simulated


def recorded(function):
    """Record a second run, since the first one connects and fills the caches."""
    from simulated_gpu import streams

    function()
    torch.cuda.synchronize()
    with streams.log.recording() as found:
        function()
    torch.cuda.synchronize()
    return dict(found)


def one_call(comm, dtype, count, op, async_op):
    t = torch.ones(count, dtype=dtype, device=comm.device)
    with mock.patch.object(context.Context, "_call_with_operands", side_effect=AssertionError("not the cached path")):
        return recorded(lambda: comm.all_reduce(t, op, async_op=True).wait() if async_op else comm.all_reduce(t, op))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("dtype", "count", "op", "call", "kernels"),
    [
        (torch.float32, 1024, "sum", "all_reduce", []),
        (torch.float32, 1024, "max", "all_gather", ["amax"]),
        (torch.float32, 40_000, "max", "all_reduce", ["order_bits"] * 2),
        (torch.bfloat16, 80_000, "min", "all_reduce", ["order_bits"] * 2),
        (torch.bfloat16, 2048, "avg", "all_reduce", ["copy_"] * 2),
    ],
)
def test_a_reduction_on_nccl_is_one_library_call_and_no_wait(nccl, dtype, count, op, call, kernels, async_op):
    expected = {"library calls": [call]} | ({"kernels": kernels} if kernels else {})
    assert nccl.run(one_call, dtype, count, op, async_op) == [expected] * 2


def every_call_with_known_sizes(comm):
    t, peer = torch.ones(4, 6, device=comm.device), 1 - comm.rank

    def calls():
        for x in (t, t.T, t.short(), t.bool()):
            comm.broadcast(x, 1), comm.reduce(x, 1, "max"), comm.scatter(x), comm.all_gather(x, splits=[len(x)] * 2)
            comm.all_to_all(x, recv_splits=[len(x) // 2] * 2, async_op=True).wait()
            comm.reduce_scatter(x, splits=[1, len(x) - 1]), comm.all_reduce_many([x, t], async_op=True).wait()
            comm.sendrecv(x, peer, x, peer)

    return recorded(calls)


def test_on_nccl_no_call_with_known_sizes_waits_or_leaves_the_callers_thread(nccl):
    assert [set(found) for found in nccl.run(every_call_with_known_sizes)] == [{"library calls", "kernels"}] * 2


def over_the_bridge(comm):
    from commlayer.bridge import BridgeGroup

    with comm.split(0) as part:
        group, t = BridgeGroup(part), torch.ones(4, device=comm.device)
        return recorded(lambda: group.allreduce([t], torch.distributed.AllreduceOptions()).wait())


def test_the_bridges_async_calls_reach_nccl_from_the_callers_thread(nccl):
    assert nccl.run(over_the_bridge) == [{"library calls": ["all_reduce"]}] * 2


def staged(comm, op):
    from simulated_gpu import streams

    t = torch.ones(256, device=comm.device).repeat(3 * 256)
    with mock.patch.object(staging, "CHUNK_BYTES", 256 * 1024), streams.log.recording():
        comm.all_reduce(t, op)
        return [name for _, name, _ in streams.log.entries]


@pytest.mark.parametrize(
    ("backend_name", "op", "image", "call"), [("gloo", "max", ["order_bits"], ["allreduce"]), ("shm", "sum", [], [])]
)
def test_staging_enqueues_every_copy_to_the_host_first_and_then_waits_for_one_at_a_time(backend_name, op, image, call):
    expected = [*image, *["to the host"] * 3, *["event", *call, "to the GPU"] * 3, *image]
    assert gpu_pool(backend_name).run(staged, op) == [expected] * 2


@pytest.mark.parametrize(("backend_name", "nprocs", "rows"), [("nccl", 1, 8), ("shm", 2, 2)])
def test_the_benchmark_runs(backend_name, nprocs, rows):
    arguments = ROOT / "benchmarks" / "gpu_calls.py", "--scale", 0.0005, "--seconds", 0
    done = run_on_gpus(backend_name, *arguments, nprocs=nprocs)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2 + rows), done.stderr


def coding_a_bucket(comm):
    t = torch.ones(5000, device=comm.device)
    blocks = Blocks(Blocks.bounds_of([3000, 2000]), 2, t.device)
    return recorded(lambda: ByteGrad.decode(ByteGrad.encode(t, blocks), t, blocks))


def test_encoding_and_decoding_are_one_kernel_each(nccl):
    assert nccl.run(coding_a_bucket) == [{"kernels": ["encode", "decode"]}] * 2


def a_step(comm, name):
    """Return what a step asks for, and whether a call came before the last gradient, and on a stream of its own."""
    from simulated_gpu import streams

    module = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(3))).to(comm.device)
    with mock.patch.dict(comm.context.settings, powersgd_start=2, communication_interval=1):
        model = nn.DistributedDataParallel(module, algorithm=name, bucket_cap_mb=0.005)
    optimizer, x, early = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(2, 40, device=comm.device), []
    lane = model.algorithm.comm.context.executor.queue.lane
    module[0].weight.register_hook(
        lambda _: early.append(any(f.origin is streams.current_stream() for f in lane.flights))
    )

    def step():
        model(x).sum().backward()
        optimizer.step()

    for _ in range(5):  # The replicas are next compared after step 8.
        step()
    return recorded(step), early[-1]


@pytest.mark.parametrize("name", ALGORITHMS[1:])
def test_on_nccl_an_algorithm_overlaps_the_backward_pass_and_never_waits(nccl, name):
    for found, has_overlapped in nccl.run(a_step, name):
        assert set(found) == {"library calls", "kernels"}
        assert has_overlapped or name == "local_sgd"  # It averages after the optimizer's update.
        if name in ("half", "bytegrad"):
            ours = [kernel for kernel in found["kernels"] if kernel in ("encode", "average", "decode")]
            assert ours == ["encode", "average", "decode"] * (len(found["library calls"]) // 2)


def waits_by_step(comm):
    from simulated_gpu import streams

    model, head = nn.DistributedDataParallel(torch.nn.Linear(16, 16).to(comm.device)), nn.PartialFC(16, 8)
    optimizer, waits = torch.optim.SGD([*model.parameters(), head.weight], lr=0.01), []
    for _ in range(18):
        with streams.log.recording() as found:
            optimizer.zero_grad()
            head(model(torch.ones(2, 16, device=comm.device)), torch.arange(2)).backward()
            optimizer.step()
        waits.append("host waits" in found)
    return [steps for steps, has_waited in enumerate(waits) if has_waited]


def test_only_the_steps_that_compare_the_ranks_make_the_host_wait(nccl):
    assert nccl.run(waits_by_step) == [[0, 1, 2, 4, 8, 16]] * 2
