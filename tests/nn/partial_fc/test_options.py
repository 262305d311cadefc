"""The head's options, alone and together, against the dense reference."""

import copy
import itertools

import pytest
import torch

import commlayer
from commlayer import nn
from commlayer.nn.partial_fc import products
from tests.nn.partial_fc.test_head import in_tiles_of, mine, problem, rows_drawn
from tests.support import reference
from tests.support.backends import pool


class MagFace(nn.AdaptiveMargin):
    """With a slope to learn, so that every kind of gradient is there."""

    def __init__(self):
        super().__init__(16)
        self.slope = torch.nn.Parameter(torch.tensor(0.05))

    def forward(self, cosine, norm):
        return torch.cos(cosine.acos() + 0.2 + self.slope * norm)


OPTIONS = {
    "AdaFace": {"margin": nn.AdaFace(momentum=0.9)},
    "CurricularFace": {"margin": nn.CurricularFace()},
    "MagFace": {"margin": MagFace()},
    "sub_centers": {"sub_centers": 3},
    "label_smoothing": {"label_smoothing": 0.1},
    "interclass_threshold": {"interclass_threshold": 0.3},
    "a large scale": {"margin": nn.CosFace(200)},
}
ALL_BUT_MARGINS = {"sub_centers": 2, "label_smoothing": 0.2, "interclass_threshold": 0.6}
OPTIONS |= {f"all with {name}": OPTIONS[name] | ALL_BUT_MARGINS for name in ("AdaFace", "CurricularFace", "MagFace")}


