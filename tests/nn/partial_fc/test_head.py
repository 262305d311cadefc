import copy
import dataclasses
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

import commlayer
from commlayer import nn
from commlayer.nn.partial_fc import centres
from tests.support import reference
from tests.support.backends import pool

MARGINS = {
    "arcface": nn.ArcFace(),
    "straight-through": nn.ArcFace(straight_through=True),
    "cosface": nn.CosFace(),
    "combined": nn.CombinedMargin(32, 1.1, 0.3, 0.2),
}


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


def in_tiles_of(classes):
    return mock.patch.multiple(centres, _CPU_TILE=0, _DEVICE_TILE=0, _LEAST_ROWS=classes)


def step(comm, weight, embeddings, labels, options=None, training=True, tile=3):
    """Return the loss, and the gradients of all centres and all embeddings."""
    head = head_with(weight, **options or {}).train(training)
    local = mine(comm, embeddings).clone().requires_grad_()
    with in_tiles_of(tile):
        loss = head(local, mine(comm, labels))
        (loss * 0.25).backward()
    assert head.weight.grad.is_sparse == head.sparse
    gradients = head.weight.grad.to_dense(), local.grad / comm.world_size
    return loss.detach(), *(comm.all_gather(4 * gradient, uneven=True) for gradient in gradients)


def dense_step(weight, embeddings, labels, drawn=None, margin=MARGINS["arcface"]):
    weight, embeddings = weight.clone().requires_grad_(), embeddings.clone().requires_grad_()
    if drawn is not None:
        labels = torch.searchsorted(drawn, labels)
    loss = reference.loss(embeddings, weight if drawn is None else weight[drawn], labels, margin)
    return loss.detach(), *torch.autograd.grad(loss, (weight, embeddings))


def rows_drawn(gradient):
    return gradient.ne(0).any(1).nonzero()[:, 0]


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
    results = ranks.run(step, *data, {"sample_rate": rate})
    drawn = rows_drawn(results[0][1]) if batch > 1 else data[2]
    for shard in torch.arange(classes).tensor_split(ranks.nprocs):
        positives, taken = (set(rows.tolist()) & set(shard.tolist()) for rows in (data[2], drawn))
        assert positives <= taken
        assert len(taken) == max(int(rate * len(shard)), len(positives))
    assert_all_equal(results, dense_step(*data, drawn))


@pytest.mark.parametrize("margin", MARGINS.values(), ids=MARGINS)
def test_each_margin_is_exact_full_and_sampled_dense_and_sparse(three_ranks, margin):
    data = problem(61, 9)
    for rate, sparse in itertools.product([1.0, 0.4], [False, True]):
        results = three_ranks.run(step, *data, {"margin": margin, "sample_rate": rate, "sparse": sparse})
        assert_all_equal(results, dense_step(*data, rows_drawn(results[0][1]), margin))


@pytest.mark.parametrize(("tile", "budget"), [(1, None), (4, 0), (4, 600), (1000, 0)])
@pytest.mark.parametrize("size", [4, 12])
def test_tiles_and_the_budget_change_nothing(tile, budget, size):
    data = problem(61, 9, size)
    assert_all_equal(pool(2, "gloo").run(step, *data, {"max_logits_bytes": budget}, True, tile), dense_step(*data))


class Allocations(TorchDispatchMode):
    """Notes the size of each tensor that an operation allocates."""

    def __init__(self):
        super().__init__()
        self.elements = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(returned.alias_info for returned in function._schema.returns):
            self.elements.append(result.numel())
        return result


def allocations_beyond_a_tile(comm, batch, budget):
    weight, embeddings, labels = problem(4000, batch, size=16)
    head = head_with(weight, max_logits_bytes=budget)
    with in_tiles_of(250), Allocations() as allocations:
        torch.autograd.grad(head(embeddings.requires_grad_(), labels), (head.weight, embeddings))
        head.predict(embeddings, 2)
        with torch.no_grad():
            head(embeddings, labels)
    return [elements for elements in allocations.elements if elements > 250 * max(batch, 16)]


@pytest.mark.parametrize(
    ("batch", "budget", "logits"),
    [(32, None, [4000 * 32]), (32, 200_000, [750 * 32]), (32, 0, []), (8, None, []), (8, 300_000, [4000 * 8])],
)
def test_only_the_gradient_and_the_logits_within_the_budget_outgrow_a_tile(batch, budget, logits):
    assert pool(1, "gloo").run(allocations_beyond_a_tile, batch, budget) == [[*logits, 4000 * 16]]


def allocations_beside_an_earlier_gradient(comm):
    weight, embeddings, labels = problem(4000, 2, size=16)
    head = head_with(weight)
    head(embeddings, labels).backward()
    with in_tiles_of(250), Allocations() as allocations:
        head(embeddings, labels)
    return max(allocations.elements)


def test_the_forward_pass_takes_no_room_for_a_second_gradient():
    assert pool(1, "gloo").run(allocations_beside_an_earlier_gradient) == [4000 * 2]


