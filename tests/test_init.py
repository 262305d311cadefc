"""init() and close(): in this process, and under each launcher."""

import contextlib
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import commlayer
from tests.programs import eventually, finished, free_port, launcher, run, started, succeeds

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
            with pytest.raises(commlayer.ConfigError, match="is open"):
                commlayer.init()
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
            comm._adapter.group.store.add("still there", 1)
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
