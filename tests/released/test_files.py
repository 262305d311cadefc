"""What a release stored opens whole. Never change anything under files/.

Release 7fbd087 wrote or read head-adaface, training, training.toml and bench-ddp.json, and release 3ed52e9 the rest.
"""

import csv
import json
import random
import sys
from pathlib import Path

import pytest
import torch

import commlayer
from commlayer import checkpoint, cli, nn
from commlayer.testing import RankPool

FILES = Path(__file__).with_name("files")
WEIGHT = torch.arange(44.0).view(11, 4) / 8


@pytest.fixture(scope="module", params=[1, 2, 3])
def pool(request):
    with RankPool(request.param, backend="gloo", device="cpu") as ranks:
        yield ranks


def loaded(comm, folder, kind):
    head = nn.PartialFC(4, 11)
    optimizer = kind and getattr(commlayer.optim, kind)(head.parameters(), lr=0.1)
    head.load(FILES / folder, optimizer)
    state = optimizer.state[head.weight].items() if kind else ()
    return head.full_weight(), {key: comm.all_gather(t, uneven=True) if t.dim() else t for key, t in sorted(state)}


@pytest.mark.parametrize(
    ("folder", "kind", "state"),
    [
        ("head-alone", None, {}),
        ("head-sgd", "SGD", {"momentum_buffer": -WEIGHT}),
        ("head-adamw", "AdamW", {"exp_avg": WEIGHT + 1, "exp_avg_sq": WEIGHT + 2, "step": torch.tensor(7.0)}),
    ],
)
def test_a_head_checkpoint_of_version_1(pool, folder, kind, state):
    results = pool.run(loaded, folder, kind)
    torch.testing.assert_close(results, [(WEIGHT, state)] * pool.nprocs, rtol=0, atol=0)


def adaptive_head(comm):
    head = nn.PartialFC(4, 11, nn.AdaFace())
    optimizer = commlayer.optim.SGD(head.parameters(), lr=0.1)
    head.load(FILES / "head-adaface", optimizer)
    return state_of(comm, head, optimizer)


def state_of(comm, head, optimizer):
    momentum = comm.all_gather(optimizer.state[head.weight]["momentum_buffer"], uneven=True)
    return head.full_weight(), momentum, head.margin.norm_mean.item(), head.margin.norm_std.item()


def test_a_head_checkpoint_of_version_2(pool):
    torch.testing.assert_close(pool.run(adaptive_head), [(WEIGHT, 2 * WEIGHT, 3.0, 5.0)] * pool.nprocs, rtol=0, atol=0)


def resumed(comm):
    model, head = torch.nn.Linear(4, 11), nn.PartialFC(4, 11, nn.AdaFace())
    optimizer = commlayer.optim.SGD([*model.parameters(), head.weight], lr=0.1)
    sampler = commlayer.data.TrainSampler(range(24), seed=5, shuffle=False)
    objects = {"model": model, "head": head, "optimizer": optimizer, "sampler": sampler}
    state = checkpoint.load(FILES / "training", objects | {"step": 0, "notes": None})
    if comm.world_size == 2:
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(100 + comm.rank)))
        assert random.random() == random.Random(200 + comm.rank).random()
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.5)
    assert (sampler.epoch, list(sampler)) == (3, list(range(6 + comm.rank, 24, comm.world_size)))
    assert state["notes"].pop("history").tolist() == [0, 1, 2]
    notes = {"best": (0.5, None), "name": "é", "raw": b"\0\1", "classes": {1, 2}}
    assert (state["step"], state["notes"]) == (7, notes | {"path": Path("a/b"), "dtype": torch.bfloat16})
    backbone = [t for p in model.parameters() for t in (p.detach(), optimizer.state[p]["momentum_buffer"])]
    return *state_of(comm, head, optimizer), *backbone


def test_a_training_checkpoint_of_version_1(pool):
    expected = WEIGHT, 2 * WEIGHT, 3.0, 5.0, -WEIGHT, 3 * WEIGHT, WEIGHT[:, 0], WEIGHT[:, 1]
    torch.testing.assert_close(pool.run(resumed), [expected] * pool.nprocs, rtol=0, atol=0)


def from_a_state_dict(comm):
    head = nn.PartialFC(4, 11)
    head.load_state_dict(torch.load(FILES / f"head-state-dict-{comm.rank}.pt", weights_only=True))
    return head.full_weight()


@pytest.mark.parametrize("pool", [2], indirect=True)
def test_a_heads_state_dicts(pool):
    torch.testing.assert_close(pool.run(from_a_state_dict), [WEIGHT] * 2, rtol=0, atol=0)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["commlayer", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == 0, output
        return output.out

    return run


def test_benchmark_json_of_version_1(command, tmp_path):
    command("bench", "compare", FILES / "bench.json", "--csv", tmp_path / "rows.csv")
    stored = json.loads((FILES / "bench.json").read_text())["results"]
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert len(rows) == len(stored) == 8
    for row, result in zip(rows, stored, strict=True):
        assert row.items() >= {key: "" if value is None else str(value) for key, value in result.items()}.items()


def test_the_json_of_bench_ddp(command, tmp_path):
    assert "speed-up" in command("bench", "compare", FILES / "bench-ddp.json", "--csv", tmp_path / "rows.csv")
    stored = json.loads((FILES / "bench-ddp.json").read_text())["results"]
    for row, result in zip(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()), stored, strict=True):
        assert row.items() >= {key: "" if value is None else str(value) for key, value in result.items()}.items()


def test_the_training_settings(command):
    settings = json.loads(command("doctor", "--json", "--config", FILES / "training.toml"))["settings"]
    expected = {"redirect": False, "algorithm": "local_sgd", "communication_interval": 4}
    expected |= {"powersgd_rank": 2, "powersgd_start": 3}
    assert {key: settings[key]["value"] for key in expected} == expected


@pytest.mark.parametrize("path", sorted((FILES / "settings").iterdir()), ids=lambda path: path.name)
def test_a_settings_file(command, path):
    settings = json.loads(command("doctor", "--json", "--config", path))["settings"]
    expected = {"backend": "shm", "device": "cpu", "devices": [2, 3], "timeout": 5400, "check": True}
    expected |= {"mpi.cuda_aware": False, "horovod.controller": "gloo", "horovod.cycle_time_ms": 2}
    expected |= {"bagua.algorithm": "decentralized", "bagua.communication_interval": 4}
    assert {key: settings[key]["value"] for key in expected} == expected
