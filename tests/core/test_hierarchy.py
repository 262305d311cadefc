"""Composed backends on two hosts, which are network namespaces."""

import re
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commlayer
from commlayer.core import registry
from commlayer.core.settings import load_settings
from commlayer.testing import Conformance
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, check_cases
from tests.support import clusters
from tests.support.programs import finished

#: Each rank's host. The ranks of the first are dealt out in turn, and rank 0 of the second is not on the small host.
LAYOUTS = {"2+2": (0, 1, 0, 1), "1+3": (0, 0, 1, 0), "3+3": (0, 0, 0, 1, 1, 1)}


@pytest.fixture(scope="module")
def hosts():
    with tempfile.TemporaryDirectory() as folder, clusters.two_hosts(Path(folder)) as hosts:
        yield hosts


@pytest.mark.root
class TestConformance(Conformance):
    examples = 60
    layouts = ("2+2", "1+3")

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("layout", self.layouts, scope="class")
        metafunc.parametrize("backend", ["shm+gloo", "shm+mpi"], scope="class")

    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, hosts, layout, backend):
        with clusters.PoolOnHosts(hosts, LAYOUTS[layout], backend) as pool:
            yield pool


def shares_sent(comm):
    """Return the bytes that this rank's host sends in each call, over the size of the whole tensor."""
    size, length = comm.world_size, 6 * 2**18
    whole, part = torch.ones(length), torch.ones(length // size)
    model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(length // 256, 256, bias=False))
    torchs_model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(length // 256, 256, bias=False))
    calls = {
        "comm.all_reduce": lambda: comm.all_reduce(whole),
        "comm.all_reduce async": lambda: comm.all_reduce(whole, "avg", async_op=True).wait(),
        "comm.all_reduce of bfloat16": lambda: comm.all_reduce(torch.ones(2 * length).bfloat16(), "avg"),
        "comm.all_gather": lambda: comm.all_gather(part),
        "comm.all_gather uneven": lambda: comm.all_gather(part[comm.rank :], uneven=True),
        "comm.reduce_scatter": lambda: comm.reduce_scatter(whole),
        "comm.reduce_scatter uneven": lambda: comm.reduce_scatter(whole[1:]),
        "comm.broadcast": lambda: comm.broadcast(whole, 1),
        "dist.all_reduce": lambda: dist.all_reduce(whole),
        "dist.all_gather": lambda: dist.all_gather(list(whole.chunk(size)), part),
        "dist.reduce_scatter": lambda: dist.reduce_scatter(part, list(whole.chunk(size))),
        "dist.broadcast": lambda: dist.broadcast(whole, 4),
        "all_reduce in DDP": lambda: model(torch.ones(length // 256)).sum().backward(),
        "all_reduce in torch's DDP": lambda: torchs_model(torch.ones(length // 256)).sum().backward(),
    }
    shares = {}
    for name, call in calls.items():
        call()
        shares[name] = clusters.bytes_sent(comm, call) / whole.nbytes
    return shares


def group_of(comm, members):
    return comm.split(0, members.index(comm.rank)) if comm.rank in members else comm.split(None)


def in_subgroups(world):
    """Check each call on groups of several shapes, and name the adapters that they get."""
    if (comm := group_of(world, (0, 3, 4, 1, 5))) is None:  # Its ranks are on hosts 0, 1, 1, 0 and 1.
        return []
    cases = [Case(call, torch.float32, (60_000, 2), root=1) for call in (*MOVEMENTS, *REDUCTIONS)]
    cases.append(Case("all_reduce", torch.int32, (1_200_001,)))  # It is pipelined in three pieces or more.
    adapters = []
    with comm:
        for members in ((0, 1, 2, 3, 4), (4, 3, 1), (1, 2), (0, 4)):
            if (part := group_of(comm, members)) is not None:
                with part:
                    check_cases(part, cases)
                    adapters.append((members, part.backend, type(part.context.adapter).__name__))
    return adapters


class TestThreeRanksOnEachHost(TestConformance):
    """The tests that need six ranks share those of the conformance suite."""

    layouts = ("3+3",)

    def test_each_byte_crosses_the_link_once(self, ranks):
        by_rank = ranks.run(shares_sent)
        for name in by_rank[0]:
            least, most = (0.49, 0.53) if re.search("all_gather|reduce_scatter", name) else (0.99, 1.05)
            assert least < max(shares[name] for shares in by_rank) <= most, name

    def test_a_subgroup_uses_only_the_parts_that_it_needs(self, ranks, backend):
        found = {each for adapters in ranks.run(in_subgroups) for each in adapters}
        outer = backend.removeprefix("shm+").title()
        expected = {(0, 1, 2, 3, 4): f"ShmAnd{outer}", (4, 3, 1): f"ShmAnd{outer}", (1, 2): "Shm", (0, 4): outer}
        assert found == {(members, backend, adapter) for members, adapter in expected.items()}


@pytest.mark.root
@pytest.mark.parametrize(
    ("backend", "fault", "report"),
    [
        ("shm+gloo", "time.sleep(60)", r"(?s)rank 3 never arrived at call #2.*Stack of rank 3 .* in go_wrong"),
        ("shm+mpi", "time.sleep(60)", r"(?s)rank 3 never arrived at call #2.*Stack of rank 3 .* in go_wrong"),
        ("shm+gloo", "os._exit(1)", "PeerLostError: .* rank 3 died"),
        ("shm+gloo", "comm.all_reduce(torch.ones(4))", r"ranks 0-2: all_reduce\(float32\[3\], sum\)\n.*  rank 3: "),
    ],
    ids=["late", "late on MPI", "dead", "different"],
)
def test_a_fault_is_reported_with_global_ranks(hosts, script, backend, fault, report):
    program = script(f"""
        def go_wrong():
            {fault}
        comm = commlayer.init(timeout=12)
        comm.barrier()
        go_wrong() if comm.rank == 3 else comm.all_reduce(torch.ones(3))
    """)
    with hosts.ranks(LAYOUTS["2+2"], backend, program) as processes:
        for rank, done in enumerate(map(finished, processes[:3])):
            assert done.returncode != 0
            # Rank 2 waits in shared memory, and may find that the others have already reported a mismatch and exited.
            is_last = rank == 2 and "all_reduce" in fault and "ranks 0, 1, 3 died" in done.stderr
            assert is_last or re.search(report, done.stderr), done.stderr


def test_on_one_host_it_is_the_inner_backend():
    with commlayer.init("shm+gloo") as comm:
        assert (comm.backend, type(comm.context.adapter)) == ("shm+gloo", registry.load("shm"))


def test_each_part_gets_its_own_settings():
    settings = load_settings({"backend": " SHM + mpi"}, env={"COMMLAYER_MPI_CUDA_AWARE": "false"})
    assert settings.options_of(settings["backend"]) == {"shm": {}, "mpi": {"cuda_aware": False}}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shm+glo", r"did you mean 'shm\+gloo'"),
        ("shm+auto", "no such backend"),
        ("shm+", "no such backend"),
        ("shm+gloo+mpi", "expected one backend, or one for within hosts"),
        ("shm+nccl", "must run on the CPU .* nccl does not"),
        ("shm+minimal", "have subgroups, .* minimal does not"),
        ("mpi+gloo", "mpi can only start on the whole job"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(name, message):
    with pytest.raises(commlayer.CommError, match=message):
        commlayer.init(name)
