"""Jobs across two hosts, which are network namespaces."""

import contextlib
import json
import re
import time

import pytest

from tests.support import clusters
from tests.support.programs import COMMLAYER, ROOT, finished, launcher, started, succeeds

pytestmark = pytest.mark.root

EXAMPLE = (ROOT / "examples" / "partial_fc.py", "--epochs", 2)
BACKENDS = ["gloo", "mpi", pytest.param("horovod", marks=pytest.mark.horovod)]


@pytest.fixture
def hosts(tmp_path):
    with clusters.two_hosts(tmp_path) as hosts:
        yield hosts


@contextlib.contextmanager
def across(hosts, backend, *command):
    """Start a rank on each host, and give the launchers."""
    run = (*COMMLAYER, "run", "--backend", backend)
    with contextlib.ExitStack() as stack:
        if backend == "mpi":
            hostfile = hosts.remote_shell.with_name("my hosts")
            hostfile.write_text("# One rank each.\n" + "".join(f"{address}:1\n" for address in hosts.addresses))
            env = hosts.for_mpiexec
            yield [stack.enter_context(started(*hosts.on(0), *run, "-n", 2, "--hostfile", hostfile, *command, env=env))]
        else:
            place = ("--nnodes", 2, "--master-addr", hosts.addresses[0], "--node-rank")
            yield [stack.enter_context(started(*hosts.on(index), *run, *place, index, *command)) for index in range(2)]


def result(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return [float(number) for number in re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1])][:2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_example_trains_as_on_one_host(hosts, backend):
    with across(hosts, backend, *EXAMPLE) as launchers:
        done = [finished(each) for each in launchers]
    assert done[-1].returncode == 0, "".join(each.stderr for each in done)
    assert result(done[0]) == pytest.approx(result(succeeds(*launcher("run"), "--backend", "mpi", *EXAMPLE)), rel=1e-3)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_the_benchmark_spans_them(hosts, backend, tmp_path):
    flags = ("-e", "1K", "--seconds", 0.001, "--json", tmp_path / "run.json")
    with across(hosts, backend, "-m", "commlayer", "bench", *flags) as launchers:
        assert {finished(each).returncode for each in launchers} == {0}
    rows = json.loads((tmp_path / "run.json").read_text())["results"]
    assert {(row["backend"], row["world_size"], row["wrong"]) for row in rows} == {(backend, 2, 0)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cut_link_gives_the_timeout_report(hosts, backend, script):
    program = script("""
        comm = commlayer.init(timeout=6)
        comm.barrier()
        comm.rank or print("ready", flush=True)
        for _ in range(600):
            comm.all_reduce(torch.ones(3))
            time.sleep(0.1)
    """)
    with across(hosts, backend, program) as launchers:
        assert launchers[0].stdout.readline() == "ready\n"
        hosts.cut()
        start = time.monotonic()
        report = next(line for line in launchers[0].stderr if "CommTimeoutError" in line)
        assert time.monotonic() - start < 6 + 5
        assert "failed on rank 0" in report
        assert "rank 1 never arrived or answered" in report
        if backend != "mpi":  # mpiexec waits for the host that it has lost.
            assert [finished(each).returncode for each in launchers] == [1, 1]


def test_a_subgroup_knows_whether_it_is_on_one_host(hosts, script):
    program = script("""
        comm = commlayer.init()
        parts = [comm, comm.split(comm.rank // 2), comm.split(comm.rank % 2)]
        print([(part.context.group.one_host, part.all_reduce(torch.tensor(1)).item()) for part in parts])
    """)
    with across(hosts, "gloo", "-n", 2, program) as launchers:
        outputs = [finished(each).stdout for each in launchers]
    assert outputs == ["[(False, 4), (True, 2), (False, 2)]\n" * 2] * 2
