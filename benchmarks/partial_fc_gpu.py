"""The tables that partial_fc.py prints for one GPU."""

import gc
import importlib.util
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import rounds
import torch
from torch.nn.functional import cross_entropy, normalize

import commlayer
from commlayer import nn
from commlayer.nn.partial_fc import fused

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
#: Steps are timed in batches of this length, so that the host can run ahead of the GPU, as it does in a training.
BATCH_SECONDS = 0.05


class Case(NamedTuple):
    classes: int
    batch: int
    rate: float
    size: int = 512
    max_logits_bytes: int | None = 2**30

    def shrunk(self):
        return self._replace(classes=self.classes // 20_000 + 200, batch=self.batch // 64, size=16)


CASES = [Case(2_000_000, 1024, 0.1), Case(1_000_000, 1024, 1.0, max_logits_bytes=None), Case(93_431, 128, 1.0)]
LARGEST, LARGEST_NEEDS_BYTES = Case(29_000_000, 512, 0.1), 70 * 2**30


def data_for(case, classes=None):
    embeddings = torch.randn(case.batch, case.size, device="cuda", requires_grad=True)
    return embeddings, torch.randint(classes or case.classes, (case.batch,))


def training(loss_of, optimizer, *inputs):
    def step():
        optimizer.zero_grad()
        inputs[0].grad = None
        loss_of(*inputs).backward()
        optimizer.step()

    return step


def our_head(case, dtype=None):
    options = {"compute_dtype": torch.bfloat16, "max_logits_bytes": case.max_logits_bytes, "dtype": dtype}
    return nn.PartialFC(case.size, case.classes, nn.ArcFace(), case.rate, sparse=case.rate < 1, **options)


def ours(case, labels_device="cpu"):
    head, (embeddings, labels) = our_head(case), data_for(case)
    return training(head, commlayer.optim.SGD(head.parameters(), **SGD), embeddings, labels.to(labels_device))


def captured(step):
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda _kept=step: graph.replay()  # The graph reads the step's tensors, so they must stay alive.


def floor(case):
    """Return the three bare products, and five passes over the selected rows."""
    rows = math.ceil(case.rate * case.classes / 16) * 16
    embeddings, centres = (torch.randn(n, case.size, device="cuda", dtype=torch.bfloat16) for n in (case.batch, rows))
    logits, for_embeddings, for_centres = embeddings @ centres.T, embeddings.clone(), centres.clone()
    weight, gradient, momentum = torch.zeros(3, rows, case.size, device="cuda")

    def step():
        torch.mm(embeddings, centres.T, out=logits)
        torch.mm(logits, centres, out=for_embeddings)
        torch.mm(logits.T, embeddings, out=for_centres)
        weight.copy_(momentum.add_(gradient))

    return step


def peers(case, compiles):
    """Return the steps of the softmaxes that are installed. They have no margin, and get the sampled rows alone."""
    weight = torch.nn.Parameter(torch.randn(int(case.rate * case.classes), case.size, device="cuda") / 100)
    optimizer, (embeddings, labels) = torch.optim.SGD([weight], fused=True, **SGD), data_for(case, len(weight))

    def on_cosines(loss_of):
        return lambda x, y: loss_of((64 * normalize(x)).bfloat16(), normalize(weight).bfloat16(), y)

    plain = on_cosines(lambda x, w, y: cross_entropy((x @ w.T).float(), y))
    losses = {"torch.compile": torch.compile(plain, dynamic=False) if compiles else plain}
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        losses["cut-cross-entropy"] = on_cosines(linear_cross_entropy)
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        losses["Liger"] = on_cosines(lambda x, w, y: liger(w, x, y))
    return {name: training(loss_of, optimizer, embeddings, labels.cuda()) for name, loss_of in losses.items()}


def peak_mebibytes(step):
    """Return a step's peak beside the weights, their state and one gradient."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def milliseconds(comm, steps, count):
    for step in steps.values():
        step()
    times = rounds.measure(comm, list(steps.values()), 0, count, BATCH_SECONDS)
    return dict(zip(steps, np.median(times, 1) * 1e3, strict=True))


def compare(comm, case, insightface, count, compiles):
    steps = {"ours": ours(case), "in a graph": captured(ours(case, "cuda"))}
    steps["torch path"] = mock.patch.object(fused, "_failed", {comm.device})(steps["ours"])
    peaks = {name: peak_mebibytes(steps[name]) for name in ("ours", "torch path")}
    steps["floor"], others = floor(case), peers(case, compiles)
    if insightface is not None:
        embeddings, labels = data_for(case)
        others["insightface"] = training(*insightface(case, half=True), embeddings, labels.cuda())
    for name, step in others.items():
        try:
            step()
            steps[name] = step
        except Exception as error:  # A peer may not support this torch, and the other figures still count.
            print(f"{name} failed: {error!r}")
    times = milliseconds(comm, steps, count)
    print(f"\n{case.classes:,} classes, a batch of {case.batch}, a rate of {case.rate}")
    print(f"{'':20}{'ms':>9}{'over the floor':>16}{'over ours':>11}{'over the graph':>16}{'MiB':>8}")
    for name, time in times.items():
        ratios = f"{time / times['floor']:16.2f}{time / times['ours']:11.2f}{time / times['in a graph']:16.2f}"
        print(f"{name:20}{time:9.2f}{ratios}" + (f"{peaks[name]:8.0f}" if name in peaks else ""), flush=True)


def beside_a_backbone(comm, case, count):
    from backbones import get_model  # insightface's

    backbone, head = get_model("r50", fp16=True, num_features=case.size).cuda(), our_head(case)
    optimizer = commlayer.optim.SGD([*backbone.parameters(), *head.parameters()], **SGD | {"lr": 1e-4})
    images, (_, labels) = torch.randn(case.batch, 3, 112, 112, device="cuda"), data_for(case)
    losses = {"alone": lambda x, _: backbone(x).mean(), "with": lambda x, y: head(backbone(x), y)}
    times = milliseconds(comm, {name: training(f, optimizer, images, labels) for name, f in losses.items()}, count)
    share = times["with"] / times["alone"] - 1
    print(f"\nIResNet-50 takes {times['alone']:.1f} ms, and a head of {case.classes:,} classes adds {share:.1%}.")


def largest(comm, case, count):
    head = our_head(case, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    step = training(head, commlayer.optim.SGD(head.parameters(), **SGD), *data_for(case))
    time, peak = milliseconds(comm, {"ours": step}, count)["ours"], torch.cuda.max_memory_allocated() / 2**30
    print(f"\n{case.classes:,} bfloat16 centres take {time:.1f} ms a step, and {peak:.1f} GiB.")


def main(insightface, count, is_rehearsal):
    *cases, large = (case.shrunk() if is_rehearsal else case for case in (*CASES, LARGEST))
    with commlayer.init() as comm:
        print(torch.cuda.get_device_name())
        for case in cases:
            compare(comm, case, insightface, count, compiles=not is_rehearsal)
        if insightface is not None:
            beside_a_backbone(comm, cases[-1], count)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        if is_rehearsal or torch.cuda.mem_get_info()[0] > LARGEST_NEEDS_BYTES:
            largest(comm, large, count)
        else:
            print(f"\n{large.classes:,} centres need {LARGEST_NEEDS_BYTES >> 30} GiB of free memory.")
