"""Horovod's traps. The conformance suite covers the wrong numbers; this shows that it would notice them."""

import copy
import dataclasses
import os
import re
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

import commlayer
from commlayer import ReduceOp
from commlayer.testing import behaviours
from commlayer.testing.cases import Case, check_case
from tests.support.backends import pool
from tests.support.programs import COMMLAYER, finished, launcher, run, started, succeeds

pytestmark = pytest.mark.horovod

CONTROLLERS = ["mpi", "gloo"]


def with_controller(controller, **more):
    return {"COMMLAYER_BACKEND": "horovod", "COMMLAYER_HOROVOD_CONTROLLER": controller, **more}


def on_a_trusting_adapter(comm, name):
    """Take Horovod at its word that it can reduce this, and give what the suite then says."""
    op, dtype, promise = TRAPS[name]
    with commlayer.Communicator.over(comm.context.duplicate(name)) as naive:
        adapter = naive.context.adapter
        adapter._ops = {**adapter._ops, ReduceOp.AVG: adapter._hvd.Average}
        adapter.reduces = lambda *asked: asked[1:] == (dtype, op) and adapter.defines(asked[0])
        try:
            promise(naive)
        except (AssertionError, commlayer.CommError):
            return "caught"


def nan_survives_max(comm):
    t = comm.all_reduce(torch.tensor([torch.nan, 1.0]).roll(comm.rank), "max")
    assert t.isnan().all()


TRAPS = {
    "float16 sum": (ReduceOp.SUM, torch.float16, behaviours.half_sums_of_unlike_magnitudes_are_right),
    "float16 average": (ReduceOp.AVG, torch.float16, behaviours.half_averages_do_not_overflow),
    "NaN in max": (ReduceOp.MAX, torch.float32, nan_survives_max),
    "int8 sum": (ReduceOp.SUM, torch.int8, lambda comm: check_case(comm, Case("all_reduce", torch.int8))),
    "bool sum": (ReduceOp.SUM, torch.bool, lambda comm: check_case(comm, Case("all_reduce", torch.bool))),
    "bfloat16 sum": (ReduceOp.SUM, torch.bfloat16, lambda comm: check_case(comm, Case("all_reduce", torch.bfloat16))),
}


def keeps_the_promise(comm, name):
    TRAPS[name][2](comm)


@pytest.fixture
def on_gloo_controller():
    return pool(2, "horovod", horovod={"controller": "gloo"})


@pytest.mark.parametrize("name", TRAPS)
def test_each_reduction_that_the_adapter_withholds_is_wrong_in_horovod(on_gloo_controller, name):
    on_gloo_controller.run(keeps_the_promise, name)
    assert on_gloo_controller.run(on_a_trusting_adapter, name) == ["caught"] * 2