def data_for(options, classes=23, batch=10, size=4):
    weight, embeddings, labels = problem(classes * options.get("sub_centers", 1), batch, size)
    return weight, embeddings * 3, (labels % classes).index_fill(0, torch.tensor([batch // 2]), -100)


def head_for(weight, options):
    classes = len(weight) // options.get("sub_centers", 1)
    head = nn.PartialFC(weight.shape[1], classes, **copy.deepcopy(options)).to(weight.dtype)
    head.load_full_weight(weight)
    return head


def second_step(comm, weight, embeddings, labels, options, shares=None, tile=5):
    """The first step moves the margin's state. A third comes before the backward pass, and moves it again."""
    head, local = head_for(weight, options), mine(comm, embeddings).clone().requires_grad_()
    with in_tiles_of(tile):
        head(local * 2, mine(comm, labels))
        loss = head(local, mine(comm, labels), "mean" if shares is None else "none")
        accuracy = head.accuracy
        head(local.flip(0), mine(comm, labels))
        (loss if shares is None else loss @ mine(comm, shares).to(comm.device) * comm.world_size).backward()
    gradients = [comm.all_gather(t, uneven=True) for t in (head.weight.grad.to_dense(), local.grad / comm.world_size)]
    loss = loss if shares is None else comm.all_gather(loss.detach(), uneven=True)
    return loss.detach(), accuracy, *gradients, *(p.grad for p in list(head.parameters())[1:])


def dense_second_step(weight, embeddings, labels, options, shares=None, drawn=None):
    dense = reference.DenseHead(weight.double(), copy.deepcopy(options))
    embeddings = embeddings.double().clone().requires_grad_()
    dense.losses(embeddings * 2, labels)
    losses, accuracy = dense.losses(embeddings, labels, drawn)
    loss = losses.sum() / (labels >= 0).sum() if shares is None else losses @ shares
    gradients = torch.autograd.grad(loss, (dense.weight, embeddings, *dense.learned))
    return (loss if shares is None else losses).detach(), accuracy, *gradients


def assert_exact(results, expected):
    for actual in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, check_device=False)


@pytest.mark.parametrize("nprocs", [1, 2, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_exact_with_the_mean_and_with_weights_for_each_sample(name, nprocs):
    options, ranks = OPTIONS[name], pool(nprocs, "shm")
    for shares, data in [(None, data_for(options)), (torch.linspace(-1, 2, 10).double(), data_for(options, size=12))]:
        assert_exact(ranks.run(second_step, *data, options, shares), dense_second_step(*data, options, shares))


def test_all_options_on_every_backend(three_ranks):
    options, shares = OPTIONS["all with MagFace"], torch.linspace(-1, 2, 10).double()
    data = data_for(options)
    assert_exact(three_ranks.run(second_step, *data, options, shares), dense_second_step(*data, options, shares))


@pytest.mark.parametrize("name", [name for name in OPTIONS if name.startswith("all")])
@pytest.mark.parametrize(("classes", "batch"), [(2, 3), (1, 4), (7, 2)])
def test_ranks_without_classes_or_samples(name, classes, batch):
    data = data_for(OPTIONS[name], classes, batch)
    assert_exact(pool(3, "shm").run(second_step, *data, OPTIONS[name]), dense_second_step(*data, OPTIONS[name]))


@pytest.mark.parametrize("margin", [nn.AdaFace(), nn.CurricularFace(8), MagFace()], ids=lambda m: type(m).__name__)
@pytest.mark.parametrize(("sparse", "budget"), [(True, None), (False, 0), (True, 1000)])
def test_options_go_with_sampling_sparse_gradients_and_the_budget(margin, sparse, budget):
    options = {"margin": margin, "sub_centers": 2, "label_smoothing": 0.2}
    data, sampled = data_for(options, 61), {"sample_rate": 0.4, "sparse": sparse, "max_logits_bytes": budget}
    results = pool(3, "shm").run(second_step, *data, options | sampled)
    drawn = (rows_drawn(results[0][2]) // 2).unique()
    assert len(drawn) == 24
    assert_exact(results, dense_second_step(*data, options, drawn=drawn))


def three_reductions(comm, weight, embeddings, labels):
    results = []
    for reduction in ("mean", "none", "sum"):
        head, local = head_for(weight, {}), mine(comm, embeddings).clone().requires_grad_()
        before = sum(stats["calls"] for stats in comm.stats().values())
        loss = head(local, mine(comm, labels), reduction).mean() / (len(labels) if reduction == "sum" else 1)
        results.append(torch.autograd.grad(loss, (local, head.weight)))
        assert sum(stats["calls"] for stats in comm.stats().values()) - before == 4 + (reduction == "none")
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def test_with_equal_batches_the_mean_of_the_losses_gives_the_defaults_gradients():
    pool(3, "shm").run(three_reductions, *problem(11, 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["AdaFace", "label_smoothing", "MagFace"])
@pytest.mark.parametrize("nprocs", [1, 2, 3])
def test_sixteen_bit_products_are_within_five_percent(dtype, name, nprocs):
    weight, embeddings, labels = data_for(OPTIONS[name], 300, 48, 128)
    data = weight.float() / 100, embeddings.float() / 10, labels
    expected = dense_second_step(*data, OPTIONS[name])
    for loss, _, *gradients in pool(nprocs, "shm").run(
        second_step, *data, OPTIONS[name] | {"compute_dtype": dtype}, None, 64
    ):
        for actual, exact in zip((loss, *gradients), expected[:1] + expected[2:], strict=True):
            assert actual.dtype == torch.float32
            assert (actual - exact).norm() < 0.05 * exact.norm()
        assert (gradients[0] - expected[2]).norm() > 1e-5 * expected[2].norm()  # More than float32's own rounding.


def scaled_in_float16(comm, scale):
    torch.manual_seed(0)
    head, embeddings = nn.PartialFC(32, 50, compute_dtype=torch.float16), torch.randn(1, 32).expand(512, 32)
    return torch.autograd.grad(head(embeddings, torch.arange(512) % 50) * scale, head.weight)[0] / scale


def test_float16_neither_overflows_nor_underflows_under_a_loss_scale():
    results = [pool(1, "shm").run(scaled_in_float16, scale)[0] for scale in (1, 2**24, 2**-24)]
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def with_onednn(comm, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_LEAST_FOR_ONEDNN", 1)
        patch.setattr(products, "onednn_is_faster", lambda: True)
        return second_step(comm, *arguments)


@pytest.mark.parametrize("name", ["AdaFace", "all with CurricularFace"])
def test_onednns_products_give_the_same(name):
    weight, embeddings, labels = data_for(OPTIONS[name], size=12)
    data = weight.float(), embeddings.float(), labels
    for actual in pool(2, "shm").run(with_onednn, *data, OPTIONS[name]):
        torch.testing.assert_close(
            actual, dense_second_step(*data, OPTIONS[name]), atol=2e-4, rtol=1e-4, check_dtype=False
        )


def margin_states(comm, margin):
    head, batch = nn.PartialFC(4, 9, margin), (torch.randn(comm.rank, 4) * (comm.rank + 2), torch.arange(comm.rank))
    states = []
    for training, embeddings in [(True, batch[0]), (False, batch[0]), (True, batch[0] / 0), (True, batch[0][:0])]:
        head.train(training)(embeddings, batch[1][: len(embeddings)])
        states.append({key: t.item() for key, t in head.state_dict().items() if key.startswith("margin.")})
    return states


@pytest.mark.parametrize("margin", [nn.AdaFace(), nn.CurricularFace()], ids=lambda m: type(m).__name__)
def test_state_is_equal_on_all_ranks_and_outlasts_eval_an_overflow_and_an_empty_batch(margin):
    first, *rest = itertools.chain(*pool(3, "shm").run(margin_states, margin))
    assert rest == [first] * 11
    assert all(first[f"margin.{key}"] != t.item() for key, t in margin.state_dict().items())


def saves(comm, folder):
    head = head_for(problem(10, 1)[0], {"margin": nn.AdaFace(), "sub_centers": 2})
    optimizer = torch.optim.Adam(head.parameters())
    head(torch.randn(3, 4), torch.arange(3)).backward()
    optimizer.step()
    head.save(folder, optimizer)
    return (
        head.full_weight(),
        comm.all_gather(optimizer.state[head.weight]["exp_avg"], uneven=True),
        head.margin.norm_std,
    )


def extends(comm, folder, classes):
    head = head_for(torch.ones(2 * classes, 4, dtype=torch.float64), {"margin": nn.AdaFace(), "sub_centers": 2})
    optimizer = torch.optim.Adam(head.parameters())
    optimizer.state[head.weight]["exp_avg"] = torch.ones_like(head.weight)
    if classes > 5:
        with pytest.raises(commlayer.CheckpointError, match="or pass extend=True"):
            head.load(folder, optimizer)
    with pytest.raises(commlayer.CheckpointError, match="holds 5 classes of size 4, but the head has 4"):
        nn.PartialFC(4, 4, sub_centers=2).load(folder, extend=True)
    with pytest.raises(commlayer.CheckpointError, match="sub_centers = 2, but the head 1"):
        nn.PartialFC(4, 5).load(folder)
    nn.PartialFC(4, 5, nn.CurricularFace(), sub_centers=2).load(folder)
    head.load(folder, optimizer, extend=True)
    return (
        head.full_weight(),
        comm.all_gather(optimizer.state[head.weight]["exp_avg"], uneven=True),
        head.margin.norm_std,
    )


@pytest.mark.parametrize("classes", [5, 6, 17])
def test_a_checkpoint_has_the_margins_state_and_extends_to_more_classes(tmp_path, classes):
    weight, mean, deviation = pool(2, "shm").run(saves, tmp_path)[0]
    new = torch.ones(2 * (classes - 5), 4)
    assert_exact(
        pool(3, "shm").run(extends, tmp_path, classes),
        (torch.cat([weight, new]), torch.cat([mean, 0 * new]), deviation),
    )


def predicts(comm, weight, embeddings):
    with in_tiles_of(4):
        return head_for(weight, {"sub_centers": 3}).predict(embeddings, 4)


def test_predict_takes_a_classs_nearest_centre():
    weight, embeddings, _ = problem(33, 5)
    cosines = torch.nn.functional.cosine_similarity(embeddings[:, None], weight[None], dim=2)
    assert_exact(pool(3, "shm").run(predicts, weight, embeddings), tuple(cosines.view(5, 11, 3).amax(2).topk(4)))


class LearnsFromOthers(MagFace):
    def others(self, cosine):
        return lambda others: others * self.slope


def mistakes(comm):
    batch = torch.ones(1, 4), torch.tensor([0])
    for name, value in [
        ("compute_dtype", torch.int8),
        ("sub_centers", 0),
        ("label_smoothing", 2),
        ("interclass_threshold", 0),
    ]:
        with pytest.raises(ValueError, match=f"{name} is"):
            nn.PartialFC(4, 6, **{name: value})
    for name, value in [
        ("compute_dtype", torch.half),
        ("sub_centers", 2),
        ("label_smoothing", 0.1),
        ("interclass_threshold", 1),
    ]:
        with pytest.raises(commlayer.MismatchError, match=name):
            nn.PartialFC(4, 6, **{name: value} if comm.rank else {})(*batch)
    head = nn.PartialFC(4, 6, nn.AdaFace())
    with pytest.raises(ValueError, match="reduction is 'max'"):
        head(*batch, reduction="max")
    with pytest.raises(commlayer.MismatchError, match="reduction = none"):
        head(*batch, reduction="none" if comm.rank else "mean")
    with pytest.raises(commlayer.MismatchError, match=r"in eval\(\)"):
        head.train(comm.rank == 0)(*batch)
    with pytest.raises(TypeError, match=r"in forward\(\) alone"):
        nn.PartialFC(4, 6, LearnsFromOthers())(*batch)
    learner, calls = nn.PartialFC(4, 6, MagFace()), []
    learner.margin.slope.register_hook(calls.append)
    learner(*batch).backward()
    assert calls == [learner.margin.slope.grad]
    head.margin = nn.CosFace()
    assert list(head.state_dict()) == ["weight", "class_range"]


def test_wrong_options_are_refused_by_name():
    pool(2, "shm").run(mistakes, deadline=30)


def unit_embeddings(comm):
    head, embeddings = nn.PartialFC(64, 6, nn.AdaFace()), torch.randn(comm.rank + 1, 64).bfloat16()
    units, labels = torch.nn.functional.normalize(embeddings), torch.arange(comm.rank + 1)
    head(units * torch.nan, labels)  # A first step that overflows shows nothing.
    with pytest.raises(ValueError, match=r"every embedding has norm 1.* pass embeddings \* norms"):
        head(units, labels)
    assert head.margin.norm_mean == 20
    return head(units if comm.rank else embeddings, labels).item()


def test_adaface_refuses_unit_embeddings_on_every_rank():
    assert len(set(pool(2, "shm").run(unit_embeddings, deadline=30))) == 1
