"""The Triton kernels give what their torch forms give on the CPU."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch

from commlayer import kernels
from commlayer.backend import ReduceOp
from commlayer.core.images import ordering
from commlayer.core.operands import SIGNED
from commlayer.nn.algorithms.quantised import Blocks, ByteGrad, Half
from tests.support.programs import succeeds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", [ReduceOp.MAX, ReduceOp.MIN])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint32], ids=str)
def test_an_image_keeps_every_bit_and_the_order(dtype, op):
    raw = torch.randint(256, (5001 * dtype.itemsize,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    t, image = raw.view(dtype), ordering(dtype, op, SIGNED[max(dtype.itemsize, 4)])
    if dtype.is_floating_point:
        t[:4] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf])
    images = [torch.empty(len(t), dtype=image.carrier, device=device) for device in ("cpu", "cuda")]
    for each in images:
        image.encode(t.to(each.device), each)
        image.decode(each, back := torch.empty(len(t), dtype=dtype, device=each.device))
        assert torch.equal(back.cpu().view(torch.uint8), raw)
    assert torch.equal(images[0], images[1].cpu())
    ranked = t.double()[images[0].argsort()]
    nans = int(ranked.isnan().sum())
    assert (ranked[: len(t) - nans] if op is ReduceOp.MAX else ranked[nans:]).diff().nan_to_num(0).ge(0).all()
    assert (ranked[len(t) - nans :] if op is ReduceOp.MAX else ranked[:nans]).isnan().all()


def averaged(algorithm, inputs):
    """Run the algorithm's steps for each of several ranks in turn."""
    count = len(inputs[0])
    blocks = Blocks(Blocks.bounds_of([count - count // 4, count // 4]), len(inputs), inputs[0].device)
    packed = torch.stack([algorithm.encode(t, blocks) for t in inputs])
    means = torch.empty_like(packed)
    for rank in range(len(inputs)):
        algorithm.average(packed[:, rank].contiguous(), means[rank])
    algorithm.decode(means[:, -1].contiguous(), result := torch.empty_like(inputs[0]), blocks)
    return result.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("algorithm", [Half, ByteGrad])
def test_the_average_of_a_bucket(algorithm, dtype):
    inputs = torch.randn(3, 7 * 1024 + 5, generator=torch.Generator().manual_seed(0))
    inputs[:, 1024:2048], inputs[:, 2048:3072] = 0, 3
    inputs[1, 3072], inputs[2, 4096] = math.inf, math.nan
    inputs = inputs.to(dtype)
    fused, plain, exact = (
        averaged(algorithm, list(inputs.cuda())),
        averaged(algorithm, list(inputs)),
        inputs.float().mean(0),
    )
    assert not fused[3072:5120].isfinite().any()
    assert not plain[3072:5120].isfinite().any()
    assert fused[1024:2048].eq(0).all()
    tolerance = (0.025 if algorithm is ByteGrad else 0.002) + 4 * torch.finfo(dtype).eps
    for result in (fused, plain):
        result[3072:5120] = exact[3072:5120] = 0
        torch.testing.assert_close(result.float(), exact, atol=tolerance, rtol=0)
    if dtype is torch.float32:  # A value that lies between two levels may round either way.
        assert (fused - plain).abs().gt(1e-6).float().mean() < (0.1 if algorithm is Half else 0.01)


@pytest.mark.simulated
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_for_ampere_and_hopper(tmp_path, capability):
    env = {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path), "PYTHONPATH": os.environ["PYTHONPATH"].split(":")[-1]}
    done = succeeds(sys.executable, Path(__file__).with_name("compile_kernels.py"), capability, env=env, deadline=280)
    assert set(done.stdout.split()) == {
        *("order_bits", "encode", "average", "decode"),
        *("unit_rows", "exponentials", "smooth", "through_norm"),
        *("sgd", "adamw", "rescale"),
    }


def test_without_triton_torch_does_the_work(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_unavailable", set())
    monkeypatch.setattr(kernels, "_kernel", lambda name: __import__("no_triton_here"))
    inputs = list(torch.randn(2, 3000, generator=torch.Generator().manual_seed(0)))
    for _ in range(2):
        torch.testing.assert_close(averaged(Half, [t.cuda() for t in inputs]), averaged(Half, inputs))
    assert caplog.text.count("Triton cannot run the kernel elementwise.encode") == 1
    kernels._unavailable.clear()
