"""The head's kernels against float64: the CPU's own tests, and the cases that only the kernels have."""

import math
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from commlayer import kernels, nn, optim
from commlayer.nn.partial_fc import fused
from commlayer.nn.partial_fc.centres import Selection
from commlayer.nn.partial_fc.softmax import Options, Weights
from tests.gpu.jobs import gpu_pool
from tests.nn.partial_fc import test_head, test_options
from tests.nn.partial_fc.test_head import (  # noqa: F401
    problem,
    rows_drawn,
    test_a_rank_whose_embeddings_need_no_gradient_joins_the_backward_pass,
    test_a_retained_graph_gives_the_same_gradient_again,
    test_a_tiny_loss_is_not_rounded_away,
    test_any_dtypes_are_scored_in_float32,
    test_each_margin_is_exact_full_and_sampled_dense_and_sparse,
    test_embeddings_equal_or_opposite_to_their_centre_or_zero_stay_finite,
    test_eval_mode_does_not_sample,
    test_heads_whose_options_differ_have_no_loss,
    test_ignored_labels_count_for_nothing,
    test_loss_and_gradients_are_exact,
    test_mistakes_are_named_on_every_rank_and_the_head_goes_on,
    test_sampling_keeps_the_positives_and_is_exact_on_the_rows_drawn,
    test_the_loss_is_never_capped,
    test_tiles_and_the_budget_change_nothing,
)
from tests.nn.partial_fc.test_options import (  # noqa: F401
    OPTIONS,
    data_for,
    dense_second_step,
    second_step,
    test_float16_neither_overflows_nor_underflows_under_a_loss_scale,
    test_sixteen_bit_products_are_within_five_percent,
)

pytestmark = pytest.mark.gpu

BOTH = {"label_smoothing": 0.1, "interclass_threshold": 0.3}


def watched(comm, function, *arguments):
    """Return a function's result on the CPU, and whether the kernels have computed a step for it."""
    verdicts, covers = [], fused.covers
    with mock.patch.object(fused, "covers", lambda *given: verdicts.append(covers(*given)) or verdicts[-1]):
        result = function(comm, *arguments)
    assert not fused._failed
    assert not kernels._unavailable
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result), any(verdicts)


class OnKernels:
    """NCCL ranks that note whether the kernels have run."""

    have_run = False

    def __init__(self, nprocs, _backend=None):
        self.nprocs = nprocs

    def run(self, function, *arguments, deadline=None):
        results, verdicts = zip(
            *gpu_pool("nccl", self.nprocs).run(watched, function, *arguments, deadline=200), strict=True
        )
        OnKernels.have_run |= any(verdicts)
        return list(results)


@pytest.fixture(autouse=True)
def the_kernels_run(monkeypatch):
    for module in (test_head, test_options):
        monkeypatch.setattr(module, "pool", OnKernels)
    OnKernels.have_run = False
    yield
    assert OnKernels.have_run


@pytest.fixture(params=[1, 2, 3])
def ranks(request):
    return OnKernels(request.param)


@pytest.fixture
def three_ranks():
    return OnKernels(3)


@pytest.mark.parametrize("nprocs", [1, 2, 3])
@pytest.mark.parametrize("name", ["AdaFace", "MagFace", "label_smoothing", "interclass_threshold"])
def test_an_option_is_exact(name, nprocs):
    test_options.test_an_option_is_exact_with_the_mean_and_with_weights_for_each_sample(name, nprocs)


@pytest.mark.parametrize(("classes", "batch"), [(2, 3), (1, 4), (7, 2)])
def test_a_shard_may_be_empty_or_have_only_the_own_class(classes, batch):
    options = OPTIONS["MagFace"] | BOTH
    for chosen in (options, {}):
        data = data_for(options, classes, batch)
        test_options.assert_exact(OnKernels(3).run(second_step, *data, chosen), dense_second_step(*data, chosen))


@pytest.mark.parametrize("name", ["CurricularFace", "sub_centers", "a large scale"])
def test_other_options_take_the_torch_path(name):
    data = data_for(OPTIONS[name])
    test_options.assert_exact(
        OnKernels(2).run(second_step, *data, OPTIONS[name]), dense_second_step(*data, OPTIONS[name])
    )
    OnKernels.have_run = not OnKernels.have_run


def errors(results, expected):
    return [float((actual - exact).norm() / exact.norm()) for actual, exact in zip(results, expected, strict=True)]


#: Classes, batch, size, and options. A tile has 128 rows, and a batch above the size makes bfloat16 take a single tile.
RAGGED = [
    (300, 131, 24, {}),
    (257, 33, 80, {"max_logits_bytes": 0}),
    (391, 17, 7, {"max_logits_bytes": 9000, "label_smoothing": 0.1}),
    (700, 9, 130, {"sample_rate": 0.4, "sparse": True}),
    (129, 5, 2100, {"label_smoothing": 0.1, "interclass_threshold": 0.3}),
]


@pytest.mark.parametrize(("classes", "batch", "size", "options"), RAGGED)
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 2e-6), (torch.float16, 0.006), (torch.bfloat16, 0.02)], ids=str
)
def test_ragged_sizes_in_several_tiles(dtype, bound, classes, batch, size, options):
    options = options | {"margin": nn.ArcFace(16), "compute_dtype": dtype}
    weight, embeddings, labels = data_for(options, classes, batch, size)
    data, shares = (weight.float(), embeddings.float(), labels), torch.linspace(-1, 2, batch)
    ((losses, accuracy, *gradients),) = OnKernels(1).run(second_step, *data, options, shares)
    drawn = rows_drawn(gradients[0]) if "sample_rate" in options else None
    exact_losses, exact_accuracy, *exact = dense_second_step(*data, options, shares.double(), drawn)
    assert max(errors([losses, *gradients], [exact_losses, *exact])) < bound
    assert accuracy == pytest.approx(exact_accuracy)


