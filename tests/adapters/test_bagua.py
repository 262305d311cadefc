"""Starting Bagua, and the traps in its collectives. The real library runs over the stand-in for CUDA."""

import ast
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commlayer
from tests.support.backends import pool
from tests.support.programs import COMMLAYER, launcher, run, succeeds

pytestmark = pytest.mark.bagua

ON_BAGUA = {"COMMLAYER_BACKEND": "bagua", "COMMLAYER_DEVICE": "auto"}


@pytest.mark.parametrize("how", ["run", "torchrun", "bagua"])
def test_every_launcher_honours_devices_and_a_second_init_works(script, how):
    """Bagua's core refuses a tensor whose GPU is not its communicator's, so the sums prove the index."""
    program = script("""
        before = {name: os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK")}
        for _ in range(2):
            with commlayer.init() as comm:
                model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1))
                model(torch.tensor([comm.rank + 1.0])).backward()
                total = comm.all_reduce(torch.tensor(comm.rank + 1)).item()
                print("result", comm.rank, comm.device.index, total, model.module.weight.grad.item())
        assert before == {name: os.environ.get(name) for name in before}
    """)
    done = succeeds(*launcher(how), program, env=ON_BAGUA | {"COMMLAYER_DEVICES": "2,3"})
    assert sorted(re.findall("result (.*)", done.stdout)) == ["0 2 3 1.5"] * 2 + ["1 3 3 1.5"] * 2
    assert "TypedStorage" not in done.stderr


def test_no_server_is_forked_and_nothing_listens_beyond_loopback(script):
    program = script("""
        import psutil
        with commlayer.init() as comm:
            commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
            me = psutil.Process()
            print((me.children(), {c.laddr.ip for c in me.net_connections() if c.status == "LISTEN"}))
    """)
    done = succeeds(*launcher("bagua"), program, env=ON_BAGUA | {"BAGUA_AUTOTUNE": "1"})
    assert [ast.literal_eval(line) for line in re.findall(r"^\(.*", done.stdout, re.M)] == [([], {"127.0.0.1"})] * 2


def test_without_a_gpu_it_says_so(script):
    done = run(*COMMLAYER, "run", script(""), env=ON_BAGUA | {"PYTHONPATH": ""})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Bagua runs on NVIDIA GPUs only, and torch sees none" in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cpu"}, "does not run with device"),
        ({"bagua": {"algorithm": "bytegard"}}, "did you mean 'bytegrad'"),
        ({"bagua": {"algorithm": "qadam"}}, "algorithm=, with optimizers="),
        ({"algorithm": "half", "bagua": {"algorithm": "bytegrad"}}, "'half' .*, but bagua.algorithm is 'bytegrad'"),
        ({"communication_interval": 2, "bagua": {"communication_interval": 3}}, "the same setting, so remove one"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(commlayer.ConfigError, match=message):
        commlayer.init("bagua", **settings)


def bare_and_ours(comm):
    """Return pairs of what Bagua's own call makes of an input, and what ours does."""
    bagua, raw = comm.context.adapter._bagua, comm.context.adapter._comm

    def both(make, bare, ours):
        first, second = make(), make()
        bare(first)
        ours(second)
        return first.tolist(), second.tolist()

    def numbers():
        return torch.tensor([comm.rank + 2.0])

    def matrix():
        return torch.tensor([[1.0, 10.0], [1.0, 10.0]])

    pairs = {
        name: both(
            numbers, lambda t, op=op: bagua.allreduce_inplace(t, op, raw), lambda t, op=op: comm.all_reduce(t, op)
        )
        for name, op in (("avg", dist.ReduceOp.AVG), ("min", dist.ReduceOp.MIN))
    }
    pairs["column"] = both(
        matrix, lambda m: bagua.allreduce_inplace(m[:, 0], comm=raw), lambda m: comm.all_reduce(m[:, 0])
    )
    with pytest.raises(BaseException, match=r"(?i)dtype|float64"):
        bagua.allreduce_inplace(numbers().double(), comm=raw)
    return pairs


def test_bagua_alone_misreads_torchs_ops_and_ignores_strides():
    assert pool(2, "bagua").run(bare_and_ours)[0] == {
        "avg": ([6], [2.5]),
        "min": ([3], [2]),
        "column": ([[2, 20], [1, 10]], [[2, 10], [2, 10]]),
    }


def test_a_rank_that_is_late_to_connect_is_named_though_bagua_holds_the_gil(script):
    program = script("""
        import ctypes

        class Connecting:  # The stand-in's NCCL is Python, so unlike the real one it would let go of the GIL.
            generate_nccl_unique_id_str = staticmethod(lambda: "id")
            def __init__(self, **_):
                ctypes.PyDLL(None).sleep(100)

        commlayer.init().close()
        comm = commlayer.init(timeout=3)
        sys.modules["bagua_core"].BaguaSingleCommunicatorPy = Connecting
        time.sleep(100 * comm.rank * (sys.argv[1] == "late"))
        comm.context.subgroup([0, 1], "both")
    """)
    for how, report in (("late", "rank 1 never arrived"), ("stuck", "Bagua has not connected rank")):
        assert report in run(*launcher("run"), program, how, env=ON_BAGUA, deadline=60).stderr


def interface_while_connecting(comm):
    core, seen = sys.modules["bagua_core"], []
    real = core.BaguaSingleCommunicatorPy

    def connect(**arguments):
        seen.append(os.environ.get("NCCL_SOCKET_IFNAME"))
        return real(**arguments)

    connect.generate_nccl_unique_id_str = real.generate_nccl_unique_id_str
    with mock.patch.object(core, "BaguaSingleCommunicatorPy", connect):
        comm.split(0).close()
    return seen


def test_nccl_is_told_which_interface_to_use():
    assert pool(2, "bagua").run(interface_while_connecting) == [["lo"]] * 2


def engines_where_one_gpu_is_too_new(comm):
    with mock.patch("host_gpus.MAJOR_CAPABILITY", 8 + comm.rank):
        names = ("gradient_allreduce", "decentralized", "bytegrad")
        models = [commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1), algorithm=name) for name in names]
    return [hasattr(model, "bagua_algorithm") for model in models]


