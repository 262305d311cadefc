"""``commlayer run``."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.programs import COMMLAYER, eventually, finished, is_running, launcher, run, started, succeeds

pytestmark = pytest.mark.slow

# Each rank starts a child of its own, which only a thorough launcher ends.
PROLOGUE = """
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(f"{os.environ['RANK']}.starting", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    comm = commlayer.init()
    os.rename(f"{comm.rank}.starting", f"{comm.rank}.pids")
    comm.barrier()
"""


@pytest.fixture
def job(script, tmp_path, backend):
    """Start two ranks, and check afterwards that no process or file of theirs is left."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def start(body, prologue=PROLOGUE):
        command = [*launcher("run"), "--backend", backend, script(prologue + body)]
        return started(*command, cwd=tmp_path, env={"TMPDIR": str(scratch)})

    yield start
    pids = [pid for file in tmp_path.glob("[01].*") for pid in file.read_text().split()]
    assert eventually(lambda: not any(map(is_running, pids)), 10)
    assert eventually(lambda: not list(scratch.glob("commlayer*")), 10)


def both_are_up(folder):
    return eventually(lambda: len(list(folder.glob("*.pids"))) == 2)


def test_arguments_settings_and_variables_reach_the_script(script, tmp_path, backend):
    (tmp_path / "my settings.yaml").write_text(f"backend: {backend.upper()}\ntimeout: 10m\n")
    program = script("""
        import json
        os.chdir("/")
        with commlayer.init() as comm:
            print(json.dumps([comm.backend, comm.rank, int(os.environ["LOCAL_RANK"]), sys.argv[1:], sys.path[0]]))
    """)
    arguments = ["-n", "5", "--backend", "x", ":", "", "a b; $HOME", "--help"]
    done = succeeds(*launcher("run"), "--config", "my settings.yaml", program, *arguments, cwd=tmp_path)
    expected = [[backend, rank, rank, arguments, str(tmp_path)] for rank in range(2)]
    assert sorted(map(json.loads, done.stdout.splitlines())) == expected
    assert done.stderr == ""


def test_flags_become_settings(script):
    program = script("comm = commlayer.init(); print(comm.world_size, comm.device, comm.context.group.timeout)")
    done = succeeds(
        *COMMLAYER,
        "run",
        "--nproc-per-node",
        2,
        "--device",
        "cpu",
        "--timeout",
        "2m",
        program,
        env={"COMMLAYER_DEVICE": "cuda"},
    )
    assert done.stdout == "2 cpu 0:02:00\n" * 2


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_library_that_aborts_on_different_sizes_leads_to_the_check_setting(script, backend):
    program = script("comm = commlayer.init(); comm.all_gather(torch.ones(2 + comm.rank)); comm.barrier()")
    command = (*launcher("run"), "--backend", backend, program)
    assert "COMMLAYER_CHECK=true shows where" in run(*command).stderr
    assert "pass uneven=True" in run(*command, env={"COMMLAYER_CHECK": "true"}).stderr


def test_a_rank_may_work_on_after_the_others_have_ended(job):
    with job("    comm.close()\n    time.sleep(3 * (comm.rank == 0))\n    print('done', comm.rank)") as process:
        done = finished(process)
    assert (done.returncode, done.stdout) == (0, "done 1\ndone 0\n")


@pytest.mark.parametrize(
    ("failure", "status", "report"),
    [
        ("raise SystemExit(7)", 7, "exited with status 7"),
        ("comm.all_reduce(torch.ones(1), 'max', async_op=True); raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by signal 9"),
    ],
    ids=["exit", "exception", "killed"],
)
def test_the_failing_ranks_status_is_passed_on(job, failure, status, report):
    peer = "time.sleep(600)" if "async_op" in failure else "comm.barrier()"
    with job(f"    if comm.rank == 1:\n        {failure}\n    {peer}") as process:
        done = finished(process, 60)
    assert done.returncode == status, done.stderr
    assert report in done.stderr


def test_a_rank_that_fails_before_init(job):
    with job("    os.environ['RANK'] == '1' and sys.exit(5)\n    commlayer.init()", prologue="") as process:
        assert finished(process, 60).returncode == 5


def test_ctrl_c_reaches_every_rank(job, tmp_path):
    body = "    try:\n        print(flush=True)\n        time.sleep(600)\n"
    with job(body + "    except KeyboardInterrupt:\n        print('saved', comm.rank)") as process:
        assert process.stdout.readline() + process.stdout.readline() == "\n\n"
        process.send_signal(signal.SIGINT)
        done = finished(process, 30)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (130, ["saved 0", "saved 1"])


def test_a_second_signal_kills_ranks_that_ignore_the_first(job, tmp_path):
    with job("    time.sleep(600)", "    signal.signal(signal.SIGTERM, signal.SIG_IGN)" + PROLOGUE) as process:
        assert both_are_up(tmp_path)
        process.terminate()
        assert not eventually(lambda: process.poll() is not None, 1)
        process.send_signal(signal.SIGINT)
        assert finished(process, 15).returncode == 143


def test_ranks_do_not_outlive_a_killed_launcher(job, tmp_path):
    with job("    time.sleep(600)") as process:
        assert both_are_up(tmp_path)
        process.kill()
        assert finished(process, 30).returncode == -9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script 'missing.py'"),
        (["python", "train.py"], "Leave out the interpreter"),
        (["-n", "0", __file__], "-n"),
        (["--nnodes", "2", __file__], "needs --node-rank"),
        (["--node-rank", "1", __file__], "must be below --nnodes"),
        (["--hostfile", "missing", __file__], "Cannot read the host file"),
        (["--backend=mpi", "--nnodes=2", "--node-rank=0", "--master-addr=localhost", __file__], "-n 2 --hostfile"),
        (["--backend", "glooo", __file__], "did you mean 'gloo'"),
        (["-n", "3", "--devices", "0,1", __file__], "each of the 3 ranks"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(arguments, message):
    done = run(*COMMLAYER, "run", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


PREEMPTED = """
    comm, warned = commlayer.init(), []
    signal.signal(int(sys.argv[1]), lambda *_: warned.append(True))
    for step, _ in enumerate(torch.utils.data.DataLoader(range(900), num_workers=1)):
        step == 2 and print("training")
        time.sleep(0.1)
        if comm.all_reduce(torch.tensor(bool(warned)), "max"):
            time.sleep(1)
            print("saved")
            break
"""


@pytest.mark.parametrize(("warning", "status"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 143)])
def test_a_warning_of_preemption_reaches_the_ranks_and_spares_their_loaders(script, backend, warning, status):
    with started(*launcher("run"), "--backend", backend, script(PREEMPTED), warning.value) as process:
        assert process.stdout.readline() + process.stdout.readline() == "training\n" * 2
        process.send_signal(warning)
        done = finished(process, 60)
    assert (done.returncode, done.stdout) == (status, "saved\n" * 2), done.stderr


def test_a_killed_job_leaves_nothing_of_mpichs_in_dev_shm(script):
    before = set(Path("/dev/shm").glob("mpich*"))
    program = script("commlayer.init().barrier(); os.kill(os.getpid(), signal.SIGKILL)")
    assert run(*launcher("run"), "--backend", "mpi", program).returncode != 0
    assert set(Path("/dev/shm").glob("mpich*")) <= before