def collectives_by_step(comm, sizes):
    head, counts = nn.PartialFC(3, 20, sample_rate=0.5), []
    for by_rank in sizes:
        before = sum(stats["calls"] for stats in comm.stats().values())
        size = by_rank[comm.rank]
        head(torch.ones(size, 3, requires_grad=True), torch.arange(size)).backward()
        counts.append(sum(stats["calls"] for stats in comm.stats().values()) - before)
        head.predict(torch.ones(9, 3))
    return counts


def test_a_step_makes_three_collectives_and_one_more_when_the_batch_grows(three_ranks):
    sizes = [(3, 3, 3), (3, 3, 3), (1, 0, 2), (0, 0, 0), (1, 5, 1), (5, 5, 5)]
    assert three_ranks.run(collectives_by_step, sizes) == [[4, 3, 3, 3, 4, 3]] * 3


def backward_twice(comm, weight, embeddings, labels):
    head = head_with(weight)
    loss = head(embeddings, labels)
    return [torch.autograd.grad(loss, head.weight, retain_graph=True)[0] for _ in range(2)]


@pytest.mark.parametrize("size", [4, 12])
def test_a_retained_graph_gives_the_same_gradient_again(size):
    data = problem(11, 7, size)
    assert_all_equal(pool(1, "gloo").run(backward_twice, *data)[0], dense_step(*data)[1])


def test_eval_mode_does_not_sample(three_ranks):
    data = problem(40, 6)
    assert_all_equal(three_ranks.run(step, *data, {"sample_rate": 0.1}, False), dense_step(*data))


def draws(comm):
    torch.manual_seed(0)
    head = nn.PartialFC(4, 300, nn.CosFace(scale=1), sample_rate=0.2)
    rows = []
    for _ in range(2):
        head.zero_grad()
        head(torch.ones(1, 4), torch.tensor([0])).backward()
        rows.append(tuple(rows_drawn(head.weight.grad).tolist()))
    return head.weight[0, 0].item(), *rows, torch.rand(()).item()


def test_ranks_seeded_alike_draw_differently_but_repeatably(three_ranks):
    results = three_ranks.run(draws)
    weights, first, second, afterwards = zip(*results, strict=True)
    assert (len(set(weights)), len(set(first + second)), len(set(afterwards))) == (3, 6, 1)
    assert three_ranks.run(draws) == results


def test_ignored_labels_count_for_nothing(three_ranks):
    weight, embeddings, labels = problem(11, 7)
    labels[:4] = -100
    expected = dense_step(weight, embeddings, labels)
    embeddings[0] = torch.nan
    assert_all_equal(three_ranks.run(step, weight, embeddings, labels), expected)
    assert_all_equal(
        three_ranks.run(step, weight, embeddings, labels.masked_fill(labels < 0, 255).byte(), {"ignore_index": 255}),
        expected,
    )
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


def test_a_tiny_loss_is_not_rounded_away():
    weight, labels, margin = torch.eye(2), torch.tensor([0]), nn.CosFace(scale=40, margin=0.1)
    loss, *_ = pool(2, "gloo").run(step, weight, weight[:1], labels, {"margin": margin})[0]
    assert loss.item() == pytest.approx(math.exp(-36), rel=1e-4, abs=0)


