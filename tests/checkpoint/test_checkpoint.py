import argparse
import collections
import copy
import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

import commlayer
from commlayer import checkpoint, nn
from commlayer.data import TrainSampler
from tests.nn.partial_fc.test_checkpoints import flip_a_bit
from tests.support.backends import pool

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
    assert loaded == {"plain": plain, "rank": comm.rank}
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


@pytest.mark.parametrize("name", ["00000", "00002"])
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


def converts(comm, folder):
    import torch.distributed.checkpoint as dcp

    state = checkpoint.load(folder, build(comm, seed=1))
    (index,) = (i for i, p in enumerate(state["optimizer"].param_groups[0]["params"]) if p is state["head"].weight)
    dcp.save({"mean": state["optimizer"].state_dict()["state"][index]["exp_avg"]}, checkpoint_id=folder / "dcp")
    dcp.load(whole := {"mean": torch.empty(14, 4, dtype=torch.float64)}, checkpoint_id=folder / "dcp")
    assert torch.equal(whole["mean"], checkpoint.read(folder, "optimizer")["state"][index]["exp_avg"])


def test_torchs_checkpoint_gets_every_row_of_an_optimizer_that_has_only_been_loaded(saved):
    pool(2, "gloo").run(converts, saved)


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
    with pytest.raises(commlayer.CheckpointError, match="parametrized weight"):
        checkpoint.save(folder, {"head": torch.nn.utils.parametrizations.weight_norm(nn.PartialFC(4, 6))})
    with pytest.raises(commlayer.CheckpointError, match="a key of its own"):
        checkpoint.save(folder, {"optimizers": [state["optimizer"]]})
    with pytest.raises(ValueError, match=r"\['a'\] on rank 0, but \['b'\] on rank 1"):
        checkpoint.save(folder, {"ab"[comm.rank]: 0})
    with pytest.raises(commlayer.CheckpointError, match=r"rank 1: .* a file system that they share"):
        checkpoint.save(folder.with_name("elsewhere") if comm.rank else folder, state)
    with pytest.raises(commlayer.CheckpointError, match=r"holds a training.* not overwritten"):
        state["head"].save(folder)
    with comm.split(comm.rank) as alone, pytest.raises(commlayer.CheckpointError, match="Pass the head's comm"):
        checkpoint.save(folder.with_name(f"alone {comm.rank}"), state, comm=alone)


def test_a_save_that_fails_loses_nothing_and_leaves_nothing(saved):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in saved.rglob("*")}

    before = everything()
    pool(2, "gloo").run(mistakes_in_saving, saved)
    assert everything() == before


class Average:
    def __init__(self, module):
        self.shadow = [p.detach().clone() for p in module.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def shaped_like_the_head(comm, folder, saves, classes=6, extend=False):
    """The linear layer has the shape of one rank's whole head, and of two ranks' shards once there are 12 classes."""
    torch.manual_seed(saves)
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(4, 6, bias=False), "head": nn.PartialFC(4, classes)})
    weight, optimizer = model.head.weight, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    model.head.register_buffer("zeros", torch.full_like(weight, not saves))
    state = {"model": model, "head": model.head, "ema": Average(model), "optimizer": optimizer, "copy": weight * 2}
    if saves:
        weight.grad = weight.detach() * 3
        optimizer.step()
        checkpoint.save(folder, state)
    else:
        state = checkpoint.load(folder, state, extend=extend)
    rows = weight, state["ema"].shadow[1], state["copy"], model.head.zeros, optimizer.state[weight]["momentum_buffer"]
    return torch.stack([comm.all_gather(t.detach(), uneven=True) for t in rows]), state["ema"].shadow[0]


@pytest.mark.parametrize(("saving", "loading", "classes"), [(2, 2, 6), (1, 3, 6), (2, 3, 12), (3, 1, 7), (3, 2, 2)])
def test_any_tensor_of_the_heads_shape_is_divided_anew(tmp_path, saving, loading, classes):
    saved = pool(saving, "shm").run(shaped_like_the_head, tmp_path, True, classes)[0]
    loaded = pool(loading, "shm").run(shaped_like_the_head, tmp_path, False, classes)
    torch.testing.assert_close(loaded, [saved] * loading, rtol=0, atol=0)
    assert torch.equal(checkpoint.read(tmp_path, "head")["weight"], saved[0][0])
    assert torch.equal(checkpoint.read(tmp_path, "ema")["shadow"][1], saved[0][1])


