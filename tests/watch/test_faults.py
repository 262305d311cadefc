"""The fault matrix: on every backend, 3 ranks of which the last goes wrong. `test_check` has the mismatches."""

import contextlib
import json
import re
import signal
import socket
import sys
import time
from typing import NamedTuple

import pytest

from tests.support.backends import LENIENT
from tests.support.programs import ROOT, eventually, finished, free_port, is_running, launcher, started
from tests.watch.faulty_rank import TIMEOUT

pytestmark = pytest.mark.matrix

PROGRAM = ROOT / "tests" / "watch" / "faulty_rank.py"
INTERRUPTIBLE = ("gloo", "shm", "horovod")
MISSED = "rank 2 never arrived at call #2, all_reduce(float32[3], sum)"
STACK = r'Stack of rank 2 \(pid \d+ on .*\n(  .*\n)*  File ".*faulty_rank.py", .* in go_wrong\n +time.sleep\(60\)'


class Ending(NamedTuple):
    status: int
    facts: list[dict]
    stderr: str
    #: From when the ranks were ready until the job was over.
    seconds: float

    def errors(self):
        """Return each report, whether it was raised or was printed on the way out."""
        printed = [
            line.removeprefix("commlayer.") for line in self.stderr.splitlines() if line.startswith("commlayer.")
        ]
        return [fact["error"] for fact in self.facts if "error" in fact] + printed


def ending(*processes):
    done = [finished(process, 90) for process in processes]
    facts = [json.loads(line) for each in done for line in each.stdout.splitlines() if line.startswith("{")]
    ready = max((fact["ready"] for fact in facts if "ready" in fact), default=time.time())
    return Ending(done[0].returncode, facts, "".join(each.stderr for each in done), time.time() - ready)