@pytest.mark.parametrize("margin", MARGINS.values(), ids=MARGINS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_embeddings_equal_or_opposite_to_their_centre_or_zero_stay_finite(margin, dtype):
    weight = torch.cat([problem(40, 1)[0], torch.eye(4), torch.zeros(1, 4)]).to(dtype)
    embeddings, labels = torch.cat([weight, -weight, 0 * weight]), torch.arange(len(weight)).repeat(3)
    weight = weight.to(torch.promote_types(dtype, torch.float32))
    for result in pool(2, "gloo").run(step, weight, embeddings, labels, {"margin": margin})[0]:
        assert result.abs().max() < 1000


def step_under_autocast(comm, *arguments):
    with torch.autocast(comm.device.type if comm.backend == "nccl" else "cpu"):
        return step(comm, *arguments)


@pytest.mark.parametrize(
    ("weights", "embeddings", "labels"),
    [
        (torch.float32, torch.bfloat16, torch.int16),
        (torch.float32, torch.float16, torch.uint8),
        (torch.bfloat16, torch.float32, torch.int8),
        (torch.float32, torch.float64, torch.int32),
    ],
    ids=str,
)
def test_any_dtypes_are_scored_in_float32(three_ranks, weights, embeddings, labels):
    data = [t.to(dtype) for t, dtype in zip(problem(11, 7, size=5), (weights, embeddings, labels), strict=True)]
    expected = dense_step(data[0].double(), data[1].double(), data[2].long())
    for loss, *gradients in three_ranks.run(step_under_autocast, *data[:2], data[2][:, None]):
        assert loss.item() == pytest.approx(expected[0].item(), rel=1e-5)
        for actual, exact, dtype in zip(gradients, expected[1:], (weights, embeddings), strict=True):
            assert actual.dtype == dtype
            assert (actual - exact).abs().max() <= max(2 * torch.finfo(dtype).eps, 1e-4) * exact.abs().max()


def top_classes(comm, weight, embeddings, k):
    with in_tiles_of(3):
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
    with pytest.raises(ValueError, match="rank 2 passed the label -1"):
        head(embeddings, torch.tensor([-1 if comm.rank == 2 else 1, 0]))
    with pytest.raises(ValueError, match="max_logits_bytes is '1GB'"):
        nn.PartialFC(4, 10, max_logits_bytes="1GB")
    with pytest.raises(commlayer.MismatchError, match=r"of 4 x .* of 5 x"):
        nn.PartialFC(4 + comm.rank, 10)(torch.ones(2, 4 + comm.rank), torch.tensor([0, 1]))
    with pytest.raises(commlayer.MismatchError, match=r"k = 1\) on rank 0, .*k = 2\) on rank 1"):
        head.predict(embeddings, 1 + comm.rank)
    with pytest.raises(commlayer.MismatchError, match=r"scale = 8, .*scale = 9, "):
        nn.PartialFC(4, 10, nn.ArcFace(8 + comm.rank))(embeddings, torch.tensor([0, 1]))
    with pytest.raises(TypeError, match=r"num_classes is 20\.0, not an integer"):
        nn.PartialFC(4, 2e1)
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


def with_options_that_differ(comm):
    differing = [
        {"margin": nn.CosFace(margin=0.4 if comm.rank else 0.1)},
        {"margin": nn.CosFace(margin=0.5) if comm.rank else nn.ArcFace()},
        {"margin": nn.ArcFace(straight_through=comm.rank == 2)},
        {"sample_rate": 0.5 if comm.rank else 1},
        {"sparse": comm.rank == 1},
    ]
    batch = torch.ones(2, 4), torch.tensor([0, 5])
    for options in differing:
        with pytest.raises(commlayer.MismatchError, match="PartialFC differs between ranks"):
            nn.PartialFC(4, 6, **options)(*batch)
    with pytest.raises(commlayer.MismatchError, match=r"sample rate in this step = 0\.5"):
        nn.PartialFC(4, 6, sample_rate=0.5).train(comm.rank == 0)(*batch)
    return nn.PartialFC(4, 6, nn.CosFace(64 if comm.rank else 64.0), max_logits_bytes=comm.rank)(*batch).item()


def test_heads_whose_options_differ_have_no_loss(three_ranks):
    assert len(set(three_ranks.run(with_options_that_differ, deadline=30))) == 1


@dataclasses.dataclass(frozen=True)
class Shifted(nn.Margin):
    shift: object = None

    def __call__(self, cosine):
        return cosine - (0.4 + 0.05 * torch.randn_like(cosine) if self.shift is None else self.shift)


def with_a_margin_to_learn(comm):
    for margin in (
        Shifted(shift=torch.tensor(0.3, requires_grad=True)),
        Shifted(torch.nn.Parameter(torch.ones(())), 0),
    ):
        with pytest.raises(TypeError, match="Shifted uses a tensor that requires a gradient"):
            nn.PartialFC(4, 9, margin)(torch.ones(1, 4), torch.tensor([0]))
    comm.barrier()


def test_a_margin_that_would_never_learn_is_refused_on_all_ranks(three_ranks):
    three_ranks.run(with_a_margin_to_learn, deadline=30)


def step_with_a_random_margin(comm, weight, embeddings, labels):
    head = head_with(weight, margin=Shifted())
    torch.manual_seed(0)
    return head(mine(comm, embeddings), mine(comm, labels)).item(), torch.rand(()).item()


def test_a_random_margin_draws_as_in_one_process_and_keeps_the_ranks_generators_equal():
    data = problem(11, 7)
    (expected,) = pool(1, "gloo").run(step_with_a_random_margin, *data)
    assert pool(3, "gloo").run(step_with_a_random_margin, *data) == [pytest.approx(expected)] * 3


def sparse_gradient(comm):
    head, addresses = nn.PartialFC(4, 40, sample_rate=0.5, sparse=True), []
    head.weight.register_hook(lambda gradient: addresses.append(gradient._values().data_ptr()))
    head(torch.ones(1, 4), torch.tensor([0])).backward()
    return head.weight.grad.is_coalesced(), addresses == [head.weight.grad._values().data_ptr()]


def test_a_sparse_gradient_is_stored_with_no_copy_and_is_known_to_be_coalesced():
    assert pool(1, "gloo").run(sparse_gradient) == [(True, True)]


def with_more_threads_in_the_backward_pass(comm, weight, embeddings, labels):
    head = head_with(weight)
    with mock.patch.multiple(centres, _CPU_TILE=21, _LEAST_ROWS=1):
        loss = head(embeddings, labels)
        with mock.patch.object(torch, "get_num_threads", return_value=2):
            return torch.autograd.grad(loss, head.weight)[0]


def test_the_backward_pass_keeps_the_tiles_of_the_forward_pass():
    data = problem(11, 7)
    assert_all_equal(pool(1, "gloo").run(with_more_threads_in_the_backward_pass, *data), dense_step(*data)[1])
