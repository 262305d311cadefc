import argparse
import collections
import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import commlayer
from commlayer import checkpoint, nn
from commlayer.data import TrainSampler
from tests.nn.partial_fc.test_checkpoints import flip_a_bit
from tests.support.backends import pool
from tests.support.programs import launcher, run

OPTIMIZERS = {
    "AdamW": lambda parameters: commlayer.optim.AdamW(parameters, lr=0.02),
    "torch's SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
}


def build(comm, kind="AdamW", seed=0, classes=7, width=5):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(24, 3, dtype=torch.float64), torch.randint(classes, (24,)))
    torch.manual_seed(seed)
    backbone = torch.nn.Sequential(torch.nn.Linear(3, width), nn.SyncBatchNorm(width), torch.nn.Linear(width, 4))
    model, centres = nn.DistributedDataParallel(backbone.double().to(comm.device)), torch.randn(2 * classes, 4)
    head = nn.PartialFC(4, classes, nn.AdaFace(8, momentum=0.3), sparse=True, sub_centers=2).double()
    head.load_full_weight(centres)
    optimizer = OPTIMIZERS[kind]([*model.parameters(), *head.parameters()])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
    state = {"scheduler": scheduler, "optimizer": optimizer, "model": model, "head": head, "step": 0}
    state |= {"sampler": TrainSampler(data), "scaler": commlayer.optim.GradScaler(growth_interval=2)}
    return dict(reversed(state.items())) if comm.rank % 2 else state


