"""Every backend under every real launcher, and what listens in a job."""

import json
import sys

import pytest

from tests.support import clusters
from tests.support.programs import finished, launcher, run, started, succeeds

pytestmark = pytest.mark.matrix

REPORT = """
    with commlayer.init() as comm:
        total = comm.all_reduce(torch.tensor(comm.rank + 1)).item()
        print("report", comm.backend, comm.rank, comm.world_size, comm.local_rank, comm.local_world_size, total)
"""


def reports(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(line.partition("report ")[2] for line in done.stdout.splitlines() if "report " in line)


def expected(backend):
    return [f"{backend} {rank} 2 {rank} 2 3" for rank in range(2)]


def assert_starts(done, backend, *, with_mpi):
    if backend != "mpi" or with_mpi:
        assert reports(done) == expected(backend)
    else:
        assert done.returncode != 0
        assert "started 2 ranks, but MPI's world has 1" in done.stderr + done.stdout
        assert "commlayer run -n 2 --backend mpi" in done.stderr + done.stdout


@pytest.fixture
def program(script, backend, monkeypatch):
    monkeypatch.setenv("COMMLAYER_BACKEND", backend)
    return script(REPORT)


@pytest.mark.parametrize("how", ["torchrun", "mpiexec"])
def test_torchrun_and_mpich(program, backend, how):
    assert_starts(run(*launcher(how), program), backend, with_mpi=how == "mpiexec")


@pytest.mark.horovod
@pytest.mark.parametrize("backend", ["gloo", "mpi", "horovod"], indirect=True)
def test_horovodrun(program, backend):
    assert_starts(run(*launcher("horovodrun"), program), backend, with_mpi=False)


def test_open_mpi(program, backend):
    done = run(*clusters.open_mpi(2), program)
    if backend == "horovod":  # It is built for MPICH, and brings that along.
        assert done.returncode != 0
        assert "Use the mpiexec of MPICH, or commlayer run" in done.stderr
    else:
        assert reports(done) == expected(backend)


def test_another_mpis_mpiexec_is_named(script):
    done = run(*clusters.open_mpi(2, its_library=False), script(REPORT))
    assert done.returncode != 0
    assert "different MPI libraries" in done.stderr


@pytest.fixture(scope="module")
def slurm():
    with clusters.slurm() as env:
        yield env


@pytest.mark.root
@pytest.mark.parametrize("pmi", ["none", "pmi2"])
def test_srun(slurm, program, backend, pmi):
    done = run("srun", "-n", 2, f"--mpi={pmi}", sys.executable, program, env=slurm)
    assert_starts(done, backend, with_mpi=pmi == "pmi2")


@pytest.mark.root
def test_a_step_that_is_smaller_than_its_allocation(slurm, script):
    assert reports(run("salloc", "-n", 4, "srun", "-n", 2, sys.executable, script(REPORT), env=slurm)) == expected(
        "gloo"
    )


@pytest.mark.root
def test_a_batch_script_that_forgot_srun(slurm, script, tmp_path):
    command = f"{sys.executable} {script(REPORT)}"
    assert run("sbatch", "--wait", "-n", 2, "-o", tmp_path / "out", "--wrap", command, env=slurm).returncode == 1
    assert "Start the program with srun" in (tmp_path / "out").read_text()


@pytest.mark.root
def test_two_jobs_on_one_node_keep_apart(slurm, script, tmp_path):
    """Each stays open until the other has started."""
    program = script(f"""{REPORT}
        open(f"{{os.environ['SLURM_JOB_ID']}}.up", "w").close()
        while sum(name.endswith(".up") for name in os.listdir()) < 2:
            time.sleep(0.1)
    """)
    command = ("srun", "-n", 2, sys.executable, program)
    with started(*command, env=slurm, cwd=tmp_path) as first, started(*command, env=slurm, cwd=tmp_path) as second:
        assert [reports(finished(job)) for job in (first, second)] == [expected("gloo")] * 2


LISTENERS = """
    import json, psutil
    with commlayer.init() as comm:
        comm.split(0).barrier()
        comm.send(torch.ones(1), 1) if comm.rank == 0 else comm.recv(torch.ones(1), 0)
        torch.distributed.barrier()
        ours = [psutil.Process(), *(p for p in psutil.Process().parents() if "commlayer" in p.cmdline()[:3])]
        mpiexec = [p for p in psutil.Process().parents() if "mpiexec" in p.name()]
        def sockets(processes):
            return {c.laddr for p in processes for c in p.net_connections("tcp") if c.status == "LISTEN"}
        listening = {address.ip for address in sockets(ours) - sockets(mpiexec)}  # The ranks inherit MPICH's.
        print(json.dumps(sorted(listening)))
        comm.barrier()
"""


def test_a_job_on_one_host_listens_on_loopback_only(script, backend):
    command = (*launcher("run"), "--backend", backend, script(LISTENERS))
    done = succeeds(*command)
    if backend == "horovod":
        done.stdout += succeeds(*command, env={"COMMLAYER_HOROVOD_CONTROLLER": "gloo"}).stdout
    addresses = {address for line in done.stdout.splitlines() for address in json.loads(line)}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.root
def test_an_srun_that_inherits_the_port_of_an_interactive_shell(slurm, script):
    done = run("srun", "-n", 2, sys.executable, script(REPORT), env=slurm | {"SLURM_PTY_PORT": "1"})
    assert reports(done) == expected("gloo")
