"""Training on any number of ranks and any backend equals training in one process on the joined batch."""

import pytest
import torch

from commlayer import nn
from tests.nn.partial_fc.test_head import MARGINS
from tests.support import reference

CLASSES, FEATURES, EMBEDDING = 11, 6, 5
#: Each step's batch size by rank.
EVEN = [(4, 4, 4)] * 5
UNEVEN = [(3, 5, 2), (1, 0, 4), (6, 1, 0), (2, 2, 3)]


def make_model(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(FEATURES, 8), torch.nn.Tanh(), torch.nn.Linear(8, EMBEDDING)]
    return torch.nn.Sequential(*layers).double(), torch.randn(CLASSES, EMBEDDING, dtype=torch.float64)


def batches(sizes):
    generator = torch.Generator().manual_seed(1)
    for step in sizes:
        inputs = torch.randn(sum(step), FEATURES, generator=generator, dtype=torch.float64)
        yield inputs, torch.randint(CLASSES, (sum(step),), generator=generator), list(step)


def fit(parameters, losses):
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=5e-4)
    history = []
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return torch.tensor(history, dtype=torch.float64)


def in_one_process(margin, sizes):
    backbone, weight = make_model(0)
    weight.requires_grad_()
    losses = (reference.loss(backbone(inputs), weight, labels, margin) for inputs, labels, _ in batches(sizes))
    return fit([*backbone.parameters(), weight], losses), backbone.state_dict(), weight.detach()


class Whole(torch.nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def on_ranks(comm, margin, sizes, head_inside=False):
    backbone = make_model(comm.rank)[0].to(comm.device)  # Only the wrapper's broadcast makes the replicas equal.
    head = nn.PartialFC(EMBEDDING, CLASSES, margin).double()
    head.load_full_weight(make_model(0)[1])
    if head_inside:
        model = nn.DistributedDataParallel(Whole(backbone, head), device_ids=[comm.device])
    else:
        model = Whole(nn.DistributedDataParallel(backbone), head)
    losses = (
        model(*(t.split(step)[comm.rank].to(comm.device) for t in (inputs, labels)))
        for inputs, labels, step in batches(sizes)
    )
    return fit(model.parameters(), losses), backbone.cpu().state_dict(), head.full_weight().cpu()


def assert_equals_one_process(ranks, margin, sizes, head_inside=False):
    sizes = [step[: ranks.nprocs] for step in sizes]
    expected = in_one_process(margin, sizes)
    for actual in ranks.run(on_ranks, margin, sizes, head_inside):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("margin", MARGINS.values(), ids=MARGINS)
def test_losses_and_weights(ranks, margin):
    assert_equals_one_process(ranks, margin, EVEN)


def test_batches_that_differ_by_rank_and_step(ranks):
    assert_equals_one_process(ranks, nn.ArcFace(), UNEVEN)


def test_a_head_inside_the_wrapped_model_keeps_its_shard(ranks):
    assert_equals_one_process(ranks, nn.ArcFace(), EVEN, head_inside=True)