@pytest.fixture
def job(tmp_path, backend):
    """Start a job, and check afterwards that no process or file of it is left."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    yield lambda *arguments, how="run", **env: started(
        *launcher(how, 3),
        PROGRAM,
        *arguments,
        cwd=tmp_path,
        env={"TMPDIR": str(scratch), "COMMLAYER_BACKEND": backend, **env},
    )
    assert eventually(lambda: not any(is_running(file.read_text()) for file in tmp_path.glob("*.pid")), 10)
    assert eventually(lambda: not list(scratch.glob("commlayer*")), 10)


@contextlib.contextmanager
def by_hand(folder, backend, fault, ranks=range(3), port=None):
    """With no launcher, nothing but commlayer ends a rank."""
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port or free_port())}
    env |= {"COMMLAYER_BACKEND": backend}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(sys.executable, PROGRAM, fault, cwd=folder, env=env | {"RANK": str(rank)}))
            for rank in ranks
        ]


def assert_reported(end, backend, kind, cause, within):
    """MPI and Bagua cannot be interrupted. Under mpiexec, the first rank to exit takes the others with it."""
    errors = end.errors()
    assert end.status != 0
    assert len(errors) >= (2 if backend in INTERRUPTIBLE else 1), end
    assert all(error.startswith(kind) and cause in error for error in errors), errors
    if backend in INTERRUPTIBLE:
        assert all(fact["seconds"] < within for fact in end.facts if "error" in fact)
        assert [fact["closed"] < 3 for fact in end.facts if "closed" in fact] == [True] * len(errors)
    else:
        assert "cannot be interrupted" in end.stderr


@pytest.mark.parametrize(("fault", "cause"), [("late", MISSED), ("stopped", "rank 2 never arrived or answered")])
def test_a_rank_that_does_not_come_is_named(job, backend, fault, cause):
    with job(fault) as process:
        end = ending(process)
    assert_reported(end, backend, "CommTimeoutError: all_reduce(float32[3], sum) failed on rank", cause, TIMEOUT + 5)
    assert TIMEOUT < end.seconds < TIMEOUT + 15
    assert bool(re.search(STACK, "".join(end.errors()) + end.stderr)) == (fault == "late"), end


def test_a_rank_that_finds_its_peer_gone_after_a_timeout_shows_the_stack_too(tmp_path):
    with by_hand(tmp_path, "gloo", "one by one") as ranks:
        first = ending(ranks[1])
        (tmp_path / "rank 1 has ended").touch()
        second = ending(ranks[0])
    for end in (first, second):
        (error,) = end.errors()
        assert error.startswith("CommTimeoutError")
        assert "ranks 0, 2 never arrived at call #2" in error
        assert re.search(STACK, error), error


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("gloo", "async"),
        ("mpi", "async"),
        ("mpi", "backward"),
        ("mpi", "irecv"),
        ("shm", "async"),
        pytest.param("bagua", "backward", marks=pytest.mark.bagua),
    ],
    indirect=["backend"],
)
def test_other_ways_to_wait_are_timed_too(job, backend, call):
    with job("late", call) as process:
        assert_reported(ending(process), backend, "CommTimeoutError", "rank 2 never arrived", TIMEOUT + 5)


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
@pytest.mark.parametrize("call", ["backward", "irecv"])
def test_the_report_comes_through_torch_too(job, call):
    with job("late", call) as process:
        end = ending(process)
    reports = re.findall(
        "CommTimeoutError: .* failed on rank (.) .* rank 2 never arrived", "\n".join([*end.errors(), end.stderr])
    )
    assert (sorted(reports), end.status != 0) == (["0", "1"], True), end


def test_a_skipped_call_is_shown_long_before_the_timeout(job):
    with job("skips", STAND_IN_COMPARES="1") as process:
        end = ending(process)
    output = re.sub(r" at faulty_rank.py:\d+", "", "".join(end.errors()) + end.stderr)
    assert "MismatchError" in output
    assert "#2 differs between ranks:\n  ranks 0, 1: all_reduce(float32[3], sum)\n  rank 2: barrier()" in output
    assert end.status != 0


def test_a_rank_that_exits_early_is_named(job, backend):
    with job("exits") as process:
        end = ending(process)
    assert_reported(end, backend, "PeerLostError", "rank 2 closed without making this call", 10)


@pytest.mark.parametrize(
    ("fault", "status", "report"), [("raises", 1, "the last rank's own fault"), ("killed", 137, "rank 2 was killed")]
)
def test_the_launcher_reports_a_rank_that_fails(job, fault, status, report):
    with job(fault) as process:
        end = ending(process)
    assert (end.status, report in end.stderr, end.seconds < 10) == (status, True, True), end


@pytest.mark.parametrize(
    "backend",
    ["gloo", "shm", *(pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("horovod", "bagua"))],
    indirect=True,
)
@pytest.mark.parametrize(("fault", "cause"), [("killed", "rank 2 died"), ("raises", "rank 2 gave up after an error")])
def test_without_a_launcher_the_peers_name_it(tmp_path, backend, fault, cause):
    with by_hand(tmp_path, backend, fault) as ranks:
        end = ending(*ranks[:2])
    assert len(end.errors()) == 2, end
    assert all(error.startswith("PeerLostError") and cause in error for error in end.errors()), end
    assert end.seconds < 15


def test_ctrl_c_ends_ranks_that_wait_in_a_call(job):
    with job("asleep") as process:
        assert all("ready" in process.stdout.readline() for _ in range(3))
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert finished(process, 20).returncode == 130


def test_a_rank_that_never_starts_is_named(job):
    with job("never starts") as process:
        end = ending(process)
    assert len(end.errors()) == 2
    assert all("CommTimeoutError: init on rank" in error and "rank 2 never arrived" in error for error in end.errors())
    assert all(fact["seconds"] < TIMEOUT + 5 for fact in end.facts)


@pytest.mark.parametrize("backend", ["mpi"], indirect=True)
def test_mpi_init_has_a_deadline_too(job):
    with job("never starts", how="mpiexec") as process:
        end = ending(process)
    assert end.status != 0
    assert "a rank never arrived" in end.errors()[0]


def test_a_port_in_use(tmp_path, backend):
    (tmp_path / "2.pid").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with by_hand(tmp_path, backend, "never starts", ranks=(0, 1), port=port) as ranks:
            end = ending(*ranks)
    first, second = end.errors()
    assert first.startswith(f"LaunchError: Rank 0 cannot listen on port {port}")
    assert second.startswith("CommTimeoutError")
    assert "another program has the port" in second
    assert all(fact["seconds"] < TIMEOUT + 5 for fact in end.facts)


def test_a_missing_rank_0_is_named(tmp_path):
    (tmp_path / "0.pid").touch()
    with by_hand(tmp_path, "gloo", "late", ranks=(1, 2)) as ranks:
        end = ending(*ranks)
    assert ["rank 0 never arrived" in error for error in end.errors()] == [True, True]
    assert end.stderr == ""


@pytest.mark.parametrize("backend", LENIENT, indirect=True)
def test_a_mismatch_that_is_found_at_exit_fails_the_job(job):
    with job("differs") as process:
        end = ending(process)
    assert end.status == 1
    assert "call #2 differs between ranks:" in end.stderr


def test_rank_0_may_work_on_for_longer_than_the_timeout(job):
    with job("none") as process:
        end = ending(process)
    assert (end.status, end.errors(), end.stderr) == (0, [], "")


@pytest.mark.parametrize("name", ["gloo", "mpi"])
def test_a_rank_without_descriptors_says_so_briefly(script, name):
    program = script("""
        import resource
        comm = commlayer.init(timeout=8)
        resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))
        for _ in range(100):
            comm.split(0).barrier()
    """)
    with started(*launcher("run"), "--backend", name, program) as job:
        errors = finished(job).stderr
    assert "Too many open files" in errors
    assert len(errors.splitlines()) < 300