@pytest.mark.parametrize("loading", [2, 3])
def test_a_whole_training_is_extended(tmp_path, loading):
    saved, _ = pool(2, "shm").run(shaped_like_the_head, tmp_path, True, 7)[0]
    (weight, ema, plain, _, momentum) = loaded = pool(loading, "shm").run(
        shaped_like_the_head, tmp_path, False, 10, True
    )[0][0]
    assert torch.equal(loaded[:, :7], saved)
    assert torch.equal(weight[7:], ema[7:])
    assert torch.equal(2 * weight[7:], plain[7:])
    assert (weight[7:].all(), momentum[7:].any()) == (True, False)


def differing(comm, seed):
    norm, sampler = torch.nn.BatchNorm1d(1), Average(torch.nn.Identity())
    norm.running_mean.fill_(seed)
    sampler.shadow = seed
    generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)
    state = {"norm": norm, "numbers": {"loss": seed / 2, "best": None if seed % 2 else torch.tensor(seed)}}
    return state | {
        "stream": sampler,
        "generators": generators,
        "twister": generators[2].getstate(),
        "host": f"{seed}",
        "pcg": generators[1].bit_generator.state,
    }


def values_of(state):
    first, second, third = state["generators"]
    drawn = torch.rand((), generator=first).item(), second.random(), third.random()
    return state["norm"].running_mean.item(), state["numbers"]["loss"], state["stream"].shadow, state["host"], drawn


def saves_what_differs(comm, folder):
    checkpoint.save(folder, state := differing(comm, comm.rank))
    loaded = checkpoint.load(folder, fresh := differing(comm, 9))
    assert all(ours is theirs for ours, theirs in zip(loaded["generators"], fresh["generators"], strict=True))
    assert values_of(loaded) == values_of(state)


def loads_what_differs(comm, folder):
    state = differing(comm, 9)
    for key in ("stream", "generators", "twister", "host", "pcg"):
        with pytest.raises(commlayer.CheckpointError, match=f"differs between the 3 ranks.* Leave '{key}' out"):
            checkpoint.load(folder, {"norm": state["norm"], key: state[key]})
    with pytest.raises(commlayer.CheckpointError, match="no random state for 2 ranks"):
        checkpoint.load(folder, {}, random_state=True)
    assert state["norm"].running_mean == 9
    loaded = checkpoint.load(folder, {"norm": state["norm"], "numbers": None})
    return state["norm"].running_mean.item(), loaded["numbers"]


def test_what_differs_is_each_ranks_own_or_rank_0s_or_refused(tmp_path):
    pool(3, "shm").run(saves_what_differs, tmp_path)
    assert pool(2, "shm").run(loads_what_differs, tmp_path) == [(0, {"loss": 0, "best": 0})] * 2


def sharded_optimizer(comm, folder, saves, is_sharded):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It does not import on the simulator.

    weights = [torch.nn.Parameter(torch.zeros(size)) for size in (3, 2, 1)]
    options = {"lr": 0.1 if saves else 9, "momentum": 0.5}
    make = (
        functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD) if is_sharded else torch.optim.SGD
    )
    optimizer = make(weights, **options)
    if not saves:
        checkpoint.load(folder, {"optimizer": optimizer})
    for weight in weights:
        weight.grad = torch.full_like(weight, len(weight))
    optimizer.step()
    if saves:
        checkpoint.save(folder, {"optimizer": optimizer})
    return [weight[0].item() for weight in weights]


@pytest.mark.parametrize(("loading", "is_sharded"), [(2, True), (3, True), (2, False)])
def test_zeros_state_loads_on_any_ranks(tmp_path, loading, is_sharded):
    pool(2, "gloo").run(sharded_optimizer, tmp_path, True, True)
    loaded = pool(loading, "gloo").run(sharded_optimizer, tmp_path, False, is_sharded)
    assert loaded == [pytest.approx([-0.45, -0.3, -0.15])] * loading


