"""A head whose centres are bfloat16."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from commlayer import checkpoint, nn, optim
from commlayer.optim import rows
from tests.nn.partial_fc.test_head import dense_step, in_tiles_of, problem, step
from tests.support.backends import pool


class Float32Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float32, torch.float64):
            self.largest = max(self.largest, result.numel())
        return result


def build(name, classes=61, **options):
    head = nn.PartialFC(32, classes, dtype=torch.bfloat16, **options)
    optimizer = getattr(optim, name)(head.parameters(), lr=0.01, **{"momentum": 0.9} if name == "SGD" else {})
    return {"head": head, "optimizer": optimizer}


def train(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["head"](torch.randn(4, 32), torch.randint(61, (4,))).backward()
        nn.clip_grad_norm_(state["head"].parameters(), 50)
        state["optimizer"].step()
    return state["head"].full_weight()


def largest_float32(comm, name, options, folder):
    with in_tiles_of(100), pytest.MonkeyPatch.context() as patch, Float32Sizes() as sizes:
        patch.setattr(rows, "_CPU_TILE", 3200)
        train(state := build(name, 5000, **options))
        state["head"].predict(torch.ones(1, 32))
        state["head"].save(folder, state["optimizer"])
        state["head"].load(folder, state["optimizer"])
    kept = state["optimizer"].state[state["head"].weight]
    return sizes.largest, {t.dtype for t in (state["head"].weight, *kept.values()) if t.dim()}


@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("AdamW", {"sample_rate": 0.5, "sparse": True})])
def test_the_centres_and_their_state_are_never_held_in_float32(name, options, tmp_path):
    ((largest, dtypes),) = pool(1, "shm").run(largest_float32, name, options, tmp_path)
    assert (largest <= 5000 * 4, dtypes) == (True, {torch.bfloat16})  # Those are the logits.


def resumes(comm, name, options, folder):
    torch.manual_seed(comm.rank)
    train(state := build(name, **options))
    checkpoint.save(folder / "all", state)
    state["head"].save(folder / "head", state["optimizer"])
    # This is how insightface's script saves.
    saved = {"state_dict_softmax_fc": state["head"].state_dict(), "state_optimizer": state["optimizer"].state_dict()}
    torch.save(saved, folder / f"checkpoint_gpu_{comm.rank}.pt")
    random, results = torch.get_rng_state(), [train(state)]
    results.append(train(checkpoint.load(folder / "all", build(name, **options))))
    for source in (folder / "head", folder):
        (state := build(name, **options))["head"].load(source, state["optimizer"])
        torch.set_rng_state(random)
        results.append(train(state))
    return results


def weights_from(comm, folder, name):
    found = []
    for dtype in (torch.bfloat16, torch.float32):
        head = nn.PartialFC(32, 61, dtype=dtype)
        head.load(folder, getattr(optim, name)(head.parameters(), lr=0.01))
        found.append(head.full_weight().float())
    return found


@pytest.mark.parametrize(("name", "options"), [("SGD", {"sample_rate": 0.5, "sparse": True}), ("AdamW", {})])
def test_a_resumed_run_goes_on_bit_for_bit_and_loads_on_other_ranks_and_in_float32(name, options, tmp_path):
    straight, *resumed = pool(2, "shm").run(resumes, name, options, tmp_path)[0]
    torch.testing.assert_close(resumed, [straight] * 3, rtol=0, atol=0)
    assert torch.equal(*pool(3, "shm").run(weights_from, tmp_path / "head", name)[0])


def test_many_samples_of_one_class_all_reach_its_gradient():
    weight, embeddings, _ = problem(5, 2000, 8)
    data = weight.bfloat16(), (embeddings / 100 + 1).float(), torch.zeros(2000, dtype=torch.int64)
    gradient, exact = pool(2, "shm").run(step, *data)[0][1], dense_step(data[0].double(), data[1].double(), data[2])[1]
    assert (gradient - exact).norm() < 0.01 * exact.norm()


def cast_margins(comm):
    with pytest.raises(ValueError, match=r"dtype is torch\.float16.* pass compute_dtype"):
        nn.PartialFC(4, 6, dtype=torch.float16)
    head = nn.PartialFC(4, 6, nn.AdaFace())
    head.margin.norm_mean.fill_(20.001)
    casts = torch.nn.Module.bfloat16, torch.nn.Module.half, torch.nn.Module.double, torch.nn.Module.float
    return [(cast(head).weight.dtype, head.margin.norm_mean.dtype, head.margin.norm_mean.item()) for cast in casts]


def test_no_cast_narrows_a_margins_state():
    value, wide = torch.tensor(20.001).item(), [torch.float64, torch.float32]
    expected = [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), *((each, each) for each in wide)]
    assert pool(1, "shm").run(cast_margins) == [[(*dtypes, value) for dtypes in expected]]