TWICE = """
    import horovod.torch as hvd
    variables = lambda: {name: value for name, value in os.environ.items() if "HOROVOD" in name}
    before = variables()
    for _ in range(2):
        with commlayer.init("horovod") as comm:
            total = comm.all_reduce(torch.tensor(comm.rank + 1)).item()
            print("result", "mpi" if hvd.mpi_enabled() else "gloo", hvd.rank(), hvd.size(), total)
    assert variables() == before
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "setting", "controller"),
    [
        ("run", "auto", "mpi"),
        ("run", "gloo", "gloo"),
        ("mpiexec", "auto", "mpi"),
        ("mpiexec", "gloo", "gloo"),
        ("torchrun", "auto", "gloo"),
        ("horovodrun", "auto", "gloo"),
    ],
)
def test_every_launcher_gives_one_world_and_a_second_init_works(script, how, setting, controller):
    done = succeeds(*launcher(how), script(TWICE), env=with_controller(setting))
    assert sorted(re.findall("result (.*)", done.stdout)) == [f"{controller} {rank} 2 3" for rank in (0, 0, 1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "controller", "message"),
    [
        ("commlayer.init()", "mpi", 'set horovod.controller = "gloo"'),
        ("import horovod.torch as hvd; hvd.init(); commlayer.init()", "auto", "Horovod runs as rank 0 of 1"),
    ],
)
def test_worlds_of_one_under_torchrun_are_an_error(script, program, controller, message):
    done = run(*launcher("torchrun"), script(program), env=with_controller(controller))
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.slow
def test_calls_stay_matched_after_the_users_call_on_a_process_set(script):
    program = script("""
        import horovod.torch as hvd
        only_first = hvd.ProcessSet([0])
        hvd.init(process_sets=[only_first])
        with commlayer.init("horovod", timeout=20) as comm:
            if comm.rank == 0:
                hvd.allreduce(torch.ones(1), process_set=only_first)
            total = comm.all_reduce(torch.ones(())).item()
        print(total, hvd.allreduce(torch.ones(()), name="afterwards", op=hvd.Sum).item())
    """)
    assert succeeds(*launcher("mpiexec"), program).stdout == "2.0 2.0\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("controller", CONTROLLERS)
def test_the_others_go_on_after_one_rank_has_ended(script, controller):
    program = script("""
        comm = commlayer.init()
        rest = comm.split(comm.rank > 0)
        if comm.rank > 0:
            time.sleep(2)
            print(rest.backend, rest.all_reduce(torch.ones(())).item())
            try:
                comm.barrier()
            except commlayer.PeerLostError:
                print("lost")
    """)
    done = succeeds(*launcher("run", 3), program, env=with_controller(controller))
    assert sorted(done.stdout.splitlines()) == ["gloo 2.0", "gloo 2.0", "lost", "lost"]


@pytest.mark.slow
def test_ctrl_c_gets_through_a_waiting_call(script):
    program = script("""
        comm = commlayer.init()
        try:
            print(flush=True)
            time.sleep(600) if comm.rank else comm.barrier()
        except KeyboardInterrupt:
            print("interrupted", comm.rank)
            time.sleep(1)
    """)
    with started(*launcher("run"), program, env=with_controller("gloo")) as process:
        assert process.stdout.readline() + process.stdout.readline() == "\n\n"
        process.send_signal(signal.SIGINT)
        assert sorted(finished(process, 30).stdout.splitlines()) == ["interrupted 0", "interrupted 1"]


@pytest.mark.slow
def test_the_cycle_time_that_horovod_starts_with(script):
    program = script("""
        from unittest import mock
        from horovod.torch import mpi_ops
        start = mpi_ops.init
        mpi_ops.init = lambda *args: (print(os.environ["HOROVOD_CYCLE_TIME"]), start(*args))
        for variables in ({}, {"HOROVOD_CYCLE_TIME": "3"}, {"COMMLAYER_HOROVOD_CYCLE_TIME_MS": "2 ms"}):
            with mock.patch.dict(os.environ, variables):
                commlayer.init().close()
    """)
    assert succeeds(sys.executable, program, env=with_controller("mpi")).stdout == "0.1\n3\n2.0\n"


@pytest.mark.slow
def test_a_horovod_without_its_compiled_part_is_not_usable(tmp_path):
    shutil.copytree(
        Path(find_spec("horovod").origin).parent, tmp_path / "horovod", ignore=shutil.ignore_patterns("*.so")
    )
    report = succeeds(*COMMLAYER, "doctor", env={"PYTHONPATH": str(tmp_path)}).stdout
    assert re.search(r"horovod +not usable .*compiled part.*\n +To fix it: python -m commlayer_horovod.build", report)
    assert "Warning" not in report


def with_nccl_built_in(comm):
    adapter, gpu = copy.copy(comm.context.adapter), torch.device("cuda", 1)
    adapter.group, adapter._hvd = dataclasses.replace(adapter.group, device=gpu), mock.Mock(nccl_built=lambda: 21403)
    return adapter.reaches(gpu), adapter.reaches(torch.device("cpu")), os.environ.get("NCCL_SOCKET_IFNAME")


def test_a_build_with_nccl_gets_gpu_memory_only_and_the_interface(on_gloo_controller):
    assert on_gloo_controller.run(with_nccl_built_in) == [(True, False, "lo")] * 2
