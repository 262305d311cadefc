import copy
import pickle

import pytest
import torch
from torch.nn.functional import normalize

import commlayer
from commlayer import nn
from tests import reference


def problem(classes, batch, size=4):
    generator = torch.Generator().manual_seed(classes)
    weight, embeddings = (torch.randn(n, size, generator=generator, dtype=torch.float64) for n in (classes, batch))
    return weight, embeddings, torch.randint(classes, (batch,), generator=generator)


def head_with(weight, **options):
    head = nn.PartialFC(weight.shape[1], len(weight), **options).to(weight.dtype)
    head.load_full_weight(weight)
    return head


def mine(comm, t):
    return t.tensor_split(comm.world_size)[comm.rank]


def step(comm, weight, embeddings, labels, sample_rate=1.0, training=True):
    """Give the loss, and the gradients of all centres and all embeddings."""
    head = head_with(weight, sample_rate=sample_rate).train(training)
    local = mine(comm, embeddings).clone().requires_grad_()
    loss = head(local, mine(comm, labels))
    loss.backward()
    return loss.detach(), *(comm.all_gather(g, uneven=True) for g in (head.weight.grad, local.grad / comm.world_size))


def dense_step(weight, embeddings, labels, drawn=None):
    weight, embeddings = weight.clone().requires_grad_(), embeddings.clone().requires_grad_()
    if drawn is not None:
        labels = torch.searchsorted(drawn, labels)
    loss = reference.loss(embeddings, weight if drawn is None else weight[drawn], labels, nn.ArcFace())
    return loss.detach(), *torch.autograd.grad(loss, (weight, embeddings))


def assert_all_equal(results, expected):
    for actual in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("classes", "batch"), [(11, 7), (2, 5), (7, 1)])
def test_loss_and_gradients_are_exact(ranks, classes, batch):
    data = problem(classes, batch)
    assert_all_equal(ranks.run(step, *data), dense_step(*data))


@pytest.mark.parametrize(("classes", "batch", "rate"), [(100, 6, 0.3), (31, 40, 0.1), (10, 1, 0.05)])
def test_sampling_keeps_the_positives_and_is_exact_on_the_rows_drawn(ranks, classes, batch, rate):
    data = problem(classes, batch)
    results = ranks.run(step, *data, rate)
    drawn = results[0][1].ne(0).any(1).nonzero()[:, 0] if batch > 1 else data[2]
    for shard in torch.arange(classes).tensor_split(ranks.nprocs):
        positives, taken = (set(rows.tolist()) & set(shard.tolist()) for rows in (data[2], drawn))
        assert positives <= taken
        assert len(taken) == max(int(rate * len(shard)), len(positives))
    assert_all_equal(results, dense_step(*data, drawn))


def test_eval_mode_does_not_sample(three_ranks):
    data = problem(40, 6)
    assert_all_equal(three_ranks.run(step, *data, 0.1, False), dense_step(*data))


def draws(comm):
    torch.manual_seed(0)
    head = nn.PartialFC(4, 300, nn.CosFace(scale=1), sample_rate=0.2)
    rows = []
    for _ in range(2):
        head.zero_grad()
        head(torch.ones(1, 4), torch.tensor([0])).backward()
        rows.append(tuple(head.weight.grad.ne(0).any(1).nonzero()[:, 0].tolist()))
    return head.weight[0, 0].item(), *rows, torch.rand(()).item()


def test_ranks_seeded_alike_draw_differently_but_repeatably(three_ranks):
    results = three_ranks.run(draws)
    weights, first, second, afterwards = zip(*results, strict=True)
    assert (len(set(weights)), len(set(first + second)), len(set(afterwards))) == (3, 6, 1)
    assert three_ranks.run(draws) == results


def test_ignored_labels_count_for_nothing(three_ranks):
    weight, embeddings, labels = problem(11, 7)
    labels[:4] = -100
    assert_all_equal(three_ranks.run(step, weight, embeddings, labels), dense_step(weight, embeddings, labels))
    nothing = [torch.zeros((), dtype=torch.float64), torch.zeros_like(weight), torch.zeros_like(embeddings)]
    assert_all_equal(three_ranks.run(step, weight, embeddings, torch.full((7,), -100)), nothing)


