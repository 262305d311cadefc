"""A whole step of the head on NCCL: what it asks of the GPU, and its capture in a CUDA graph."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch

from commlayer import UnsupportedError, agreement, nn, optim
from commlayer.nn.partial_fc import centres, fused
from tests.gpu.jobs import gpu_pool
from tests.gpu.test_counts import recorded
from tests.support.programs import ROOT, succeeds

pytestmark = pytest.mark.gpu

SAMPLED = {"sample_rate": 0.5, "sparse": True}


class Training:
    def __init__(self, comm, options, name="SGD", batch=8, classes=300, size=16):
        torch.manual_seed(0)
        self.head = nn.PartialFC(size, classes, **copy.deepcopy(options))
        self.lr, momentum = torch.tensor(0.01, device=comm.device), {"momentum": 0.9} if name == "SGD" else {}
        self.optimizer = getattr(optim, name)(self.head.parameters(), lr=self.lr, fused=True, **momentum)
        self.data = torch.Generator().manual_seed(comm.rank)
        self.embeddings = torch.randn(batch, size, generator=self.data).to(comm.device).requires_grad_()
        self.labels = torch.randint(classes, (batch,), generator=self.data).to(comm.device)

    def step(self, labels=None, reduction="mean", clips=True):
        self.optimizer.zero_grad()
        self.embeddings.grad = None
        loss = self.head(self.embeddings, self.labels if labels is None else labels, reduction)
        (loss if reduction == "mean" else loss.sum()).backward()
        if clips:
            nn.clip_grad_norm_(self.head.parameters(), 5)
        self.optimizer.step()
        return [loss.detach(), self.head.accuracy, self.embeddings.grad, self.head.weight.detach()]

    def captured(self, **options):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(**options)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, self.step(**options)


# Waits, kernels and bytes.

STEPS = {
    "all classes": ({}, "SGD"),
    "sampled": (SAMPLED | {"compute_dtype": torch.float16, "label_smoothing": 0.1}, "AdamW"),
    "fewer rows than samples": ({"sample_rate": 0.02, "sparse": True}, "SGD"),
    "bfloat16 centres": (SAMPLED | {"dtype": torch.bfloat16, "margin": nn.AdaFace()}, "AdamW"),
    "the torch path": ({"sample_rate": 0.5, "margin": nn.CurricularFace(), "sub_centers": 2}, "SGD"),
}


def waits(comm, name):
    training, scaler = Training(comm, *STEPS[name], batch=7 + comm.rank), optim.GradScaler()
    on_cpu = training.labels.cpu().index_fill_(0, torch.tensor([2]), -100)

    def scaled():
        training.optimizer.zero_grad()
        scaler.scale(training.head(training.embeddings, on_cpu)).backward()
        scaler.unscale_(training.optimizer)
        nn.clip_grad_norm_(training.head.parameters(), 5)
        scaler.step(training.optimizer)

    steps = [lambda: training.step(on_cpu), lambda: training.step(on_cpu, "none"), lambda: (scaled(), scaler.update())]
    with mock.patch.object(
        agreement, "is_due", return_value=False
    ):  # test_counts has the steps that compare the ranks.
        return [count_waits(step) for step in (*steps, training.step)]


def count_waits(step):
    if torch.cuda.get_device_name() == "simulated":
        return len(recorded(step).get("host waits", []))
    step()
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_nccl_waits_only_for_labels_that_are_on_the_gpu(nccl, name):
    assert nccl.run(waits, name) == [[0, 0, 0, 1]] * 2


def costs(comm, options, batch, clips):
    """Return a step's kernels, and those that touch as many bytes as the selected centres have in bfloat16."""
    from simulated_gpu import streams

    training = Training(comm, options | {"compute_dtype": torch.bfloat16}, batch=batch, classes=1024, size=32)
    labels, least = training.labels.cpu(), int(options.get("sample_rate", 1) * 1024) * 32 * 2
    training.step(labels, clips=clips)
    with mock.patch.object(streams.log, "touched", []) as touched:
        training.step(labels, clips=clips)
    large = [(name, [round(size / least * 2) for size in sizes if size >= least]) for name, sizes in touched]
    return len(touched), [(name, sizes) for name, sizes in large if sizes and name != "index_select"]


