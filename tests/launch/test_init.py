"""init() and close(): in this process, and under each launcher."""

import contextlib
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import commlayer
from tests.support.programs import eventually, finished, free_port, launcher, run, started, succeeds

pytestmark = pytest.mark.slow

REPORT = """
    with commlayer.init({arguments}) as comm:
        total = comm.all_reduce(torch.tensor(comm.rank + 1)).item()
        print(comm.backend, comm.rank, comm.world_size, comm.local_rank, comm.local_world_size, total)
"""


def reports(backend):
    return [f"{backend} {rank} 2 {rank} 2 3" for rank in range(2)]


@contextlib.contextmanager
def by_hand(program, **variables):
    """Start two ranks with no launcher, as a shell script would."""
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | variables
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started(sys.executable, program, env=common | {"RANK": str(r)})) for r in range(2)]


def test_importing_starts_and_loads_nothing():
    code = "import sys, threading, commlayer, commlayer.cli; commlayer.launch.detect({}); "
    code += "print(threading.active_count(), {'torch', 'mpi4py', 'commlayer_mpi'} & set(sys.modules))"
    assert succeeds(sys.executable, "-c", code).stdout == "1 set()\n"


def test_listing_backends_does_not_start_mpi():
    code = "import sys, commlayer; print('mpi' in commlayer.available_backends(), 'mpi4py' in sys.modules)"
    assert succeeds(sys.executable, "-c", code).stdout == "True False\n"


def test_life_of_a_world_of_one():
    threads = threading.active_count()
    for _ in range(2):
        with commlayer.init(device="cpu") as comm:
            assert (comm.backend, comm.rank, comm.world_size, comm.device) == ("gloo", 0, 1, torch.device("cpu"))
            assert commlayer.current() is comm
            assert dist.get_backend() == "gloo"
            comm.all_reduce(torch.ones(1))
            pending = comm.all_reduce(torch.ones(1), "max", async_op=True)
            assert commlayer.init(device="cpu") is commlayer.init("gloo", device="cpu", world_size=1) is comm
            for other in ({"backend": "shm"}, {"timeout": 5}, {"world_size": 2}):
                with pytest.raises(commlayer.ConfigError, match=f"asks for {min(other)} = .* is open with"):
                    commlayer.init(device="cpu", **other)
        assert pending.is_completed()
        assert not dist.is_initialized()
        assert threading.active_count() == threads
        comm.close()
        for async_op in (False, True):
            with pytest.raises(commlayer.ConfigError, match="closed"):
                comm.all_reduce(torch.ones(1), async_op=async_op)
        with pytest.raises(commlayer.ConfigError, match=r"commlayer\.init"):
            commlayer.current()


def test_the_users_code_may_destroy_torchs_group():
    with commlayer.init(device="cpu") as comm:
        dist.destroy_process_group()
        assert comm.all_gather_object(1) == [1]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"backend": "absent"}, commlayer.BackendUnavailableError, "pip install a_library_that_is_not_installed"),
        ({"rank": 1}, commlayer.ConfigError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, commlayer.ConfigError, "rank=2"),
        ({"rank": 0, "world_size": 2}, commlayer.LaunchError, "MASTER_ADDR"),
        ({"init_method": "tcp://localhost"}, commlayer.ConfigError, "a host and a port"),
        ({"init_method": "localhost:1234"}, commlayer.ConfigError, "tcp://HOST:PORT"),
    ],
)
def test_a_failed_init_says_why_and_leaves_nothing_open(arguments, kind, message):
    with pytest.raises(kind, match=message):
        commlayer.init(**arguments)
    commlayer.init(device="cpu").close()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(commlayer.BackendUnavailableError, match=r"'nccl' cannot start.*To fix it"):
        commlayer.init("NCCL")
    with pytest.raises(commlayer.ConfigError, match="sees no GPU"):
        commlayer.init(device="cuda")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(commlayer.LaunchError, match=f"cannot listen on port {port}"):
            commlayer.init(rank=0, world_size=2, init_method=f"tcp://127.0.0.1:{port}")


