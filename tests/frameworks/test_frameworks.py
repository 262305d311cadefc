"""Each framework trains over commlayer to the weights that it reaches on torch's own gloo."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tests.support.programs import launcher, run, succeeds

pytestmark = pytest.mark.matrix

SCRIPT = Path(__file__).with_name("train.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("The frameworks are not installed. To add them: make frameworks")

    @functools.cache
    def train(framework, *words, init=False, **env):
        folder = tmp_path_factory.mktemp(framework)
        succeeds(*words, SCRIPT, framework, folder, *["init"] * init, env=OFFLINE | env, cwd=folder, deadline=300)
        (first, backend), (second, _) = (torch.load(folder / f"{rank}.pt") for rank in range(2))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        return first, backend

    return train


def assert_as_on_gloo(train, framework, result):
    native = train(framework, *launcher("commlayer"))
    assert (result[1], native[1]) == ("commlayer", "gloo")
    torch.testing.assert_close(result[0], native[0])


@pytest.mark.parametrize("framework", ["lightning", "fabric", "accelerate", "transformers", "ignite"])
@pytest.mark.parametrize("way", ["redirected to mpi", "after init on shm"])
def test_a_framework(train, framework, way):
    flags = ["--redirect", "--backend", "mpi"] if way == "redirected to mpi" else ["--backend", "shm"]
    result = train(framework, *launcher("commlayer"), *flags, init="--redirect" not in flags)
    assert_as_on_gloo(train, framework, result)


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_framework_follows_the_algorithm(train, framework):
    words, setting = [*launcher("commlayer"), "--redirect", "--backend", "shm"], {"COMMLAYER_ALGORITHM": "bytegrad"}
    compressed, exact = train(framework, *words, **setting)[0], train(framework, *launcher("commlayer"))[0]
    assert not torch.equal(compressed["0.weight"], exact["0.weight"])
    torch.testing.assert_close(compressed, exact, atol=0.05, rtol=0)


def test_lightnings_own_launcher_is_redirected(train):
    result = train("lightning", sys.executable, COMMLAYER_REDIRECT="true", COMMLAYER_BACKEND="shm")
    assert_as_on_gloo(train, "lightning", result)


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("framework", ["lightning", "fabric"])
def test_lightnings_own_launcher_after_init_stops_with_the_cure(framework, tmp_path):
    done = run(sys.executable, SCRIPT, framework, tmp_path, "init", env=OFFLINE, cwd=tmp_path)
    assert done.returncode == 1
    assert "would train apart. Start the script with: commlayer run -n 2" in done.stderr
    assert not list(tmp_path.glob("*.pt"))


SAMPLES = """
    from torch.utils.data import DataLoader
    comm, seen = commlayer.init(), []
    loader = DataLoader(range(32), 2, sampler=getattr(commlayer.data, sys.argv[1])(range(32)))

    import accelerate, ignite.distributed, lightning, pytest
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    ignites = ignite.distributed.auto_dataloader(range(32), batch_size=4, sampler=loader.sampler)
    for divided in (fabric.setup_dataloaders(loader), ignites):
        assert sorted(comm.all_gather(torch.cat(list(divided))).tolist()) == list(range(32))
    assert (accelerator := accelerate.Accelerator()).num_processes == 2
    with pytest.raises(commlayer.UnsupportedError, match="Leave this loader out of prepare"):
        accelerator.prepare(loader)
"""


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("sampler", ["TrainSampler", "EvalSampler"])
def test_no_framework_divides_a_sampler_again(script, sampler):
    succeeds(*launcher("commlayer"), script(SAMPLES), sampler, env=OFFLINE)


def test_lightning_takes_the_launchers_ranks_within_a_slurm_job(train):
    slurm = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0") | {"SLURM_NTASKS": "1"}
    result = train("fabric", *launcher("commlayer"), "--redirect", "--backend", "mpi", **slurm)
    assert_as_on_gloo(train, "fabric", result)


@pytest.mark.usefixtures("train")
def test_torchdatas_loader_resumes_the_sampler(script):
    program = script("""
        import itertools, pytest
        from torchdata.stateful_dataloader import StatefulDataLoader

        commlayer.init()
        for workers in (0, 1):
            first, second = (
                StatefulDataLoader(range(24), 2, sampler=commlayer.data.TrainSampler(range(24)), num_workers=workers)
                for _ in range(2)
            )
            seen = list(itertools.islice(first, 3))
            with pytest.raises(commlayer.UnsupportedError):
                first.sampler.state_dict()
            commlayer.checkpoint.save(sys.argv[1], {"loader": first})
            commlayer.checkpoint.load(sys.argv[1], {"loader": second})
            assert sorted(torch.cat([*seen, *second]).tolist()) == list(range(24))
    """)
    succeeds(sys.executable, program, program.with_name("run"))