@pytest.mark.simulated
def test_a_step_passes_over_the_centres_and_the_logits_in_six_kernels():
    """Each number is the bytes of a kernel's tensor, for each element of the centres. The logits have 4."""
    ((count, passes),) = gpu_pool("nccl", 1).run(costs, {}, 64, False)
    assert passes == [
        ("unit_rows", [2, 4]),
        ("exponentials", [4, 2]),
        ("mm", [4, 2]),
        ("mm", [4, 2]),
        ("through_norm", [2, 4, 4]),
        ("index_add_", [4]),  # This touches the samples' own rows alone.
        ("sgd", [4, 4, 4]),
    ]
    assert count == 75


@pytest.mark.simulated
def test_sampling_and_clipping_add_a_norm_and_a_kernel_that_may_rescale():
    ((count, passes),) = gpu_pool("nccl", 1).run(costs, SAMPLED, 40, True)
    names = [
        "unit_rows",
        "exponentials",
        "mm",
        "mm",
        "through_norm",
        "index_add_",
        "linalg_vector_norm",
        "rescale",
        "sgd",
    ]
    assert [name for name, _ in passes] == names
    assert count == 102


def peaks(comm, options, batch, dtype):
    """Return a step's peak memory on the kernels and on the torch path, with the default's proportions of sizes."""
    found, options = [], options | {"compute_dtype": dtype, "max_logits_bytes": 2**19}
    for covers in (fused.covers, lambda *_: False):
        training = Training(comm, options, batch=batch, classes=4096, size=32)
        with (
            mock.patch.object(fused, "covers", covers),
            mock.patch.multiple(centres, _DEVICE_TILE=2**15, _LEAST_ROWS=1),
        ):
            training.step()
            training.optimizer.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            training.step()
            found.append(torch.cuda.max_memory_allocated() - before)
    return found


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("options", "batch"), [({}, 8), ({}, 32), ({}, 64), (SAMPLED, 64)])
def test_the_kernels_need_no_more_memory_than_the_torch_path(options, batch, dtype):
    ((ours, theirs),) = gpu_pool("nccl", 1).run(peaks, options, batch, dtype)
    assert ours <= theirs


@pytest.mark.simulated
def test_the_benchmark_runs():
    command = sys.executable, ROOT / "benchmarks" / "partial_fc.py", "--rehearse"
    report = succeeds(*command, env={"COMMLAYER_DEVICE": "cuda"}, deadline=280).stdout
    assert (report.count("in a graph"), report.count("bfloat16 centres take")) == (3, 1)


# CUDA graphs.

GRAPHS = {
    "SGD": ({}, "SGD", "mean"),
    "AdamW": ({"label_smoothing": 0.1, "sparse": True}, "AdamW", "none"),
    "bfloat16 centres": ({"dtype": torch.bfloat16, "compute_dtype": torch.bfloat16}, "SGD", "mean"),
    "the torch path": ({"margin": nn.CurricularFace(), "sub_centers": 2}, "SGD", "mean"),
}


def replays_beside_eager_steps(comm, name):
    options, kind, reduction = GRAPHS[name]
    eager, graphed = (Training(comm, options, kind, batch=7 + comm.rank) for _ in range(2))
    eager.step(reduction=reduction)
    graph, results = graphed.captured(reduction=reduction)
    for number in range(3):
        for training in (eager, graphed):
            training.embeddings.data.copy_(torch.randn(training.embeddings.shape, generator=training.data))
            training.labels.copy_(torch.randint(300, training.labels.shape, generator=training.data))
            training.lr.fill_(0.01 * (number + 2))
            if number == 1 and "margin" not in options:
                training.labels[comm.rank], training.embeddings.data[comm.rank] = -100, torch.nan
        graph.replay()
        expected, tolerance = eager.step(reduction=reduction), 0.02 if "dtype" in options else 1e-4
        for actual, exact in zip(results, expected, strict=True):
            assert (actual - exact).norm() <= tolerance * exact.norm()
    graphed.step()


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_replay_on_nccl_sees_new_samples_ignored_labels_and_a_new_learning_rate(name, nprocs):
    gpu_pool("nccl", nprocs).run(replays_beside_eager_steps, name)