@pytest.mark.parametrize(("how", "backend"), [("torchrun", "gloo"), ("mpiexec", "gloo"), ("mpiexec", "mpi")])
def test_other_launchers_and_a_second_init(script, how, backend):
    done = succeeds(*launcher(how), script(REPORT.format(arguments=repr(backend)) * 2))
    assert sorted(done.stdout.splitlines()) == sorted(reports(backend) * 2)


@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_no_launcher(script, tmp_path, scheme):
    method = {"env": "env://", "tcp": f"tcp://127.0.0.1:{free_port()}", "file": f"file://{tmp_path}/store"}[scheme]
    arguments = f'rank=int(os.environ.pop("RANK")), world_size=2, init_method="{method}"'
    with by_hand(script(REPORT.format(arguments=arguments))) as ranks:
        assert [finished(rank).stdout.strip() for rank in ranks] == reports("gloo")


def test_an_initialised_torch_distributed_is_used_and_left_open(script, backend):
    program = script(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        with commlayer.init() as comm:
            model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1))
            model(torch.tensor([float(comm.rank)])).backward()
            assert comm.backend == {backend!r}
        t = torch.ones(())
        dist.all_reduce(t)
        print(model.module.weight.grad.item(), t.item())
        dist.destroy_process_group()
    """)
    assert succeeds(*launcher("run"), "--backend", backend, program).stdout == "0.5 2.0\n" * 2


def test_close_is_no_barrier_but_the_stores_host_stays_until_its_peers_are_gone(script, tmp_path):
    program = script(f"""
        comm = commlayer.init()
        if comm.rank == 0:
            comm.close()
            open(r"{tmp_path}/closed", "w").close()
        else:
            while not os.path.exists(r"{tmp_path}/closed"):
                time.sleep(0.05)
            time.sleep(2)
            comm.context.group.store.add("still there", 1)
            open(r"{tmp_path}/used", "w").close()
            time.sleep(600)
    """)
    with by_hand(program) as (host, peer):
        assert eventually((tmp_path / "used").exists)
        assert host.poll() is None
        peer.kill()
        assert finished(host, 30).returncode == 0


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        ("raise KeyError('lost')", 1),
        ("sys.exit(3)", 3),
        ("with comm: raise SystemExit(4)", 4),
    ],
)
def test_a_failing_rank_ends_a_job_under_plain_mpiexec(script, failure, status):
    program = script(f"""
        comm = commlayer.init("mpi")
        if comm.rank == 1:
            {failure}
        comm.barrier()
    """)
    assert run(*launcher("mpiexec"), program, deadline=60).returncode == status


def test_an_exit_that_is_caught_is_no_failure(script):
    program = script("""
        try:
            with commlayer.init("mpi") as comm:
                sys.exit(3)
        except SystemExit:
            time.sleep(1 - comm.rank)
        print("saved")
    """)
    assert succeeds(*launcher("mpiexec"), program).stdout == "saved\n" * 2


def test_a_forked_childs_open_files_are_flushed(script, tmp_path):
    program = script("""
        commlayer.init()
        if os.fork() == 0:
            (log := open(sys.argv[1], "w")).write("kept")
        else:
            os.wait()
    """)
    succeeds(sys.executable, program, tmp_path / "log")
    assert (tmp_path / "log").read_text() == "kept"


def test_a_forked_child_ends_at_once_and_leaves_the_communicator_alone(script, backend):
    program = script("""
        with commlayer.init(timeout=30) as comm:
            comm.all_reduce(torch.ones(1), "max", async_op=True).wait()
            if (child := os.fork()) == 0:
                try:
                    comm.barrier()
                except commlayer.ConfigError as error:
                    sys.exit(7 * ("forked process" in str(error)))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), comm.all_reduce(torch.ones(())).item())
    """)
    assert succeeds(*launcher("run"), "--backend", backend, program, deadline=60).stdout == "7 2.0\n" * 2


@pytest.mark.parametrize(
    ("backend", "call", "cause"),
    [
        ("shm", "comm.all_reduce(torch.ones(2), async_op=True); time.sleep(5)", "rank 1 closed without making this"),
        ("mpi", "torch.distributed.all_gather([torch.ones(1)], torch.ones(1), async_op=True)", "the list has 1"),
    ],
)
def test_a_failed_async_call_that_nobody_waits_for_fails_the_job(script, backend, call, cause):
    program = script(f"comm = commlayer.init()\nif comm.rank == 0: {call}")
    done = run(*launcher("run"), "--backend", backend, program, deadline=60)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_a_timeout_does_not_outlive_its_communicator(script):
    program = script("""
        commlayer.init("shm").close()  # After this, the ranks start together.
        comm = commlayer.init("shm", timeout=3)
        part = comm.split(0)
        try:
            part.barrier() if comm.rank == 0 else time.sleep(4.5)
        except commlayer.CommTimeoutError:
            print("timed out")
        part.close()
        comm.barrier()
    """)
    assert succeeds(*launcher("mpiexec"), program).stdout == "timed out\n"


def test_the_file_store_of_a_killed_job_serves_the_next(script, tmp_path):
    program = script(f"""
        comm = commlayer.init(init_method="file://{tmp_path}/store", timeout=30)
        print(comm.all_reduce(torch.ones(())).item(), flush=True)
        comm.barrier()
        os._exit(0)
    """)
    for _ in range(2):
        with by_hand(program) as ranks:
            assert [finished(rank).stdout for rank in ranks] == ["2.0\n"] * 2


def test_hosts_may_have_counted_their_restarts_differently(script):
    restarts = 'os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]\n'
    with by_hand(script(restarts + "print(commlayer.init(timeout=30).world_size)")) as ranks:
        assert [finished(rank).stdout for rank in ranks] == ["2\n"] * 2


def test_ranks_whose_settings_differ_are_refused(script):
    with by_hand(script('commlayer.init(check=os.environ["RANK"])')) as ranks:
        for rank in ranks:
            assert 'check = false, but rank 1 has backend = "gloo", check = true' in finished(rank).stderr


def test_inherited_variables_never_make_two_worlds_of_one(script):
    done = run(*launcher("mpiexec"), script("commlayer.init()"), env={"RANK": "0", "WORLD_SIZE": "1"})
    assert (done.returncode != 0, "probably inherited" in done.stderr) == (True, True)


def test_a_launcher_that_gives_no_size(script):
    *start, python = launcher("mpiexec")
    command = (*start[:-2], "-pmi-port", *start[-2:], python, script(REPORT.format(arguments='"mpi"')))
    assert "sets PMI_ID, but does not say how many" in run(*command).stderr
    assert sorted(succeeds(*command, env={"WORLD_SIZE": "2"}).stdout.splitlines()) == reports("mpi")


def test_the_gpu_is_chosen_before_mpi_starts(script):
    program = script("""
        def set_device(device):
            print(device, "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized(), flush=True)
            os._exit(0)
        torch.cuda.is_available, torch.cuda.device_count, torch.cuda.set_device = lambda: True, lambda: 2, set_device
        commlayer.init("mpi", device="cuda")
    """)
    assert sorted(run(*launcher("mpiexec"), program).stdout.splitlines()) == ["cuda:0 False", "cuda:1 False"]


@pytest.mark.parametrize("backend", ["mpi", pytest.param("horovod", marks=pytest.mark.horovod)])
def test_torchrun_inside_mpiexec(script, backend):
    done = run(*launcher("mpiexec", 1)[:-1], *launcher("torchrun"), script(REPORT.format(arguments=repr(backend))))
    if backend == "mpi":
        assert "mpiexec started this job's launcher, and not its ranks" in done.stderr
    else:
        assert sorted(done.stdout.splitlines()) == reports(backend), done.stderr