def test_float32_is_as_precise_as_on_the_torch_path():
    weight, embeddings, labels = data_for({}, 500, 64, 128)
    data = weight.float(), (embeddings + 0.5 * weight[labels.clamp(min=0)] * 3).float(), labels
    exact = dense_second_step(*data, {})[2:]
    on_kernels = errors(OnKernels(1).run(second_step, *data, {})[0][2:], exact)
    by_torch = errors(gpu_pool("nccl", 1).run(on_the_torch_path, *data)[0][2:], exact)
    assert all(ours < 1.5 * theirs for ours, theirs in zip(on_kernels, by_torch, strict=True))


def on_the_torch_path(comm, *data):
    with mock.patch.object(fused, "covers", return_value=False):
        return [t.cpu() for t in second_step(comm, *data, {})]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", ["centre", "embedding"])
def test_a_nan_or_an_infinity_reaches_every_ranks_loss_and_gradients(dtype, value, place):
    weight, embeddings, labels = problem(11, 7)
    (weight[10] if place == "centre" else embeddings[6])[1] = value
    options = {"compute_dtype": dtype, **(BOTH if value == math.inf else {})}
    for loss, *gradients in OnKernels(2).run(test_head.step, weight.float(), embeddings.float(), labels % 10, options):
        assert loss.isnan()
        assert all(gradient[-1].isnan().all() for gradient in gradients)


def beyond_int32(comm):
    """Work at the far end of one matrix of 2^31 elements and a few more, and compare with a copy of those rows."""
    size, count, device = 64, 100, comm.device
    weight = torch.nn.Parameter(torch.empty(2**31 // size + 256, size, dtype=torch.bfloat16, device=device))
    far = weight.data[-count:].copy_(torch.randn(count, size))
    near, units = far.clone(), torch.nn.functional.normalize(torch.randn(3, size)).to(device)
    rows, nowhere = torch.arange(len(weight) - count, len(weight), device=device), torch.full((3,), -1, device=device)
    options, weights = Options(8, torch.bfloat16, math.inf, None, None, False), Weights(units.new_ones(()), None)
    results = []
    for centres, chosen in ((weight, rows), (near, None)):
        selection = Selection(chosen, count, 1, nowhere < 0, nowhere, nowhere + 1)
        assert fused.covers(centres, units, selection, options)
        softmax = fused.FusedSoftmax(centres, units, selection, options)
        total = softmax.sums().log_sum_exp
        results.append([total, *softmax.gradients(total, weights, None, of_units=True, of_rows=True)])
    torch.testing.assert_close(*results, rtol=0, atol=0)

    weight.grad = torch.sparse_coo_tensor(rows[None], near, weight.shape, check_invariants=False, is_coalesced=True)
    optim.SGD([weight], lr=0.5).step()
    assert torch.equal(far, near / 2)

    # The same memory serves as a gradient, and as a tile whose last sample begins beyond 2^31.
    pulls, start = near.new_zeros(128, size), len(weight) - 128
    weight.data[start:] = 1
    kernels.run(
        "softmax.through_norm", 4, pulls, weight, None, start, len(weight), weight, weights.factor, 64, 64, 32, 64
    )
    assert not weight.data[start:].any()
    sums, stride = units.new_empty(1, 2, 3), 2**30 + 128
    arguments = units.bfloat16(), pulls, nowhere, sums, 0, 128, 3, stride, None, False, 64, 128, 128, 64
    kernels.run("softmax.exponentials", 1, weight.data, *arguments)
    assert weight.data.view(-1)[2 * stride :][:128].eq(1).all()


def test_offsets_above_2_to_the_31():
    OnKernels(1).run(beyond_int32)
    gpu_pool("nccl", 1).close()  # This returns its 4 GiB.


def with_broken_kernels(comm, fault):
    def no_triton(name):
        raise ModuleNotFoundError("No module named 'triton'")

    def wrong(self):
        return (right := sums(self))._replace(log_sum_exp=right.log_sum_exp + 1)

    sums, data = fused.FusedSoftmax.sums, problem(11, 7)
    patch = mock.patch.object(
        *(kernels, "_kernel", no_triton) if fault == "missing" else (fused.FusedSoftmax, "sums", wrong)
    )
    fused._works.cache_clear()
    with patch, mock.patch.object(fused, "_failed", set()), mock.patch("logging.Logger.warning") as warning:
        results = [test_head.step(comm, *data, options) for options in ({}, {}, {"max_logits_bytes": 0}, BOTH)]
    fused._works.cache_clear()
    return results[:3], [call.args[0] for call in warning.call_args_list], test_head.step(comm, *data)


@pytest.mark.parametrize(("fault", "reason"), [("missing", "No module named"), ("wrong", "other results than torch's")])
def test_kernels_that_fail_are_reported_once_and_replaced(fault, reason):
    ((results, (warning,), afterwards),) = OnKernels(1).run(with_broken_kernels, fault)
    assert reason in warning
    test_head.assert_all_equal([*results, afterwards], test_head.dense_step(*problem(11, 7)))


def checks_itself(comm, size):
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    units = torch.ones(1, size, device=comm.device)
    for dtype in (torch.float32, torch.bfloat16):
        selection = Selection(None, 1, 1, *[units[0, :1].long()] * 3)
        with torch.inference_mode():
            assert fused.covers(units.to(dtype), units, selection, Options(64, dtype, 0, None, 0.5, True))
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), before)


@pytest.mark.parametrize("size", [1, 2, 3, 19, 20, 99, 512])
def test_the_comparison_with_torch_passes_at_any_size_and_draws_no_random_number(size):
    OnKernels(1).run(checks_itself, size)
