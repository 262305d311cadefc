"""``--max-restarts``, preemption and requeueing, with the training and the sbatch script of the cluster page."""

import contextlib
import re
import signal
import socket
import sys

import pytest
import torch

from tests.support import clusters
from tests.support.pages import ACTIVATED, blocks
from tests.support.programs import COMMLAYER, eventually, finished, free_port, launcher, run, started, succeeds

pytestmark = pytest.mark.matrix

#: Goes before the page's training. At the 25th update of an attempt, it runs the statement in ``AT_STEP_25``.
PROLOGUE = """
import itertools, os, signal, time
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == 25 and exec(os.environ.get("AT_STEP_25", "")))
"""
KILL_THE_LAST_RANK = """
if comm.rank == comm.world_size - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), signal.SIGKILL)
"""
WAIT_FOR_A_WARNING = """
if int(os.environ.get("SLURM_RESTART_COUNT", 0)) == 0:
    open(f"{comm.rank}.training", "w").close()
    while not warnings:
        time.sleep(0.05)
"""


def with_training(folder):
    (folder / "train.py").write_text(PROLOGUE + blocks("cluster", "python")[0])
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights that 4 ranks reach."""
    folder = with_training(tmp_path_factory.mktemp("unbroken"))
    succeeds(*launcher("run", 4), "--backend", "shm", "train.py", cwd=folder)
    return torch.load(folder / "trained.pt")


def on_two_launchers(*flags, port, **options):
    """Two launchers on loopback act as two hosts."""
    place = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    return started(*COMMLAYER, "run", *place, *flags, **options)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_training_whose_rank_is_killed_ends_as_an_unbroken_one(backend, tmp_path, unbroken):
    flags = ("--backend", backend, "--max-restarts", 2, "train.py")
    done = succeeds(*launcher("run", 4), *flags, cwd=with_training(tmp_path), env={"AT_STEP_25": KILL_THE_LAST_RANK})
    assert "rank 3 was killed by signal 9 (Killed). Starting all ranks again (1 of 2)." in done.stderr
    assert "resumed after step 20\n" in done.stdout
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), unbroken)


@pytest.mark.root
@pytest.mark.parametrize("backend", ["shm+gloo", "shm+mpi"])
def test_so_does_one_on_two_hosts(backend, tmp_path, unbroken):
    options = {"cwd": with_training(tmp_path), "env": {"AT_STEP_25": KILL_THE_LAST_RANK}}
    with (
        clusters.two_hosts(tmp_path) as hosts,
        hosts.launchers(backend, "--max-restarts", 1, "train.py", ranks_on_each=2, **options) as launchers,
    ):
        results = [finished(each, 200) for each in launchers]
    assert all(done.returncode == 0 and "Starting all ranks again (1 of 1)" in done.stderr for done in results), results
    assert "resumed after step 20\n" in results[0].stdout
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), unbroken)


@pytest.fixture
def plain_script(tmp_path):
    """Write a program that starts quickly, since it imports no torch."""

    def write(body):
        preamble = (
            "import os, sys, time\nattempt, rank = os.environ['TORCHELASTIC_RESTART_COUNT'], os.environ['RANK']\n"
        )
        (tmp_path / "plain.py").write_text(preamble + body)
        return tmp_path / "plain.py"

    return write


def test_after_the_last_restart_the_status_is_the_ranks(plain_script):
    done = run(*launcher("run", 1), "--max-restarts", 2, plain_script("print(attempt); sys.exit(7)"))
    assert (done.returncode, done.stdout) == (7, "0\n1\n2\n")
    assert done.stderr.splitlines()[-1] == "commlayer: rank 0 exited with status 7."


def test_a_signal_ends_the_job_without_a_restart(plain_script):
    with started(*launcher("run", 1), "--max-restarts", 2, plain_script("print(attempt); time.sleep(60)")) as process:
        assert process.stdout.readline() == "0\n"
        process.terminate()
        done = finished(process, 30)
    assert (done.returncode, done.stdout, done.stderr) == (143, "", "")


def test_a_host_whose_ranks_have_succeeded_restarts_with_the_others(plain_script):
    program = plain_script("print(attempt); time.sleep(rank == '1'); sys.exit(rank == '1' and attempt == '0')")
    flags, port = ("--max-restarts", 1, program), free_port()
    with (
        on_two_launchers("--node-rank", 0, *flags, port=port) as first,
        on_two_launchers("--node-rank", 1, *flags, port=port) as second,
    ):
        assert [(done.returncode, done.stdout) for done in map(finished, (first, second))] == [(0, "0\n1\n")] * 2


def test_all_hosts_name_the_rank_that_failed_first_though_it_ends_last(script):
    program = script("""
        comm = commlayer.init()
        comm.barrier()
        if comm.rank == 3:
            comm.close()
            time.sleep(1)
            os._exit(7)
        try:
            comm.barrier()
        finally:
            comm.close()
            os._exit(1)
    """)
    flags, port = ("-n", 2, "--backend", "gloo", program), free_port()
    with (
        on_two_launchers("--node-rank", 0, *flags, port=port) as first,
        on_two_launchers("--node-rank", 1, *flags, port=port) as second,
    ):
        endings = [(done.returncode, done.stderr.splitlines()[-1]) for done in map(finished, (first, second))]
    assert endings == [(7, "commlayer: rank 3 exited with status 7.")] * 2


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_launcher_ends_the_job(plain_script, tmp_path, lost):
    program = plain_script("print()\nwhile not os.path.exists('fail'): time.sleep(0.05)\nsys.exit(3)")
    flags, port = ("--max-restarts", 1, "--timeout", 20, program), free_port()
    with contextlib.ExitStack() as stack:
        launchers = [
            stack.enter_context(on_two_launchers("--node-rank", index, *flags, port=port, cwd=tmp_path))
            for index in range(2)
        ]
        assert [each.stdout.readline() for each in launchers] == ["\n", "\n"]
        launchers[lost].send_signal(signal.SIGTERM if lost else signal.SIGKILL)
        finished(launchers[lost])
        (tmp_path / "fail").touch()
        done = finished(launchers[1 - lost], 30)
    assert done.returncode == 3
    assert f"the launcher on host {lost} has ended" in done.stderr


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("--node-rank 0", "--node-rank 0", "Two hosts have --node-rank 0: "),
        ("--node-rank 1", "--node-rank 1", "Two hosts have --node-rank 1: "),
        ("--node-rank 1 --max-restarts 1", "--node-rank 1 --max-restarts 1", "Two hosts have --node-rank 1: "),
        ("--node-rank 0", "--node-rank 1 -n 2", r"has --nnodes 2 -n [12] .* but that on .* has --nnodes 2 -n [12] "),
    ],
    ids=["both 0", "both 1", "with restarts", "sizes"],
)
def test_launchers_that_contradict_each_other_say_so(plain_script, first, second, message):
    program, port = plain_script("time.sleep(60)"), free_port()
    with (
        on_two_launchers(*first.split(), program, port=port) as one,
        on_two_launchers(*second.split(), program, port=port) as other,
    ):
        for done in (finished(one, 40), finished(other, 40)):
            assert done.returncode == 2
            assert re.search(message, done.stderr), done.stderr


def test_a_second_job_at_the_port_leaves_the_first_alone(plain_script, tmp_path):
    program, port = plain_script("print()\nwhile not os.path.exists('end'): time.sleep(0.05)"), free_port()
    with (
        on_two_launchers("--node-rank", 0, program, port=port, cwd=tmp_path) as first,
        on_two_launchers("--node-rank", 1, program, port=port, cwd=tmp_path) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "\n"
        with on_two_launchers("--node-rank", 0, program, port=port, cwd=tmp_path) as late:
            assert "Use another --master-port" in finished(late, 40).stderr
        (tmp_path / "end").touch()
        assert [finished(each).returncode for each in (first, second)] == [0, 0]


def test_a_port_that_another_program_has_is_named(plain_script):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        on_two_launchers("--node-rank", 0, plain_script(""), port=taken.getsockname()[1]) as process,
    ):
        done = finished(process, 40)
    assert (done.returncode, "is taken" in done.stderr) == (2, True)


@pytest.mark.root
def test_two_real_hosts_with_node_rank_0_say_so(script, tmp_path):
    with clusters.two_hosts(tmp_path) as hosts:
        command = (*COMMLAYER, "run", "--nnodes", 2, "--node-rank", 0, "--master-addr", hosts.addresses[0])
        program = script("commlayer.init()")
        with started(*hosts.on(0), *command, program) as first, started(*hosts.on(1), *command, program) as second:
            results = [finished(first, 60), finished(second, 60)]
    for done in results:
        assert re.search("Two hosts have --node-rank 0: {} .* and {} ".format(*hosts.names), done.stderr), done.stderr


@pytest.mark.parametrize(
    ("rank", "missing"), [(0, "for ranks 1, 2. It gives up after 3 s."), (1, "for rank 0, which is to listen there")]
)
def test_start_up_says_what_it_waits_for(script, rank, missing):
    program = script("from commlayer.launch import deadline\ndeadline.NOTICE_SECONDS = 1\ncommlayer.init(timeout=3)")
    env = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    lines = run(sys.executable, program, env=env).stderr.splitlines()
    for line, seconds in zip(lines[:2], (1, 2), strict=True):
        assert line.startswith(
            f"commlayer: init on rank {rank} of 3 has waited {seconds} s at 127.0.0.1:{env['MASTER_PORT']} "
        )
        assert missing in line


def state_after(command, folder):
    """Submit the page's script, run a command at step 25 of its training, and return the state in which it ends."""
    (with_training(folder) / "job.sh").write_text(*blocks("cluster", "bash"))
    with clusters.slurm(nodes=2) as variables:
        options = {"cwd": folder, "env": ACTIVATED | variables | {"AT_STEP_25": WAIT_FOR_A_WARNING}}
        job = succeeds("sbatch", "--parsable", "-o", "log", "job.sh", **options).stdout.strip()

        def state():
            return re.search(r"JobState=(\w+)", succeeds("scontrol", "show", "job", job, **options).stdout)[1]

        try:
            assert eventually(lambda: len(list(folder.glob("*.training"))) == 4, 120)
            succeeds(*command.format(job=job).split(), **options)
            eventually(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"), 150)
            return state()
        finally:
            run("scancel", job, **options)


@pytest.mark.root
def test_the_sbatch_script_is_cancelled_with_its_step_saved(tmp_path):
    assert state_after("scancel {job}", tmp_path) == "CANCELLED", (tmp_path / "log").read_text()
    assert not (tmp_path / "trained.pt").exists()
    assert "resumed after step 25\n" in succeeds(*launcher("run"), "train.py", cwd=tmp_path).stdout


@pytest.mark.root
def test_the_sbatch_script_is_preempted_requeued_and_resumed(tmp_path, unbroken):
    state = state_after("srun --partition urgent --nodes 2 --exclusive true", tmp_path)
    assert state == "COMPLETED", (tmp_path / "log").read_text()
    assert "resumed after step 25\n" in (tmp_path / "log").read_text()
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), unbroken)
