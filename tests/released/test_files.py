"""What a release stored opens whole. Release 3ed52e9 wrote or read everything under files/, so never change those."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch

import commlayer
from commlayer import cli, nn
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


@pytest.mark.parametrize("path", sorted((FILES / "settings").iterdir()), ids=lambda path: path.name)
def test_a_settings_file(command, path):
    settings = json.loads(command("doctor", "--json", "--config", path))["settings"]
    expected = {"backend": "shm", "device": "cpu", "devices": [2, 3], "timeout": 5400, "check": True}
    expected |= {"mpi.cuda_aware": False, "horovod.controller": "gloo", "horovod.cycle_time_ms": 2}
    expected |= {"bagua.algorithm": "decentralized", "bagua.communication_interval": 4}
    assert {key: settings[key]["value"] for key in expected} == expected
