"""Files in insightface's layouts, written as its training scripts write them."""

import io
import os
import pickle
import tarfile
import zipfile

import pytest
import torch

import commlayer
from commlayer import nn
from tests.nn.partial_fc.test_checkpoints import CLASSES, assert_refused, cut, loaded
from tests.support.backends import pool

WEIGHT = torch.arange(CLASSES * 4.0).view(CLASSES, 4)


def current_layout(folder, ranks, optimizer_class=torch.optim.SGD, **options):
    """Return all ranks' weights and optimizer state, joined."""
    results = []
    for rank, rows in enumerate(WEIGHT.tensor_split(ranks)):
        backbone, head = torch.nn.Linear(4, len(rows)), torch.nn.ParameterDict({"weight": rows.clone()})
        optimizer = optimizer_class([{"params": backbone.parameters()}, {"params": head.parameters()}], 0.1, **options)
        (backbone.weight.sum() + head.weight.square().sum()).backward()
        optimizer.step()
        checkpoint = {
            "epoch": 3,
            "global_step": 300,
            "state_dict_backbone": backbone.state_dict(),
            "state_dict_softmax_fc": head.state_dict(),
            "state_optimizer": optimizer.state_dict(),
            "state_lr_scheduler": torch.optim.lr_scheduler.PolynomialLR(optimizer).state_dict(),
        }
        torch.save(checkpoint, folder / f"checkpoint_gpu_{rank}.pt")
        results.append({"weight": head.weight.detach(), **optimizer.state[head.weight]})
    state = {key: torch.cat([r[key] for r in results]).double() if t.dim() else t for key, t in results[0].items()}
    return state.pop("weight"), state


@pytest.mark.parametrize("ranks", [1, 3, 11])
def test_the_current_layout_with_sgd(tmp_path, ranks):
    expected = current_layout(tmp_path, ranks, momentum=0.9)
    (tmp_path / "model.pt").write_text("the backbone")
    (tmp_path / "._checkpoint_gpu_0.pt").write_text("from a Mac")
    torch.testing.assert_close(loaded(tmp_path), expected, rtol=0, atol=0)


def test_the_current_layout_with_adamw(tmp_path):
    expected = current_layout(tmp_path, 4, torch.optim.AdamW)
    torch.testing.assert_close(loaded(tmp_path, "AdamW"), expected, rtol=0, atol=0)
    assert_refused(tmp_path, "holds the state of Adam")
    assert_refused(tmp_path, "saved without amsgrad", "torch's AdamW")


def test_the_layout_of_state_dicts(tmp_path):
    for rank, rows in enumerate(WEIGHT.tensor_split(3)):
        torch.save({"weight": rows.clone(), "weight_mom": -rows}, tmp_path / f"softmax_fc_gpu_{rank}.pt")
    assert pool(2, "gloo").run(weight_from, tmp_path) == [WEIGHT.tolist()] * 2
    assert_refused(tmp_path, "holds no optimizer state")


def weight_from(comm, folder):
    head = nn.PartialFC(4, CLASSES)
    head.load(folder)
    return head.full_weight().tolist()


@pytest.mark.parametrize(("zipped", "prefix"), [(True, "rank_"), (False, "rank_"), (False, "rank:")])
def test_the_older_layouts(tmp_path, zipped, prefix):
    for rank, rows in enumerate(WEIGHT.tensor_split(3)):
        for name, t in (("weight", rows.clone()), ("weight_mom", -rows)):
            torch.save(t, tmp_path / f"{prefix}{rank}_softmax_{name}.pt", _use_new_zipfile_serialization=zipped)
    try:
        torch.load(tmp_path / f"{prefix}0_softmax_weight.pt", weights_only=True)
    except pickle.UnpicklingError:  # torch 2.16 refuses the format from before 1.6.
        assert_refused(tmp_path, "load it with weights_only=False and save it again")
        return
    torch.testing.assert_close(loaded(tmp_path), (WEIGHT.double(), {"momentum_buffer": -WEIGHT.double()}))
    (tmp_path / f"{prefix}1_softmax_weight_mom.pt").unlink()
    assert_refused(tmp_path, f"{prefix}1_softmax_weight_mom.pt is missing")


def from_another_epoch(path):
    torch.save({**torch.load(path, weights_only=True), "epoch": 2}, path)


@pytest.mark.parametrize(
    ("rank", "damage", "message"),
    [
        (0, os.remove, "is missing"),
        (1, os.remove, "is missing"),
        (2, os.remove, "is missing, or num_classes is wrong"),
        (1, lambda path: cut(path, -30), "is truncated"),
        (1, lambda path: torch.save({"model": 1}, path), "is truncated, damaged or not part"),
        (2, from_another_epoch, "was not saved together"),
        (3, lambda path: os.link(path.with_name("checkpoint_gpu_2.pt"), path), "brings the checkpoint to 14 classes"),
    ],
)
def test_a_bad_file_is_named(tmp_path, rank, damage, message):
    current_layout(tmp_path, 3, momentum=0.9)
    damage(tmp_path / f"checkpoint_gpu_{rank}.pt")
    assert_refused(tmp_path, f"checkpoint_gpu_{rank}.pt {message}")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled_call(path):
    payload = MakesAFolder()
    payload.path = str(path.with_name("ran"))
    torch.save({"state_dict_softmax_fc": {"weight": WEIGHT}, "extra": payload}, path)


def torchscript(path):
    """torch knows such an archive by this one entry."""
    torch.save({}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", b"")


def tar_file(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"), io.BytesIO())


@pytest.mark.parametrize("write", [pickled_call, torchscript, tar_file])
def test_a_file_that_could_run_code_is_refused(tmp_path, write):
    write(tmp_path / "checkpoint_gpu_0.pt")
    assert_refused(tmp_path, "pickled code is not run")
    assert not (tmp_path / "ran").exists()


def test_a_trainings_load_says_whose_folder_it_is(tmp_path):
    current_layout(tmp_path, 2, momentum=0.9)
    with pytest.raises(commlayer.CheckpointError, match=r"insightface's checkpoint. Load its centres with head.load"):
        commlayer.checkpoint.read(tmp_path, "head")