def step_with_a_plain_empty_batch(comm, weight, embeddings, labels):
    local = embeddings.clone().requires_grad_() if comm.rank == 0 else torch.empty(0, 4, dtype=torch.float64)
    head_with(weight)(local, labels[: len(local)]).backward()
    return comm.broadcast_object(local.grad)


def test_a_rank_whose_embeddings_need_no_gradient_joins_the_backward_pass(three_ranks):
    data = problem(11, 3)
    assert_all_equal(three_ranks.run(step_with_a_plain_empty_batch, *data), 3 * dense_step(*data)[2])


def test_the_loss_is_never_capped(three_ranks):
    weight, labels = torch.tensor([[-1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), torch.tensor([0])
    loss, *gradients = three_ranks.run(step, weight, weight[1:2], labels)[0]
    assert loss.item() == pytest.approx(64 * (2 + 0.5 * torch.tensor(0.5).sin().item()))
    assert all(gradient.isfinite().all() for gradient in gradients)


def half_precision_step(comm):
    weight, embeddings, labels = problem(11, 6)
    local = mine(comm, embeddings).bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        loss = head_with(weight.float())(local, mine(comm, labels).to(torch.int16))
    loss.backward()
    return loss.item(), local.grad.dtype


def test_half_precision_embeddings_are_scored_in_float32(three_ranks):
    weight, embeddings, labels = problem(11, 6)
    expected = dense_step(weight, embeddings.bfloat16().double(), labels)[0].item()
    assert three_ranks.run(half_precision_step) == [(pytest.approx(expected, rel=1e-5), torch.bfloat16)] * 3


def top_classes(comm, weight, embeddings, k):
    return [comm.all_gather(t, uneven=True) for t in head_with(weight).predict(mine(comm, embeddings), k)]


@pytest.mark.parametrize(("classes", "batch", "k"), [(11, 7, 1), (11, 2, 6), (2, 4, 2)])
def test_predict_gives_the_global_top_k(ranks, classes, batch, k):
    weight, embeddings, _ = problem(classes, batch)
    expected = (normalize(embeddings) @ normalize(weight).T).topk(k)
    assert_all_equal(ranks.run(top_classes, weight, embeddings, k), list(expected))


def state_dicts(comm):
    head = nn.PartialFC(4, 12)
    assert list(head.class_range) == mine(comm, torch.arange(12)).tolist()
    states = comm.all_gather_object(head.state_dict())
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(head)
    other = copy.deepcopy(head)
    torch.nn.init.zeros_(other.weight)
    with pytest.raises(ValueError, match=r"holds classes .* but the state dict has classes"):
        other.load_state_dict(states[comm.rank - 1])
    assert not other.weight.any()
    other.load_state_dict(states[comm.rank])
    return torch.equal(other.weight, head.weight) and "class_range" in states[comm.rank]


def test_only_a_ranks_own_state_dict_loads(three_ranks):
    assert three_ranks.run(state_dicts) == [True] * 3


def mistakes(comm):
    head, embeddings = nn.PartialFC(4, 10), torch.ones(2, 4)
    with pytest.raises(ValueError, match="rank 1 passed the label 10"):
        head(embeddings, torch.tensor([0, 10 if comm.rank == 1 else 1]))
    with pytest.raises(TypeError, match="integers"):
        head(embeddings, torch.zeros(2))
    with pytest.raises(ValueError, match=r"not \[batch, 4\]"):
        head(torch.ones(2, 5), torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=r"needs \[10, 4\]"):
        head.load_full_weight(head.weight)
    with pytest.raises(ValueError, match="sample_rate"):
        nn.PartialFC(4, 10, sample_rate=10)
    with pytest.raises(commlayer.MismatchError, match=r"10 classes .* 11 classes"):
        nn.PartialFC(4, 10 + comm.rank)(embeddings, torch.tensor([0, 1]))
    return head(embeddings, torch.tensor([0, 1])).item()


def test_mistakes_are_named_on_every_rank_and_the_head_goes_on(three_ranks):
    assert len(set(three_ranks.run(mistakes))) == 1
