"""Programs that know nothing of commlayer run on the configured backend."""

import json
import sys
import textwrap

import pytest
import torch

from tests.support.programs import COMMLAYER, free_port, launcher, run, succeeds

pytestmark = pytest.mark.slow

TRAINING = """
import json, sys, torch

def train(rank, wrap):
    torch.manual_seed(rank)
    model = torch.nn.Linear(3, 1)
    wrapped, optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
    world = sys.modules.get("commlayer.core.world")
    sys.stdout.write(json.dumps([world.current().backend if world else None, model.weight.tolist()]) + "\\n")
"""
DDP = """
from torch.distributed import init_process_group
import torch.distributed as dist

init_process_group(sys.argv[1])
dist.barrier(dist.new_group(backend=sys.argv[1]))
train(dist.get_rank(), lambda model, optimizer: (torch.nn.parallel.DistributedDataParallel(model), optimizer))
dist.destroy_process_group()
"""
HOROVOD = """
from horovod import torch as same
from horovod.torch.mpi_ops import rank

def wrap(model, optimizer):
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    return model, same.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

hvd.init()
train(rank(), wrap)
"""
PROGRAMS = {"ddp": TRAINING + DDP, "horovod": "import horovod.torch as hvd\n" + TRAINING + HOROVOD}


@pytest.fixture
def program(tmp_path):
    def write(text):
        (path := tmp_path / "program.py").write_text(textwrap.dedent(text))
        return path

    return write


def outcome(done):
    first, second = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('["') or "null" in line)
    assert first == second
    return first[0], torch.tensor(first[1])


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    (path := tmp_path_factory.mktemp("native") / "program.py").write_text(PROGRAMS["ddp"])
    done = succeeds(*launcher("commlayer"), "--backend", "shm", path, "gloo")
    return done, *outcome(done)


def test_without_the_flag_a_backend_that_goes_unused_is_named_once(native):
    done, backend, _ = native
    assert backend is None
    assert done.stderr.count("did not run on shm") == done.stderr.count("--redirect") == 1


@pytest.mark.parametrize(("flags", "text"), [(["--backend", "shm"], "import commlayer; commlayer.init()"), ([], "")])
def test_nothing_is_said_of_a_backend_that_was_used_or_not_named(program, flags, text):
    assert succeeds(*COMMLAYER, "run", *flags, program(text)).stderr == ""


@pytest.mark.parametrize("kind", PROGRAMS)
def test_an_unchanged_script_reaches_the_same_weights(program, native, backend, kind):
    done = succeeds(*launcher("commlayer"), "--redirect", "--backend", backend, program(PROGRAMS[kind]), "nccl")
    assert outcome(done)[0] == backend
    torch.testing.assert_close(outcome(done)[1], native[2])
    assert "--redirect" not in done.stderr


@pytest.mark.parametrize(("name", "backend_name"), [("torchrun", "shm"), ("mpiexec", "mpi")])
def test_the_setting_holds_under_other_launchers(program, native, tmp_path, name, backend_name):
    (tmp_path / "commlayer.toml").write_text(f'backend = "{backend_name}"\nredirect = true\n', encoding="utf-16")
    path = program(PROGRAMS["ddp"])
    backend, weights = outcome(succeeds(*launcher(name), path, "gloo", cwd=tmp_path))
    assert backend == backend_name
    torch.testing.assert_close(weights, native[2])


def test_a_script_that_spawns_its_ranks_and_starts_them_in_several_ways(program, tmp_path):
    path = program(f"""
        import datetime, os, sys, torch, torch.distributed as dist

        def main(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
            for options in (
                dict(),
                dict(backend="cpu:gloo,cuda:nccl", init_method="tcp://127.0.0.1:{free_port()}"),
                dict(backend=dist.Backend.GLOO, init_method="file://{tmp_path}/a", timeout=datetime.timedelta(0, 50)),
                dict(backend="nccl", store=dist.FileStore("{tmp_path}/b", 2)),
            ):
                dist.init_process_group(rank=rank, world_size=2, **options)
                dist.all_reduce(t := torch.ones(1))
                print(dist.get_backend(), sys.modules["commlayer"].current().backend, t.item())
                dist.destroy_process_group()
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank))
            dist.init_process_group("gloo", timeout=dist.default_pg_timeout)
            print(sys.modules["commlayer"].current().context.group.timeout)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """)
    done = succeeds(*COMMLAYER, "run", "--redirect", "--backend", "shm", path)
    assert sorted(done.stdout.splitlines()) == ["0:30:00"] * 2 + ["commlayer shm 2.0"] * 8


