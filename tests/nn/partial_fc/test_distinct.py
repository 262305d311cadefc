"""A head notices when the program treats its shards as replicas."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import commlayer
from commlayer import nn
from tests.support.backends import pool


def train(comm, head, between=lambda: None, factor=1, steps=9):
    """Return the step that has raised, and the message."""
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        try:
            labels = head.num_classes - 1 - torch.arange(4) % 2 * (head.num_classes // 2)
            loss = head(torch.randn(4, head.embedding_size, device=comm.device), labels)
        except commlayer.MismatchError as error:
            return step, str(error)
        (loss * factor).backward()
        between()
        optimizer.step()
    return None


def mistreated(comm, how):
    torch.manual_seed(0)
    head = nn.PartialFC(4, 12)
    if how == "broadcast after a load":
        head.load_state_dict(head.state_dict())
        comm.broadcast(head.weight.data)
        return train(comm, head)
    if how == "averaged by hand":
        optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: comm.all_reduce(head.weight.data, "avg"))
        return train(comm, head, lambda: (optimizer.step(), optimizer.zero_grad()))
    if how == "gradients averaged":
        return train(comm, head, lambda: comm.all_reduce(head.weight.grad, "avg"))
    return train(comm, head, factor=1 + (comm.rank == 1))


@pytest.mark.parametrize(
    ("how", "step", "message"),
    [
        ("broadcast after a load", 1, "ranks 0 and 1 are copies of each other. Each rank holds other classes"),
        ("averaged by hand", 2, "ranks 0 and 1 are copies of each other"),
        ("gradients averaged", 2, "got the same gradient. Each rank holds other classes, so leave head.weight out"),
        ("factors differ", 2, "rank 0 multiplies the loss by 1, but rank 1 by 2"),
    ],
)
def test_every_rank_raises_with_the_cure(three_ranks, how, step, message):
    (result,) = set(three_ranks.run(mistreated, how))
    assert result[0] == step
    assert message in result[1]


def starts_equal(comm, classes, factor):
    torch.manual_seed(0)
    head = nn.PartialFC(64, classes)
    torch.nn.init.normal_(head.weight)
    with torch.no_grad():
        for _ in range(3):
            head(torch.randn(1, 64), torch.zeros(1, dtype=torch.int64))
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1] - torch.arange(4) % 2 * (classes > 2)))
    return train(comm, head, factor=factor)


@pytest.mark.parametrize(("classes", "factor"), [(8, 1), (6000, 1), (1, 1), (8, float("inf"))])
def test_shards_may_start_equal_be_empty_or_overflow(classes, factor):
    """With 6,000 classes, no label reaches the rows that are compared first."""
    assert pool(2, "shm").run(starts_equal, classes, factor) == [None, None]


def accumulates_and_averages(comm):
    head = nn.PartialFC(4, 12)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for call in range(4):
        head(torch.randn(4, 4), torch.arange(4)).backward()
        if call == 2:
            comm.all_reduce(head.weight.grad)
            optimizer.step()
    with pytest.raises(commlayer.MismatchError, match="the same gradient"):
        head(torch.randn(4, 4), torch.arange(4))


def test_an_average_is_seen_whichever_call_the_step_follows():
    pool(2, "shm").run(accumulates_and_averages)


def labels_only_the_first_shard(comm):
    torch.manual_seed(0)
    head = nn.PartialFC(4, 12)
    torch.nn.init.normal_(head.weight)
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1] * 0))
    return train(comm, head)


def test_equal_shards_that_no_label_has_reached_are_no_copies():
    assert pool(3, "shm").run(labels_only_the_first_shard) == [None] * 3


def running_mean(comm, reentrant):
    torch.manual_seed(0)
    head, x, labels = nn.PartialFC(4, 6, nn.AdaFace()), torch.randn(8, 4, requires_grad=True), torch.arange(8) % 6
    (head(x, labels) if reentrant is None else checkpoint(head, x, labels, use_reentrant=reentrant)).backward()
    return head.margin.norm_mean, x.grad


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_moves_a_margin_once(reentrant):
    torch.testing.assert_close(*(pool(2, "shm").run(running_mean, each) for each in (reentrant, None)))
