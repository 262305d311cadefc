"""Jobs across two hosts, which are network namespaces."""

import json
import re
import time

import pytest

from tests.support import clusters
from tests.support.programs import ROOT, eventually, finished, launcher, succeeds

pytestmark = pytest.mark.root

EXAMPLE = (ROOT / "examples" / "partial_fc.py", "--epochs", 2)
BACKENDS = ["gloo", "mpi", pytest.param("horovod", marks=pytest.mark.horovod)]


@pytest.fixture
def hosts(tmp_path):
    with clusters.two_hosts(tmp_path) as hosts:
        yield hosts


def result(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return [float(number) for number in re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1])][:2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_example_trains_as_on_one_host(hosts, backend):
    with hosts.launchers(backend, *EXAMPLE) as launchers:
        done = [finished(each) for each in launchers]
    assert done[-1].returncode == 0, "".join(each.stderr for each in done)
    assert result(done[0]) == pytest.approx(result(succeeds(*launcher("run"), "--backend", "mpi", *EXAMPLE)), rel=1e-3)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_the_benchmark_spans_them(hosts, backend, tmp_path):
    flags = ("-e", "1K", "--seconds", 0.001, "--json", tmp_path / "run.json")
    with hosts.launchers(backend, "-m", "commlayer", "bench", *flags) as launchers:
        assert {finished(each).returncode for each in launchers} == {0}
    rows = json.loads((tmp_path / "run.json").read_text())["results"]
    assert {(row["backend"], row["world_size"], row["wrong"]) for row in rows} == {(backend, 2, 0)}


@pytest.mark.parametrize("backend", [*BACKENDS, "shm+gloo", "shm+mpi"])
def test_a_cut_link_ends_every_rank_with_a_report(hosts, backend, script, tmp_path):
    program = script(f"""
        comm = commlayer.init(timeout=12)
        os.dup2(os.open(f"{tmp_path}/{{comm.rank}}.log", os.O_WRONLY | os.O_CREAT), 2)
        comm.barrier()
        comm.rank or print("ready", flush=True)
        for _ in range(600):
            comm.all_reduce(torch.ones(3))
            time.sleep(0.1)
    """)
    ranks_on_each = 2 if "+" in backend else 1
    with hosts.launchers(backend, program, ranks_on_each=ranks_on_each) as launchers:
        assert launchers[0].stdout.readline() == "ready\n"
        hosts.cut()
        start = time.time()
        statuses = {finished(each, 40).returncode for each in launchers}
        assert 0 not in statuses if backend.endswith("mpi") else statuses == {1}  # mpiexec may add its own kills.
        assert eventually(lambda: not hosts.processes(), 10), hosts.processes()
    for host in range(2):
        logs = [tmp_path / f"{host * ranks_on_each + index}.log" for index in range(ranks_on_each)]
        assert all(log.stat().st_mtime < start + 12 + 5 for log in logs)
        reports = [re.search("CommTimeoutError: .* never arrived or answered", log.read_text()) for log in logs]
        # mpiexec kills a host's other ranks as soon as one has ended.
        assert (any if backend.endswith("mpi") else all)(reports), [log.read_text() for log in logs]


def test_a_signal_reaches_the_ranks_of_a_host_file(hosts, script):
    program = script("""
        comm, warnings = commlayer.init(), []
        signal.signal(signal.SIGTERM, lambda *_: warnings.append(True))
        print("ready")
        while not comm.all_reduce(torch.tensor(bool(warnings)), "min"):
            time.sleep(0.1)
        time.sleep(1)
        print("saved")
    """)
    with hosts.launchers("mpi", program) as (process,):
        assert process.stdout.readline() + process.stdout.readline() == "ready\n" * 2
        process.terminate()
        done = finished(process, 40)
    assert (done.returncode, done.stdout) == (143, "saved\n" * 2), done.stderr
    assert eventually(lambda: not hosts.processes(), 10), hosts.processes()


def test_a_subgroup_knows_whether_it_is_on_one_host(hosts, script):
    program = script("""
        comm = commlayer.init()
        parts = [comm, comm.split(comm.rank // 2), comm.split(comm.rank % 2)]
        print([(part.context.group.one_host, part.all_reduce(torch.tensor(1)).item()) for part in parts])
    """)
    with hosts.launchers("gloo", program, ranks_on_each=2) as launchers:
        outputs = [finished(each).stdout for each in launchers]
    assert outputs == ["[(False, 4), (True, 2), (False, 2)]\n" * 2] * 2