def test_a_program_may_use_commlayer_horovod_and_torch_together(program):
    path = program("""
        import horovod.torch as hvd, torch, torch.distributed as dist, commlayer
        hvd.init()
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        dist.all_reduce(t := hvd.allreduce(torch.ones(1), op=hvd.Sum))
        print(commlayer.current().all_reduce(t).item())
        """)
    assert succeeds(*launcher("commlayer"), "--redirect", "--backend", "shm", path).stdout.split() == ["8.0"] * 2


def test_commlayers_own_init_and_the_users_sitecustomize_still_work(program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    path = program("import commlayer, sitecustomize, torch; commlayer.init(); print(torch.distributed.get_backend())")
    done = succeeds(*COMMLAYER, "run", "--redirect", path, env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout.split()[-2:] == ["customised", "gloo"]


@pytest.mark.parametrize(("value", "message"), [("false", ""), ("perhaps", "redirect is 'perhaps'")])
def test_the_hooks_follow_the_settings_value(program, value, message):
    path = program("""
        import torch, commlayer, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.get_backend())
        """)
    done = run(sys.executable, path, env={"COMMLAYER_REDIRECT": value, "COMMLAYER_BACKEND": "shm"})
    assert message in done.stderr
    assert done.stdout == ("" if message else "gloo\n")


FOLLOWING = """
    import sys, pytest, torch, torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.nn.parallel import DistributedDataParallel as DDP

    dist.init_process_group("nccl")
    import commlayer

    class Subclass(DDP):
        def forward(self, x):
            self.algorithm = "its own"
            return super().forward(x)

    def train(wrap):
        torch.manual_seed(0)
        model = wrap(torch.nn.Linear(40, 40).to(commlayer.current().device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(dist.get_rank())
        for _ in range(9):
            optimizer.zero_grad()
            with model.no_sync():
                model(torch.randn(4, 40, device=model.module.weight.device)).square().mean().backward()
            model(torch.randn(4, 40, device=model.module.weight.device)).square().mean().backward()
            optimizer.step()
        return model

    theirs, ours = train(DDP), train(commlayer.nn.DistributedDataParallel)
    assert type(theirs) is DDP and list(theirs.state_dict()) == ["module.weight", "module.bias"]
    for other in (ours, train(Subclass), train(lambda model: DDP(model, process_group=dist.group.WORLD))):
        assert torch.equal(theirs.module.weight, other.module.weight)
    exact = train(lambda model: commlayer.nn.DistributedDataParallel(model, process_group=dist.group.WORLD))
    assert not torch.equal(theirs.module.weight, exact.module.weight)
    if not theirs.runs_an_engine:
        reordered = train(lambda model: DDP(model, process_group=dist.new_group([0, 1])))
        assert torch.equal(theirs.module.weight, reordered.module.weight)
    with pytest.raises(commlayer.ConfigError, match="comm hook"):
        theirs.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(commlayer.ConfigError, match="comm hook"):
        theirs._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
"""


@pytest.mark.parametrize("algorithm", ["decentralized", "local_sgd"])
def test_torchs_ddp_follows_the_algorithm(program, backend, algorithm):
    done = succeeds(
        *launcher("run"), "--redirect", "--backend", backend, program(FOLLOWING), env={"COMMLAYER_ALGORITHM": algorithm}
    )
    engine = "the bagua engine" if (backend, algorithm) == ("bagua", "decentralized") else "torch's DDP"
    assert done.stderr.count(f"commlayer: training on {backend}, with {engine} and {algorithm}.") == 1


def test_without_an_algorithm_ddp_stays_torchs_and_the_defaults_are_not_announced(program):
    path = program("""
        import torch, torch.distributed as dist
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        from torch.nn.parallel import DistributedDataParallel as DDP

        dist.init_process_group()
        (model := DDP(torch.nn.Linear(1, 1))).register_comm_hook(None, fp16_compress_hook)
        with model.join():
            for _ in range(1 + dist.get_rank()):
                model(torch.ones(1)).backward()
        assert DDP.forward.__module__ == DDP.__module__
    """)
    assert succeeds(*launcher("run"), "--redirect", path).stderr == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROGRAMS["horovod"], "can only average gradients"),
        (TRAINING + "torch.distributed.init_process_group(); train(0, lambda *both: both)", "can have no effect"),
    ],
    ids=["horovod", "no wrapper"],
)
def test_an_algorithm_that_cannot_take_effect_is_refused(program, text, message):
    done = run(*launcher("run"), "--redirect", program(text), env={"COMMLAYER_ALGORITHM": "half"})
    assert (done.returncode, "ConfigError" in done.stderr, message in done.stderr) == (1, True, True)


def test_without_the_redirect_an_algorithm_that_goes_unused_is_named(program):
    path = program("""
        import torch
        torch.distributed.init_process_group("gloo")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    """)
    done = succeeds(*launcher("run"), path, env={"COMMLAYER_ALGORITHM": "half"})
    assert done.stderr.count("For it to run half, pass --redirect") == 1