def draws_after_a_load(comm, folder, keys, random_state):
    torch.manual_seed(1)
    checkpoint.save(folder, {"a": 1, "b": 2})
    saved = torch.rand(())
    checkpoint.load(folder, dict.fromkeys(keys), random_state=random_state)
    return bool(torch.rand(()) == saved)


@pytest.mark.parametrize(
    ("keys", "random_state", "restored"),
    [("ab", None, True), ("a", None, False), ("a", True, True), ("ab", False, False)],
)
def test_the_random_state_returns_with_a_whole_state(tmp_path, keys, random_state, restored):
    assert pool(1, "shm").run(draws_after_a_load, tmp_path, keys, random_state) == [restored]


def keeps_its_tensors(comm, folder):
    scale, rate = torch.nn.Parameter(torch.ones(2)), torch.tensor(0.1)
    state = {"scales": [scale], "optimizer": (optimizer := torch.optim.Adam([scale], lr=rate))}
    for step in range(2):
        scale.sum().backward()
        optimizer.step()
        if step == 0:
            checkpoint.save(folder, state)
            held = [scale, rate, *optimizer.state[scale].values()]
            values = [t.clone() for t in held]
        rate.mul_(2)
    assert checkpoint.load(folder, state)["scales"][0] is scale
    now = [scale, optimizer.param_groups[0]["lr"], *optimizer.state[scale].values()]
    assert [t.data_ptr() for t in now] == [t.data_ptr() for t in held]
    torch.testing.assert_close(now, values, rtol=0, atol=0)


def test_parameters_and_an_optimizers_tensors_are_restored_in_place(tmp_path):
    """A CUDA graph holds their addresses."""
    pool(1, "shm").run(keeps_its_tensors, tmp_path)


def saves_shared_data(comm, folder):
    weight = torch.arange(2.0**22)
    adjacency = torch.sparse_coo_tensor(torch.arange(5000).expand(2, -1), torch.ones(5000), check_invariants=True)
    checkpoint.save(folder, {"weight": weight, "tied": [weight], "copy": weight.clone(), "adjacency": adjacency})
    loaded = checkpoint.load(folder, dict.fromkeys(["weight", "tied", "copy"]))
    return loaded["tied"][0] is loaded["weight"], loaded["copy"].data_ptr() == loaded["weight"].data_ptr()


def test_equal_data_is_stored_once_and_the_ranks_share_the_writing(tmp_path):
    assert pool(2, "shm").run(saves_shared_data, tmp_path) == [(True, False)] * 2
    assert [round(path.stat().st_size / 2**20) for path in tmp_path.glob("*/*.safetensors")] == [8, 8]
    assert all(safetensors.torch.load_file(path) for path in tmp_path.glob("*/*.safetensors"))


def loads_what_may_not_fit(comm, folder):
    model, head = torch.nn.Linear(2, 2), nn.PartialFC(4, 6)
    best, optimizer = Average(model), torch.optim.Adafactor(head.parameters())
    head.weight.grad = torch.ones(6, 4)
    optimizer.step()
    product = (sparse := torch.rand(20, 20).round().to_sparse_csr()) @ sparse  # Its columns are not sorted.
    checkpoint.save(folder, {"best": best, "optimizer": optimizer, "list": [model.bias], "product": product})
    torch.nn.init.zeros_(model.weight)
    saved, best.shadow = best.shadow, [p.detach() for p in model.parameters()]
    loaded = checkpoint.load(folder, {"best": best, "product": None})
    assert (torch.equal(best.shadow[0], saved[0]), model.weight.any()) == (True, False)
    assert torch.equal(loaded["product"].to_dense(), product.to_dense())
    with pytest.raises(commlayer.CheckpointError, match="a parameter or a generator that does not fit"):
        checkpoint.load(folder, {"list": [model.bias, model.weight]})
    larger = nn.PartialFC(4, 8)
    with pytest.raises(commlayer.CheckpointError, match=r"'row_var'\] is neither a number nor shaped like"):
        checkpoint.load(folder, {"optimizer": torch.optim.Adafactor(larger.parameters())}, extend=True)


def test_an_alias_of_the_model_is_not_written_to_and_a_misfit_is_refused(tmp_path):
    pool(1, "shm").run(loads_what_may_not_fit, tmp_path)
