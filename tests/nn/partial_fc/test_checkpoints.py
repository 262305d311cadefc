import copy
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import commlayer
from commlayer import nn
from commlayer.checkpoint import pieces
from tests.nn.partial_fc.test_head import head_with, mine, problem
from tests.support.backends import pool
from tests.support.programs import launcher, run

OPTIMIZERS = {
    "SGD": lambda parameters: commlayer.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda parameters: commlayer.optim.AdamW(parameters, lr=0.05),
    "torch's AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.05, amsgrad=True),
    "SparseAdam": lambda parameters: torch.optim.SparseAdam(list(parameters), lr=0.05),
}
CLASSES = 11


def train(comm, steps, kind="SGD", load=None, save=None, classes=CLASSES):
    """Return the losses, all centres, and all of the optimizer's state."""
    weight, embeddings, labels = problem(classes, 24)
    head = head_with(weight if load is None else -weight, sparse=kind != "torch's AdamW")
    optimizer, losses = OPTIMIZERS[kind](head.parameters()), []
    if load is not None:
        head.load(load, optimizer)
    for step in steps:
        optimizer.zero_grad()
        losses.append(head(mine(comm, embeddings[step::4]), mine(comm, labels[step::4])))
        losses[-1].backward()
        optimizer.step()
    if save is not None:
        with mock.patch.object(pieces, "_PIECE_BYTES", 40):  # So that rows straddle pieces.
            head.save(save, optimizer)
    state = {
        key: comm.all_gather(value, uneven=True) if getattr(value, "ndim", 0) else value
        for key, value in sorted(optimizer.state[head.weight].items())
    }
    return [loss.item() for loss in losses], head.full_weight(), state


def test_training_saved_on_three_ranks_continues_on_two(backend, tmp_path):
    losses, *rest = pool(3, backend).run(train, range(4))[0]
    pool(3, backend).run(train, range(2), "SGD", None, tmp_path)
    for resumed in pool(2, backend).run(train, range(2, 4), "SGD", tmp_path):
        torch.testing.assert_close(resumed, (losses[2:], *rest), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("saving", "resuming", "kind", "classes"),
    [(2, 3, "AdamW", 11), (3, 1, "torch's AdamW", 11), (1, 2, "SparseAdam", 11), (3, 2, "AdamW", 2), (1, 3, "SGD", 2)],
)
def test_any_optimizer_continues_on_another_backend_and_number_of_ranks(tmp_path, saving, resuming, kind, classes):
    losses, *rest = pool(saving, "gloo").run(train, range(4), kind, None, None, classes)[0]
    pool(saving, "gloo").run(train, range(2), kind, None, tmp_path / "a new" / "földer", classes)
    for resumed in pool(resuming, "mpi").run(train, range(2, 4), kind, tmp_path / "a new" / "földer", None, classes):
        torch.testing.assert_close(resumed, (losses[2:], *rest), rtol=0, atol=1e-9)


def loaded(folder, kind="SGD", nprocs=2):
    return pool(nprocs, "gloo").run(train, [], kind, folder)[0][1:]


def test_version_1_loads_and_is_checked(tmp_path):
    weight, mean, square = torch.rand(3, CLASSES, 4)
    shards = [{"file": "a.safetensors", "start": 0, "stop": 2}, {"file": "b.safetensors", "start": 2, "stop": CLASSES}]
    for shard in shards:
        tensors = {"weight": weight, "optimizer.exp_avg": mean, "optimizer.exp_avg_sq": square}
        tensors = {key: t[shard["start"] : shard["stop"]].clone() for key, t in tensors.items()}
        label = {"id": "0123456789abcdef", "start": str(shard["start"]), "stop": str(shard["stop"])}
        safetensors.torch.save_file(tensors, tmp_path / shard["file"], label)
    manifest = {
        "format": "commlayer.PartialFC",
        "version": 1,
        "id": "0123456789abcdef",
        "num_classes": CLASSES,
        "embedding_size": 4,
        "shards": shards,
        "optimizer": {
            "kind": "Adam",
            "rows": ["exp_avg", "exp_avg_sq"],
            "scalars": {"step": {"value": 5.0, "dtype": "float32"}},
        },
    }
    (tmp_path / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8-sig", newline="\r\n")
    state = {"exp_avg": mean.double(), "exp_avg_sq": square.double(), "step": torch.tensor(5.0)}
    torch.testing.assert_close(loaded(tmp_path, "AdamW"), (weight.double(), state), rtol=0, atol=0)
    assert torch.equal(commlayer.checkpoint.read(tmp_path, "head")["weight"], weight)
    shutil.copy(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert_refused(tmp_path, "b.safetensors is not the shard with classes 2 to 10", "AdamW")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest).replace('"a.', '"../a.'))
    assert_refused(tmp_path, "outside its folder", "AdamW")


@pytest.fixture
def saved(tmp_path):
    pool(3, "gloo").run(train, range(1), "SGD", None, tmp_path / "saved")
    return tmp_path / "saved"


def shards_in(folder):
    return sorted(folder.glob("*/*.safetensors"))