def test_an_algorithm_whose_kernels_do_not_fit_a_gpu_gives_way_to_torchs_ddp():
    assert pool(2, "bagua").run(engines_where_one_gpu_is_too_new) == [[True, True, False]] * 2


def averages_gradients_that_lie_side_by_side(comm):
    net = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 10))
    model = commlayer.nn.DistributedDataParallel(net, bucket_cap_mb=0.3)
    (model(torch.ones(1, 32)).sum() * (comm.rank + 1)).backward()
    assert sys.modules["bagua.torch_api.bucket"].check_contiguous.__module__ == "bagua.torch_api.utils"
    return hasattr(model, "bagua_algorithm"), net[2].bias.grad.unique().tolist()


def test_neighbours_in_memory_are_not_taken_for_one_buffer():
    assert pool(2, "bagua").run(averages_gradients_that_lie_side_by_side) == [(True, [1.5])] * 2


def test_a_name_has_one_meaning_wherever_it_comes_from(script):
    program = script("""
        for argument, settings in [
            ("decentralized", {"communication_interval": 3}),
            (None, {"algorithm": "decentralized", "bagua": {"communication_interval": 3}}),
            (None, {"communication_interval": 3, "bagua": {"algorithm": "decentralized"}}),
        ]:
            with commlayer.init(**settings):
                wrap = commlayer.nn.DistributedDataParallel
                engine = wrap(torch.nn.Linear(1, 1), algorithm=argument).bagua_algorithm
                own = wrap(torch.nn.Linear(1, 1), algorithm=argument, find_unused_parameters=True).algorithm
                mode, interval = engine.peer_selection_mode, engine.communication_interval
                print("result", engine.hierarchical, mode, interval, type(own).__name__)
    """)
    done = succeeds(*launcher("run"), program, env=ON_BAGUA)
    assert re.findall("result (.*)", done.stdout) == ["False all 3 Decentralized"] * 6


@pytest.mark.parametrize(
    ("options", "argument", "message"),
    [
        ({"algorithm": "bytegrad"}, "half", "algorithm is 'half', but the setting bagua.algorithm is 'bytegrad'"),
        ({"communication_interval": 2}, None, "'gradient_allreduce' takes only hierarchical, average"),
    ],
)
def test_settings_that_do_not_fit_the_wrapper(options, argument, message):
    with commlayer.init("bagua", bagua=options), pytest.raises(commlayer.ConfigError, match=message):
        commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1), algorithm=argument)
