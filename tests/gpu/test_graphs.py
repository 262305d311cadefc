"""On NCCL a call can be captured in a CUDA graph. Any call that a replay would get wrong is refused."""

import time

import numpy as np
import pytest
import torch

import commlayer
import commlayer.horovod as hvd
from commlayer import nn
from commlayer.testing import RankPool
from tests.gpu.jobs import gpu_pool, run_on_gpus

pytestmark = pytest.mark.gpu


def replays_equal_eager_runs(function, x):
    """Warm up, capture, and then compare replays with eager runs on new values of ``x``."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function()
    for _ in range(2):
        x.data.mul_(1.5).add_(1)
        graph.replay()
        torch.testing.assert_close([t.cpu() for t in captured], [t.cpu() for t in function()])


def every_call(comm):
    x, peer = torch.arange(24.0, device=comm.device).view(4, 6) + 100 * comm.rank, 1 - comm.rank

    def calls():
        works = [
            comm.all_reduce(x * 1, "max", async_op=True),
            comm.all_gather(x.T * 2, async_op=True),
            comm.all_to_all(x + 1, recv_splits=[2, 2], async_op=True),
            comm.recv(torch.empty_like(x), peer, async_op=True),
        ]
        sending = comm.send(x * 3, peer, async_op=True)
        results = [
            comm.all_reduce(x * 1),
            comm.all_reduce(x.repeat(2000, 1), "min"),
            comm.all_reduce(x.bfloat16(), "avg"),
            comm.broadcast(x * 1, 1),
            comm.reduce(x * 1, 1),
            comm.reduce_scatter(x, splits=[1, 3]),
            comm.all_gather(x[: comm.rank + 1], splits=[1, 2]),
            comm.scatter(x),
            *comm.all_reduce_many([x * 1, x.T * 2]),
        ]
        sending.wait()
        return [*results, *(work.wait() for work in works), comm.sendrecv(x, peer, torch.empty_like(x), peer)]

    for _ in range(2):
        replays_equal_eager_runs(calls, x)


def test_a_replay_of_every_call_on_nccl_sees_new_values(nccl):
    nccl.run(every_call)


def differentiable_calls(comm):
    torch.manual_seed(comm.rank)
    x, layer = torch.randn(4, 3, device=comm.device, requires_grad=True), nn.SyncBatchNorm(3).to(comm.device)

    def step():
        y = layer(nn.functional.all_gather(x * (comm.rank + 1))).sin()
        y = nn.functional.reduce_scatter(y) + nn.functional.all_reduce(x.detach()) + nn.functional.all_reduce(x)
        y = nn.functional.broadcast(y if comm.rank else y.detach(), 1) * y
        x.grad = layer.weight.grad = layer.bias.grad = None
        y.square().sum().backward()
        return [y.detach(), x.grad, layer.weight.grad]

    replays_equal_eager_runs(step, x)


def test_differentiable_calls_and_batch_norm_on_nccl_are_captured_with_their_backward_pass(nccl):
    nccl.run(differentiable_calls)


def test_on_nccl_a_captured_rank_that_would_miss_the_backward_pass_fails(script):
    program = script("""
        comm = commlayer.init()
        x = torch.ones(2, device=comm.device, requires_grad=comm.rank == 0)
        commlayer.nn.functional.all_reduce(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = commlayer.nn.functional.all_reduce(x)
        graph.replay()
        try:
            y.tolist()
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(3)
        time.sleep(30)
    """)
    done = run_on_gpus("nccl", program)
    assert "rank 1 exited with status 3" in done.stderr
    assert "Call requires_grad_() on the input before the capture" in done.stdout + done.stderr


@pytest.mark.parametrize(("ending", "status"), [("comm.close()", 0), ("raise KeyError", 1)])
def test_a_job_on_nccl_ends_while_its_graph_is_alive(script, ending, status):
    program = script(f"""
        comm = commlayer.init()
        t, peer = torch.ones(2, device=comm.device), 1 - comm.rank
        def calls():
            comm.sendrecv(comm.all_reduce(t), peer, t, peer), torch.distributed.all_reduce(t)
        calls()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls()
        graph.replay()
        print(t.tolist())
        {ending}
    """)
    done = run_on_gpus("nccl", program, deadline=60)
    assert (done.returncode, done.stdout) == (status, "[16.0, 16.0]\n" * 2), done.stderr


def refusals(comm, with_plain_calls):
    t, peer = torch.ones(2, device=comm.device), 1 - comm.rank
    hvd.init()
    comm.all_reduce(t)
    calls = [
        comm.barrier,
        lambda: comm.all_gather_object(1),
        lambda: comm.all_reduce(1.5),
        lambda: comm.all_reduce(torch.ones(1)),
        lambda: comm.all_reduce(np.ones(1), async_op=True),
        lambda: comm.all_gather(t, uneven=True),
        lambda: comm.gather(t, async_op=True),
        lambda: comm.send(torch.ones(1), peer),
        lambda: hvd.allreduce_async_(t),
    ]
    if with_plain_calls:
        calls += [lambda: comm.all_reduce(t), lambda: comm.all_reduce(t, async_op=True)]
        calls += [lambda: comm.sendrecv(t, peer, t, peer), lambda: torch.distributed.all_reduce(t, async_op=True)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        t.add_(1)
        for call in calls:
            with pytest.raises(commlayer.UnsupportedError, match="cannot be captured in a CUDA graph, since"):
                call()
    return comm.all_reduce(t).tolist()


def test_a_call_that_needs_the_host_is_refused_and_the_communicator_goes_on(on_gpus):
    assert on_gpus.run(refusals, on_gpus.settings["backend"] != "nccl") == [[4, 4]] * 2


def captures_on_a_cpu_communicator(comm):
    t = torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(commlayer.UnsupportedError, match="CUDA graph"):
        comm.broadcast(t.add_(1))


def test_gloo_on_the_cpu_refuses_to_capture_a_gpus_tensor():
    with RankPool(2, backend="gloo", device="cpu") as ranks:
        ranks.run(captures_on_a_cpu_communicator)


def captures_for_longer_than_the_watchdogs_tick(comm):
    comm.all_reduce(t := torch.ones(1, device=comm.device))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        time.sleep(0.5)
        comm.all_reduce(t)
    graph.replay()
    return t.item()


def test_the_watchdogs_queries_on_nccl_do_not_ruin_a_capture(nccl):
    assert nccl.run(captures_for_longer_than_the_watchdogs_tick) == [4, 4]


def under_reduce_overhead(comm):
    torch.manual_seed(0)
    layer, plain = nn.SyncBatchNorm(4).to(comm.device), torch.nn.BatchNorm1d(4).to(comm.device)
    compiled = torch.compile(lambda x: nn.functional.all_gather(layer(x).sin()), mode="reduce-overhead")
    for step in range(5):  # torch records its graphs at the second or third call.
        joined = (torch.randn(12, 4) * (step + 1) + step).to(comm.device).requires_grad_()
        mine = joined.detach().chunk(2)[comm.rank].clone().requires_grad_()
        layer.zero_grad()
        (got := compiled(mine)).sum().backward()
        (expected := plain(joined).sin()).sum().backward()
        torch.testing.assert_close(
            (got, mine.grad), (expected, 2 * joined.grad.chunk(2)[comm.rank]), atol=1e-4, rtol=1e-4
        )
        del got


@pytest.mark.card
@pytest.mark.parametrize("backend_name", ["nccl", "gloo"])
def test_reduce_overhead_equals_one_process(backend_name):
    gpu_pool(backend_name).run(under_reduce_overhead, deadline=200)