def refusal(comm, folder, kind="SGD", classes=CLASSES):
    """Return the message, after checking that the head and its optimizer are as they were."""
    head = nn.PartialFC(4, classes)
    optimizer = OPTIMIZERS[kind](head.parameters())
    head(torch.ones(1, 4), torch.tensor([0])).backward()
    optimizer.step()
    before = copy.deepcopy((head.weight, optimizer.state[head.weight]))
    with pytest.raises(commlayer.CheckpointError) as caught:
        head.load(folder, optimizer)
    torch.testing.assert_close((head.weight, optimizer.state[head.weight]), before, rtol=0, atol=0)
    return str(caught.value)


def assert_refused(folder, message, *arguments):
    first, second = pool(2, "gloo").run(refusal, folder, *arguments)
    assert first == second
    assert message in first


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def from_another_save(path):
    pool(3, "gloo").run(train, range(2), "SGD", None, path.parents[2] / "other")
    shutil.copy(shards_in(path.parents[2] / "other")[-1], path)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "a flipped bit": (flip_a_bit, "is damaged: it does not match its checksum"),
    "missing": (Path.unlink, "is missing"),
    "empty": (lambda path: cut(path, 0), "is damaged"),
    "a byte short": (lambda path: cut(path, -1), "is truncated"),
    "another save's": (from_another_save, "is damaged, or is not the file"),
    "another rank's": (
        lambda path: shutil.copy(path.with_name("00001.safetensors"), path),
        "is damaged, or is not the file",
    ),
    "another program's": (lambda path: safetensors.torch.save_file({"weight": torch.ones(3, 4)}, path), "is damaged"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGES.values(), ids=DAMAGES)
def test_a_bad_shard_is_named_on_every_rank_and_changes_nothing(saved, damage, message):
    last = shards_in(saved)[-1]
    damage(last)
    assert_refused(saved, f"{last} {message}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "has format version 3"),
        ('"version": 2', '"version": 1', "does not match its checksum"),
        ('"kind": "SGD"', '"kind": null', "does not match its checksum"),
        ('"commlayer.checkpoint"', '"web app"', "is not the manifest"),
        ('"crc32"', '"sum"', "it has no 'crc32'"),
        ("}", "", "manifest.json is truncated"),
    ],
)
def test_a_bad_manifest_is_named(saved, old, new, message):
    (saved / "manifest.json").write_text((saved / "manifest.json").read_text().replace(old, new))
    assert_refused(saved, message)


def save_without_optimizer(comm, folder):
    nn.PartialFC(torch.tensor(4), np.int64(CLASSES)).save(folder)


def test_a_checkpoint_of_something_else_is_explained(saved, tmp_path):
    assert_refused(saved, "holds 11 classes of size 4, but the head has 12", "SGD", 12)
    assert_refused(saved, "holds the state of SGD. Load it without this AdamW", "AdamW")
    assert_refused(saved / "manifest.json", "is a file. Pass its folder")
    assert_refused(tmp_path / "nowhere", "nowhere is missing")
    assert_refused(tmp_path, "manifest.json is missing")
    pool(2, "gloo").run(save_without_optimizer, saved)
    assert_refused(saved, "holds no optimizer state")


def mistakes_in_saving(comm, folder):
    head = nn.PartialFC(4, CLASSES)
    optimizer = torch.optim.SGD(head.parameters(), lr=1)
    with pytest.raises(ValueError, match="does not hold the head's weight"):
        head.save(folder, torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1))
    with pytest.raises(ValueError, match="rank 0 passed an optimizer, but rank 1 did not"):
        head.save(folder, None if comm.rank else optimizer)
    with pytest.raises(commlayer.CheckpointError, match=r"rank 1: .* a file system that they share"):
        head.save(folder.with_name("elsewhere") if comm.rank else folder)
    with pytest.raises(commlayer.CheckpointError, match=r"not the manifest .* not overwritten"):
        head.save(folder.parent)
    optimizer.state[head.weight]["callback"] = print
    with pytest.raises(commlayer.CheckpointError, match=r"'callback'\] is a builtin"):
        head.save(folder, optimizer)
    with pytest.raises(commlayer.CheckpointError, match=r"holds a head alone.* not overwritten"):
        commlayer.checkpoint.save(folder, {"head": head})


def test_a_save_that_fails_loses_nothing_and_leaves_nothing(saved):
    (saved.parent / "manifest.json").write_text('{"name": "my app"}')

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in saved.parent.rglob("*")}

    before = everything()
    pool(2, "gloo").run(mistakes_in_saving, saved)
    assert everything() == before


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["pieces.write", "folder.Path.replace"])
def test_a_crash_during_a_save_leaves_the_previous_checkpoint(saved, script, moment):
    before = loaded(saved)
    program = script(f"""
        from commlayer.checkpoint import folder, pieces

        with commlayer.init() as comm:
            if comm.rank == 0:
                {moment} = lambda *_: (time.sleep(0.5), os.kill(os.getpid(), signal.SIGKILL))
            commlayer.nn.PartialFC(4, {CLASSES}).save(sys.argv[1])
    """)
    assert run(*launcher("run"), program, saved).returncode == 137
    assert len(list(saved.glob("shards-*"))) == 2
    torch.testing.assert_close(loaded(saved), before, rtol=0, atol=0)

    (saved / "notes.txt").write_text("mine")
    pool(2, "gloo").run(save_without_optimizer, saved)
    assert [path.name[:5] for path in sorted(saved.iterdir())] == ["manif", "notes", "shard"]
    assert [path.stat().st_mode for path in shards_in(saved)] == [(saved / "notes.txt").stat().st_mode] * 2
