"""examples/contrastive.py, against the textbook loss in one process."""

import re
import sys

import pytest
import torch
from torch.nn.functional import cosine_similarity

from commlayer import nn
from examples.contrastive import Encoders, clip_loss
from tests.nn.test_training import UNEVEN, fit
from tests.support.programs import ROOT, launcher, succeeds


def encoders(seed):
    torch.manual_seed(seed)
    return Encoders(5, 4, 3).double()


def batches(world_size):
    generator = torch.Generator().manual_seed(1)
    for sizes in UNEVEN:
        sizes = list(sizes[:world_size])
        yield *(torch.randn(sum(sizes), width, generator=generator, dtype=torch.float64) for width in (5, 4)), sizes


def textbook_loss(images, texts, scale):
    logits = scale * cosine_similarity(images[:, None], texts[None], dim=2)
    return -(logits.log_softmax(0).diagonal().mean() + logits.log_softmax(1).diagonal().mean()) / 2


def in_one_process(world_size):
    model = encoders(0)
    losses = (textbook_loss(*model(images, texts)) for images, texts, _ in batches(world_size))
    return fit(model.parameters(), losses), model.state_dict()


def on_ranks(comm):
    model = nn.DistributedDataParallel(encoders(comm.rank).to(comm.device))
    losses = (
        clip_loss(*model(*(t.split(sizes)[comm.rank].to(comm.device) for t in pair)))
        for *pair, sizes in batches(comm.world_size)
    )
    return fit(model.parameters(), losses), {key: t.cpu() for key, t in model.module.state_dict().items()}


def assert_equals_one_process(ranks):
    for result in ranks.run(on_ranks):
        torch.testing.assert_close(result, in_one_process(ranks.nprocs))


def test_losses_and_weights_equal_one_process(ranks):
    assert_equals_one_process(ranks)


@pytest.mark.matrix
def test_the_script_learns_the_same_on_one_rank_and_three():
    commands = [sys.executable], [*launcher("run", 3), "--backend", "shm"]
    outputs = [succeeds(*command, ROOT / "examples" / "contrastive.py") for command in commands]
    alone, together = ([float(number) for number in re.findall(r"\d+\.\d+", done.stdout)] for done in outputs)
    assert together == pytest.approx(alone, abs=2e-3)
    assert alone[1] > 90
    assert [done.stderr for done in outputs] == ["", ""]