def train(comm, until, folder, kind="AdamW", seed=0, classes=7):
    state, losses = build(comm, kind, seed, classes), []
    if checkpoint.exists(folder):
        state = checkpoint.load(folder, state)
    sampler, scaler, optimizer, head = (state[key] for key in ("sampler", "scaler", "optimizer", "head"))
    for epoch in range(sampler.epoch, 2):
        sampler.set_epoch(epoch)
        for x, labels in DataLoader(sampler.dataset, 6 // comm.world_size, sampler=sampler):
            optimizer.zero_grad()
            losses.append(head(state["model"](x.to(comm.device)), labels))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            state["scheduler"].step()
            state["step"] += 1
            if state["step"] == until:
                checkpoint.save(folder, state)
                rest = state["model"].state_dict(), head.full_weight(), head.margin.state_dict(), scaler.get_scale()
                return [loss.item() for loss in losses], rest
    raise AssertionError("The data ran out.")


def assert_resumes(folder, saving, resuming, stop, *arguments):
    losses, rest = saving.run(train, 7, folder / "unbroken", *arguments)[0]
    saving.run(train, stop, folder / "földer" / "broken", *arguments)
    kind, _, classes = arguments or ("AdamW", 0, 7)
    for resumed in resuming.run(train, 7, folder / "földer" / "broken", kind, 1, classes):
        torch.testing.assert_close(resumed, (losses[stop:], rest), rtol=0, atol=1e-7)


def test_a_run_saved_on_three_ranks_and_resumed_on_two_equals_the_unbroken_one(backend, tmp_path):
    assert_resumes(tmp_path, pool(3, backend), pool(2, backend), 3)


@pytest.mark.parametrize(
    ("saving", "resuming", "stop", "kind", "classes"),
    [(1, 3, 4, "AdamW", 7), (2, 1, 5, "torch's SGD", 7), (3, 2, 1, "AdamW", 2), (1, 3, 1, "torch's SGD", 2)],
)
def test_any_number_of_ranks_resumes_on_another_backend(tmp_path, saving, resuming, stop, kind, classes):
    assert_resumes(tmp_path, pool(saving, "gloo"), pool(resuming, "shm"), stop, kind, 0, classes)


def draw(comm, folder, action):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(comm.rank + 10 * (action is checkpoint.load))
    if action is not None:
        action(folder, {})
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_each_ranks_random_state_returns_on_as_many_ranks(tmp_path):
    saved = pool(3, "shm").run(draw, tmp_path, checkpoint.save)
    assert pool(3, "shm").run(draw, tmp_path, None) == saved == pool(3, "shm").run(draw, tmp_path, checkpoint.load)
    assert not set(pool(2, "shm").run(draw, tmp_path, checkpoint.load)) & set(saved)


def round_trip(comm, folder):
    whole = torch.arange(6.0).view(2, 3)
    tensors = [
        whole,
        whole,
        whole.T,
        whole[1],
        torch.tensor(1j),
        torch.ones(0, 2),
        whole.to_sparse(1),
        whole.bfloat16(),
    ]
    plain = [None, True, 2**70, -float("inf"), "é\n", b"\0", 1j, (1, [2]), {3, 4}, {(1, 2): {5: 6}}, Path("a/b")]
    plain += [
        collections.Counter("aab"),
        torch.float16,
        torch.device("cpu"),
        torch.Size([2]),
        np.float32(0.1),
        np.str_("x"),
    ]
    arrays = [np.arange(6, dtype=">u4").reshape(2, 3).T, np.zeros((0, 2)), np.array(True)]
    checkpoint.save(folder, {"tensors": tensors, "plain": plain, "arrays": arrays, "rank": comm.rank, "unasked": 1})
    loaded = checkpoint.load(folder, dict.fromkeys(["tensors", "plain", "arrays", "rank"]))
    assert loaded["tensors"][2].stride() == whole.T.stride()
    torch.testing.assert_close(loaded.pop("tensors"), tensors, rtol=0, atol=0)
    for ours, theirs in zip(loaded.pop("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert loaded == {"plain": plain, "rank": 0}
    assert list(map(type, loaded["plain"])) == list(map(type, plain))


def test_plain_data_comes_back_as_it_was(tmp_path):
    pool(2, "shm").run(round_trip, tmp_path)


class Trainer:
    """An object that holds a head and its optimizer."""

    def __init__(self, comm):
        self.parts = {key: value for key, value in build(comm).items() if key in ("head", "optimizer")}

    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load_state_dict(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(state[key])


def nested(comm, folder, saves):
    trainer, model = Trainer(comm), torch.nn.Linear(2, 2)
    head, optimizer = trainer.parts["head"], trainer.parts["optimizer"]
    if saves:
        head(torch.ones(1, 4), torch.tensor([1])).backward()
        optimizer.step()
        checkpoint.save(folder, {"trainer": trainer, "model": nn.DistributedDataParallel(model)})
    else:
        checkpoint.save(folder, checkpoint.load(folder, {"trainer": trainer, "model": model}))
        checkpoint.load(folder, {"trainer": trainer, "model": model})
    return head.full_weight(), comm.all_gather(optimizer.state[head.weight]["exp_avg"], uneven=True), model.weight


@pytest.mark.parametrize("saving", [1, 3])
def test_a_head_inside_another_object_and_a_model_outside_its_wrapper(tmp_path, saving):
    expected = pool(saving, "shm").run(nested, tmp_path, True)[0]
    torch.testing.assert_close(pool(2, "shm").run(nested, tmp_path, False), [expected] * 2, rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    pool(3, "gloo").run(train, 1, tmp_path / "saved")
    return tmp_path / "saved"


def refusal(comm, folder, options, extra):
    state = build(comm, seed=1, **options) | extra
    before = copy.deepcopy([state[key].state_dict() for key in ("model", "head")])
    with pytest.raises(commlayer.CheckpointError) as caught:
        checkpoint.load(folder, state)
    torch.testing.assert_close([state[key].state_dict() for key in ("model", "head")], before, rtol=0, atol=0)
    assert not state["optimizer"].state
    return str(caught.value)


def assert_refused(folder, message, extra=None, **options):
    first, second = pool(2, "gloo").run(refusal, folder, options, extra or {})
    assert first == second
    assert message in first


@pytest.mark.parametrize("name", ["00000", "00002", "common"])
@pytest.mark.parametrize(("damage", "message"), [(flip_a_bit, "is damaged"), (Path.unlink, "is missing")])
def test_a_bad_file_is_named_on_every_rank_and_changes_nothing(saved, name, damage, message):
    (file,) = saved.glob(f"*/{name}.safetensors")
    damage(file)
    assert_refused(saved, f"{file} {message}")


def test_a_manifest_may_be_saved_again_by_an_editor_but_not_changed(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    pool(2, "gloo").run(train, 2, saved)
    manifest = (saved / "manifest.json").read_text()
    (saved / "manifest.json").write_text(manifest.replace('"step": 2', '"step": 3'))
    assert_refused(saved, "manifest.json is truncated, damaged")


def test_a_state_that_does_not_fit_is_explained_and_changes_nothing(saved):
    assert_refused(saved, "for 0.weight, the checkpoint has shape [5, 3] and this Sequential has shape [6, 3]", width=6)
    assert_refused(saved, "a head with 14 centres of size 4, but here there are 16", classes=8)
    assert_refused(saved, "has no 'epoch'. Its keys are head, model,", {"epoch": 0})
    assert_refused(saved, "holds 'scaler' as an object, but the state has plain data", {"scaler": None})
    assert_refused(saved.parent / "nowhere", "nowhere is missing")


def loads_another_models_optimizer(comm, folder):
    with pytest.raises(
        commlayer.CheckpointError, match=r"for exp_avg of parameter 0, the checkpoint has shape \[5, 3\]"
    ):
        checkpoint.load(folder, {"optimizer": build(comm, width=6)["optimizer"]})


def test_an_optimizers_state_must_fit_its_parameters(saved):
    pool(2, "gloo").run(loads_another_models_optimizer, saved)


def mistakes_in_saving(comm, folder):
    state = build(comm)
    with pytest.raises(commlayer.CheckpointError, match=r"state\['config'\]\['flags'\] is a Namespace.*plain data"):
        checkpoint.save(folder, {"config": {"flags": argparse.Namespace()}})
    for part in (state["head"].weight, state["head"].state_dict()):
        with pytest.raises(commlayer.CheckpointError, match="Put the head itself"):
            checkpoint.save(folder, {"part": part})
    with pytest.raises(commlayer.CheckpointError, match="parametrized weight"):
        checkpoint.save(folder, {"head": torch.nn.utils.parametrizations.weight_norm(nn.PartialFC(4, 6))})
    with pytest.raises(commlayer.CheckpointError, match="a key of its own"):
        checkpoint.save(folder, {"optimizers": [state["optimizer"]]})
    with pytest.raises(ValueError, match=r"\['a'\] on rank 0, but \['b'\] on rank 1"):
        checkpoint.save(folder, {"ab"[comm.rank]: 0})
    with pytest.raises(commlayer.CheckpointError, match=r"rank 1: .* a file system that they share"):
        checkpoint.save(folder.with_name("elsewhere") if comm.rank else folder, state)
    with pytest.raises(commlayer.CheckpointError, match=r"not the manifest of a head's .* not overwritten"):
        state["head"].save(folder)
    with comm.split(comm.rank) as alone, pytest.raises(commlayer.CheckpointError, match="Pass the head's comm"):
        checkpoint.save(folder.with_name(f"alone {comm.rank}"), state, comm=alone)
    state["optimizer"].state[state["head"].weight]["row_mean"] = torch.ones(len(state["head"].weight), 1)
    with pytest.raises(commlayer.CheckpointError, match=r"'row_mean'\] is neither"):
        checkpoint.save(folder, state)


def test_a_save_that_fails_loses_nothing_and_leaves_nothing(saved):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in saved.rglob("*")}

    before = everything()
    pool(2, "gloo").run(mistakes_in_saving, saved)
    assert everything() == before


def save_step(comm, folder, step):
    checkpoint.save(folder, {"step": step, "head": nn.PartialFC(4, 5), "steps": torch.full((3,), step)})


def load_step(comm, folder):
    state = checkpoint.load(folder, {"step": None, "head": nn.PartialFC(4, 5), "steps": None})
    return state["step"], *state["steps"].tolist()


@pytest.mark.slow
def test_a_kill_at_each_change_to_the_folder_leaves_one_whole_checkpoint(script, tmp_path):
    """A forked child saves, and kills itself at its n-th audited file operation."""
    program = script("""
        import itertools, pathlib
        from commlayer import checkpoint

        def save(folder, step):
            head = commlayer.nn.PartialFC(4, 5)
            checkpoint.save(folder, {"step": step, "head": head, "steps": torch.full((3,), step)})

        for moment in itertools.count():
            folder, events = pathlib.Path(sys.argv[1]) / f"{moment:03}", itertools.count()

            def kill(event, arguments):
                if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

            if (child := os.fork()) == 0:
                commlayer.init("shm")
                save(folder, 1)
                sys.addaudithook(kill)
                save(folder, 2)
                os._exit(0)
            if os.waitpid(child, 0)[1] == 0:
                break
        """)
    assert run(*launcher("run", 1), program, tmp_path / "kills").returncode == 0
    found = [pool(2, "gloo").run(load_step, folder)[0] for folder in sorted((tmp_path / "kills").iterdir())]
    assert found == sorted(found)
    assert min(found.count((1,) * 4), found.count((2,) * 4)) > 3
    assert len(set(found)) == 2
    pool(2, "gloo").run(save_step, crashed := tmp_path / "kills" / "010", 3)
    assert len(list(crashed.iterdir())) == 2