def replays_around_eager_calls(comm, name, dtype, folder):
    training = Training(comm, {"dtype": dtype}, name)
    head, optimizer = training.head, training.optimizer
    training.embeddings.requires_grad_(False)
    with torch.inference_mode():
        head(training.embeddings, training.labels)
    graph, (_, _, _, weight) = training.captured()
    head.save(folder, optimizer)
    results = []
    for _ in range(2):
        graph.replay(), graph.replay()
        results.append([weight.clone(), optimizer.state[head.weight]["step"].clone()])
        head.load(folder, optimizer)
    torch.testing.assert_close(*results, rtol=0.01, atol=1e-6)

    training.embeddings.copy_(head.full_weight()[training.labels])
    head(-training.embeddings, training.labels)
    before = head.accuracy.item()
    graph.replay()
    return results[1][1].item(), before, head.accuracy.item()


@pytest.mark.parametrize(("name", "dtype"), [("AdamW", torch.float32), ("SGD", torch.bfloat16)], ids=str)
def test_a_graph_on_nccl_sees_a_load_and_keeps_setting_the_accuracy(nccl, name, dtype, tmp_path):
    assert nccl.run(replays_around_eager_calls, name, dtype, tmp_path) == [(3, 0, 1)] * 2


def rows_of_replays(comm):
    training = Training(comm, SAMPLED, classes=301)
    (graph, _), drawn = training.captured(), []
    for _ in range(2):
        graph.replay()
        drawn.append(tuple(training.head.weight.grad.indices()[0].tolist()))
    own = set(comm.all_gather(training.labels).tolist()) & set(training.head.class_range)
    assert all({training.head.class_range[row] for row in rows} >= own for rows in drawn)
    return drawn, torch.rand((), device=comm.device).item()


def test_each_replay_on_nccl_draws_new_rows_and_the_ranks_generators_stay_equal(nccl):
    (first, number), (second, other_number) = nccl.run(rows_of_replays)
    assert ([len(rows) for rows in {*first, *second}], number) == ([75] * 4, other_number)


def bad_labels(comm, folder):
    training = Training(comm, {})
    graph, (_, _, _, weight) = training.captured()
    head = training.head
    for eager_call in (
        training.step,
        head.state_dict,
        lambda: head.predict(training.embeddings),
        lambda: head.save(folder),
    ):
        for label in (300, 5):
            training.labels[3] = label if comm.rank == 1 else 5
            graph.replay()
        with pytest.raises(ValueError, match="rank 1 passed the label 300 to a CUDA graph, but classes run"):
            eager_call()
        eager_call()
    assert weight.isfinite().all()

    training = Training(comm, {"margin": nn.AdaFace()})
    graph, _ = training.captured()
    training.labels[0] = -100
    graph.replay()
    with pytest.raises(ValueError, match="rank 0 passed the label -100 to a CUDA graph, which cannot keep"):
        training.step()


def test_on_nccl_a_bad_label_in_a_replay_raises_at_the_next_eager_call(nccl, tmp_path):
    nccl.run(bad_labels, tmp_path)


def refusals(comm):
    training, few = Training(comm, {}), Training(comm, {"sample_rate": 0.05})
    fresh, on_cpu = Training(comm, {}), training.labels.cpu()
    training.step(), few.step()
    calls = {
        "its labels are not on the head's GPU": lambda: training.step(on_cpu),
        "in a step like it just before": fresh.step,
        "agree on its sizes": lambda: training.head(training.embeddings[1:], training.labels[1:]),
        "samples only 7 classes, and the labels of a global batch of 16": few.step,
    }
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        training.lr.add_(0)
        for reason, call in calls.items():
            with pytest.raises(UnsupportedError, match=reason if comm.backend == "nccl" else "PartialFC on rank"):
                call()
    return training.step()[0].item()


@pytest.mark.parametrize("backend_name", ["nccl", "gloo"])
def test_a_capture_that_would_replay_wrongly_is_refused(backend_name):
    assert len(set(gpu_pool(backend_name).run(refusals))) == 1
