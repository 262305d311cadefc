"""The ranks that commlayer run starts form one world, or the job says why not."""

import sys

import pytest

from commlayer.launch import detect
from tests.support.programs import COMMLAYER, launcher, run, succeeds

SMALLER = "LaunchError: commlayer run has started 2 ranks, but this one asks for a world of 1"
ALONE = "LaunchError: The job has 2 ranks, but mpi4py's COMM_WORLD holds this one alone"


def test_torchrun_under_an_mpi_launcher_is_a_job_of_its_own():
    outer = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "6"}
    assert detect(outer | {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}).world_size == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("os.environ.update(RANK='0', WORLD_SIZE='1'); commlayer.init()", SMALLER),
        ("torch.distributed.init_process_group('gloo', rank=0, world_size=1)", SMALLER),
        ("from mpi4py import MPI; MPI.COMM_WORLD.rank", ALONE),
        ("from mpi4py.MPI import COMM_WORLD as world; commlayer.init(); world.Dup().bcast(1)", ALONE),
        ("import mpi4py; mpi4py.rc(initialize=False); from mpi4py import MPI; MPI.Init(); MPI.COMM_WORLD.rank", ALONE),
        ("commlayer.init('mpi')", "commlayer run -n 2 --backend mpi"),
    ],
)
def test_a_world_of_its_own_is_refused(script, text, message):
    done = run(*launcher("run"), "--redirect", script(text))
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.slow
def test_mpi4py_is_guarded_under_other_launchers(script):
    done = run(*launcher("torchrun"), script("from mpi4py import MPI; commlayer.init(); MPI.COMM_WORLD.allreduce(1)"))
    assert ALONE in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "from mpi4py import MPI; assert MPI.COMM_WORLD.Get_size() == MPI.COMM_SELF.allreduce(1); commlayer.init()",
        "commlayer.init().close(); commlayer.init(rank=0, world_size=1)",
        "subprocess.run([sys.executable, '-c', 'import commlayer as c; c.init(rank=0, world_size=1)'], check=True)"
        "; commlayer.init()",
        "torch.distributed.init_process_group('gloo'); torch.distributed.destroy_process_group()",
    ],
)
def test_nothing_is_said_of_a_right_program(script, text):
    assert "commlayer" not in succeeds(*launcher("run"), script(text)).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ["", "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)"],
)
def test_the_launcher_says_that_its_ranks_never_met(script, text):
    assert succeeds(*launcher("run"), script(text)).stderr.count("commlayer: the 2 ranks never met") == 1


HOROVOD = """
    import horovod, horovod.torch as hvd
    from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
    from mpi4py import MPI

    hvd.init(comm=MPI.COMM_WORLD)
    hvd.init([0, 1])
    assert HorovodInternalError is hvd.HorovodInternalError and horovod.__version__ == "0.28.1"
    assert hvd.mpi_enabled() is hvd.mpi_threads_supported() is not hvd.gloo_enabled()
    print(hvd.global_process_set.ranks, hvd.mpi_enabled() and MPI.COMM_WORLD.allreduce(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "total"), [("mpi", 2), ("gloo", False)])
def test_a_horovod_script_can_ask_about_mpi(script, name, total):
    done = succeeds(*launcher("run"), "--redirect", "--backend", name, script(HOROVOD))
    assert done.stdout.splitlines() == [f"[0, 1] {total}"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("words", [[*COMMLAYER, "run"], [sys.executable]], ids=["run", "python"])
def test_horovod_run_starts_one_world(script, words):
    program = script("""
        import horovod

        def total(offset):
            import horovod.torch as hvd
            hvd.init()
            return offset + hvd.rank() + hvd.allreduce(torch.ones(()), op=hvd.Sum).item()

        print(horovod.run(total, kwargs={"offset": 10}, np=2, use_gloo=True))
    """)
    assert succeeds(*words, program, env={"COMMLAYER_REDIRECT": "true"}).stdout == "[12.0, 13.0]\n"
