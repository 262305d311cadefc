"""A profile on GPUs, where the calls are timed by events."""

import json

import pytest
import torch

from tests.gpu.jobs import GPU_BACKENDS, SETTINGS
from tests.support.programs import launcher, succeeds

pytestmark = pytest.mark.gpu


def profile(program, backend):
    devices, path = ",".join(map(str, SETTINGS["devices"])), program.with_name("calls.json")
    flags = ["--backend", backend, "--device", "cuda", "--devices", devices, "--json", path]
    done = succeeds(*launcher("profile"), *flags, program, deadline=300)
    return done, json.loads(path.read_text())


@pytest.mark.parametrize("library", GPU_BACKENDS)
def test_the_late_rank_is_named_under_a_redirected_algorithm(script, library, monkeypatch):
    monkeypatch.setenv("COMMLAYER_ALGORITHM", "bytegrad")
    program = script("""
        import torch.distributed as dist
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        for _ in range(8):
            time.sleep(0.8 * dist.get_rank())
            model(torch.ones(2, 64, device="cuda") * dist.get_rank()).sum().backward()
            assert model.module.weight.grad.mean().item() == 1
            model.zero_grad()
    """)
    done, found = profile(program, library)
    has_kernels = library == "bagua" and torch.cuda.get_device_capability() < (9, 0)
    engine = "the bagua engine" if has_kernels else "torch's DDP"
    assert f"training on {library}, with {engine} and bytegrad" in done.stderr
    assert (found["stragglers"], found["line"]) == ([1], "program.py:10"), done.stdout
    assert found["wait_seconds"][0] > 4


def test_captured_calls_on_nccl_are_left_out(script):
    program = script("""
        with commlayer.init() as comm:
            t = torch.ones(4, device=comm.device)
            comm.all_reduce(t)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                comm.all_reduce(t)
                time.sleep(1)
            graph.replay()
            assert comm.all_reduce(t).tolist() == [8] * 4
            del graph
    """)
    assert [(each["name"], each["count"]) for each in profile(program, "nccl")[1]["calls"]] == [("all_reduce", 2)]


@pytest.mark.simulated
def test_the_host_does_not_wait_on_nccl(script):
    program = script("""
        from simulated_gpu.streams import log
        with commlayer.init() as comm:
            comm.all_reduce(t := torch.ones(4, device=comm.device))
            with log.recording() as asked:
                for _ in range(8):
                    comm.all_reduce(t, async_op=True).wait()
                    time.sleep(0.1)
            assert (len(asked["library calls"]), asked["host waits"]) == (8, []), asked
    """)
    assert profile(program, "nccl")[1]["calls"][0]["count"] == 9
