"""commlayer profile and bench --replay, on real ranks."""

import json
import os
import re
import signal
import sys

import pytest

from tests.support import clusters
from tests.support.programs import COMMLAYER, finished, launcher, run, started, succeeds

pytestmark = pytest.mark.slow

DDP = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(20):
        time.sleep(0.1 * (dist.get_rank() == int(sys.argv[1])))
        model(torch.ones(8)).sum().backward()
"""
HOROVOD = """
    import horovod.torch as hvd
    hvd.init()
    for step in range(20):
        time.sleep(0.1 * (hvd.rank() == int(sys.argv[1])))
        handle = hvd.allreduce_async(torch.ones(8))
        hvd.synchronize(handle)
"""
EVERY_CALL = """
    import torch.distributed as dist
    comm = commlayer.init()
    t, peer = torch.ones(256, device=comm.device), 1 - comm.rank
    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(99, 1).to(comm.device))
    for _ in range(3):
        for name in ("broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
            getattr(comm, name)(t, async_op=True).wait()
        comm.all_gather(t[comm.rank :].double(), uneven=True)
        comm.all_reduce_many([t.half(), t.half()], "max")
        comm.broadcast_many([t])
        comm.all_reduce(1.5)
        comm.all_gather_object(comm.broadcast_object("text"))
        comm.sendrecv(t.long(), peer, t.long(), peer)
        comm.barrier()
        dist.all_reduce(t.int(), dist.ReduceOp.BOR)
        (dist.recv if comm.rank else dist.send)(t.double(), peer)
        model(t[:99]).sum().backward()
"""


def profiled(program, *arguments, nprocs=2, flags=(), **options):
    path = program.with_name("calls.json")
    done = succeeds(*launcher("profile", nprocs), "--json", path, *flags, program, *arguments, **options)
    return done, json.loads(path.read_text())


@pytest.mark.parametrize(("program", "nprocs"), [(DDP, 4), (HOROVOD, 2)], ids=["ddp", "horovod"])
def test_a_slow_rank_is_named_with_the_line_where_the_others_wait(script, tmp_path, program, nprocs):
    done, profile = profiled(script(program), 1, nprocs=nprocs, flags=["--timeline", tmp_path / "t.json"])
    assert re.fullmatch(r"rank 1 is the straggler: .* most at program\.py:10", done.stdout.splitlines()[-1])
    assert profile["wait_seconds"][0] > 1.2
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "waits for rank 1" and event["dur"] > 30_000 for event in events) >= 12 * (nprocs - 1)


def test_no_rank_is_named_where_none_is_slow(script):
    done, profile = profiled(script(DDP.replace("0.1 * (", "0.05 + (")), -1, nprocs=4, flags=["--backend", "shm"])
    assert (profile["stragglers"], done.stdout.splitlines()[-1][:7]) == ([], "No rank")


def test_an_async_call_beside_other_work_is_no_wait(script):
    program = script("""
        comm = commlayer.init()
        for _ in range(10):
            time.sleep(0.1 * comm.rank)
            work = comm.all_reduce(torch.ones(1), async_op=True)
            time.sleep(0.25 - 0.1 * comm.rank)
            work.wait()
    """)
    assert profiled(program)[1]["stragglers"] == []


@pytest.mark.root
def test_between_two_hosts_by_the_setting_alone(script, tmp_path, monkeypatch):
    monkeypatch.setenv("COMMLAYER_PROFILE", str(tmp_path / "calls.json"))
    with clusters.two_hosts(tmp_path) as hosts, hosts.ranks([0, 1], "gloo", script(DDP), 1) as processes:
        first, second = map(finished, processes)
    assert re.search(r"rank 1 is the straggler: .* most at program\.py:10", first.stdout), first.stderr
    assert (second.stdout, json.loads((tmp_path / "calls.json").read_text())["stragglers"]) == ("", [1])


def test_every_kind_of_call_is_counted_and_can_be_replayed(script, tmp_path, backend):
    done, profile = profiled(script(EVERY_CALL), flags=["--backend", backend])
    found = {(c["name"], c["dtype"], c["op"], c["bytes"] // c["count"]): c["count"] for c in profile["calls"]}
    expected = {(name, "float32", "", 1024): 3 for name in ("broadcast", "all_gather", "all_to_all", "gather")}
    expected |= {(name, "float32", "sum", 1024): 3 for name in ("reduce", "reduce_scatter")}
    expected |= {("all_gather", "float64", "", 2048): 3, ("all_reduce_many", "float16", "max", 1024): 3}
    expected |= {("send", "int64", "", 2048): 6, ("send", "float64", "", 2048): 3, ("barrier", "", "", 0): 3}
    gradients = ("DistributedDataParallel.backward", "") if backend == "bagua" else ("all_reduce", "sum")
    expected |= {("all_reduce", "int32", "bor", 1024): 3, (gradients[0], "float32", gradients[1], 400): 3}
    assert {key: found.get(key) for key in expected} == expected
    assert profile["backend"] == backend
    assert "Traceback" not in done.stderr

    replay = ["bench", "--replay", "calls.json", "--backends", backend, "--seconds", 0.01, "--json", "replay.json"]
    replay += ["--device", os.environ["COMMLAYER_DEVICE"]]
    assert succeeds(*COMMLAYER, *replay, cwd=tmp_path).stdout.endswith(f'backend = "{backend}"\n')
    rows = json.loads((tmp_path / "replay.json").read_text())["results"]
    assert [row["count"] for row in rows if row["seconds"] > 0] == [each["count"] for each in profile["calls"]]


def test_a_replay_names_the_fastest_and_leaves_the_profile_alone(script, tmp_path):
    (tmp_path / "commlayer.toml").write_text('profile = "calls.json"')
    program = script("comm = commlayer.init()\nfor _ in range(300): comm.all_reduce(torch.ones(20_000))")
    assert "all_reduce(float32, sum)" in succeeds(*launcher("torchrun"), program, cwd=tmp_path).stdout
    before = (tmp_path / "calls.json").read_text()
    replay = ["bench", "--replay", "calls.json", "--backends", "gloo,shm", "--seconds", 0.3, "--json", "a.json"]
    done = succeeds(*COMMLAYER, *replay, cwd=tmp_path, env={"COMMLAYER_CHECK": "true"})
    assert "shm is fastest" in done.stdout
    assert (tmp_path / "calls.json").read_text() == before
    assert (
        "shm is fastest" in succeeds(*COMMLAYER, "bench", "compare", "a.json", "--plot", "a.svg", cwd=tmp_path).stdout
    )


def test_ctrl_c_still_gives_the_profile(script):
    program = script("""
        comm = commlayer.init()
        comm.barrier()
        print(flush=True)
        time.sleep(100)
    """)
    with started(*launcher("profile"), program) as process:
        assert process.stdout.readline() == process.stdout.readline() == "\n"
        process.send_signal(signal.SIGINT)
        assert re.search(r"barrier\(\) +1 ", finished(process).stdout)


def test_a_second_world_adds_to_the_profile_and_stats_see_torchs_calls(script):
    program = script("""
        for _ in range(2):
            with commlayer.init(check=True) as comm:
                torch.distributed.all_reduce(torch.ones(1))
                assert comm.stats()["all_reduce"]["calls"] == 1
    """)
    assert {(c["name"], c["count"]) for c in profiled(program)[1]["calls"]} == {("all_reduce", 2), ("check", 2)}


def test_a_file_that_cannot_be_written_is_refused_before_the_run(script, tmp_path):
    program = script("commlayer.init(); print('ran')")
    for done in (
        run(*launcher("profile"), "--json", tmp_path / "missing" / "calls.json", program),
        run(*launcher("profile"), "--json", program, program),
        run(sys.executable, program, env={"COMMLAYER_PROFILE": str(tmp_path / "missing" / "calls.json")}),
    ):
        assert (done.stdout, "folder that exists" in done.stderr) == ("", True)
