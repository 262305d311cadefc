"""Compiles each kernel for a compute capability, with no GPU, and prints its name: compile_kernels.py 90

The library's own code makes the launches, on CPU tensors, so Triton specialises the kernels as it would on a GPU.
"""

import math
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from commlayer import kernels, optim
from commlayer.backend import ReduceOp
from commlayer.core.images import ordering
from commlayer.core.operands import SIGNED
from commlayer.nn.algorithms.quantised import Blocks, ByteGrad, Half
from commlayer.nn.partial_fc.centres import select
from commlayer.nn.partial_fc.fused import FusedSoftmax
from commlayer.nn.partial_fc.softmax import Options, Weights
from commlayer.optim import rows

CAPABILITY = int(sys.argv[1])
#: The least that a GPU of capability 8 gives a program.
SHARED_BYTES = 99 * 1024
STREAMING = {"unit_rows", "through_norm", "sgd", "adamw", "rescale"}


def compile_instead(name, programs, t, *arguments, **options):
    kernel = kernels._kernel(name).warmup(t, *arguments, grid=(programs,), **options)
    name, ptx = kernel.name, kernel.asm["ptx"]
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_BYTES, (name, kernel.metadata.shared)
    if name in STREAMING and t.shape[-1] == 512:  # Narrow loads would waste most of the memory's bandwidth.
        assert "ld.global.v4" in ptx, name
        assert "st.global.b16" not in ptx, name
    if name == "exponentials" and t.itemsize == 2:
        assert ("wgmma" if CAPABILITY == 90 else "mma.sync") in ptx
        assert "st.global.v4" in ptx
    assert "tf32" not in ptx
    print(name)


def elementwise():
    for dtype in (torch.float16, torch.float32, torch.float64, torch.uint32):
        image = ordering(dtype, ReduceOp.MAX, SIGNED[max(dtype.itemsize, 4)])
        image.encode(t := torch.empty(5, dtype=dtype), encoded := torch.empty(5, dtype=image.carrier))
        image.decode(encoded, t)
    for algorithm, dtype in ((ByteGrad, torch.float32), (Half, torch.bfloat16), (ByteGrad, torch.float16)):
        t = torch.empty(5000, dtype=dtype)
        packed = algorithm.encode(t, blocks := Blocks(Blocks.bounds_of([5000]), 3, t.device))
        algorithm.average(packed, torch.empty_like(packed))
        algorithm.decode(packed, t, blocks)


def head(stored, dtype, size, count, threshold=None, smooths=False):
    weight, wide = torch.empty(300, size, dtype=stored), torch.promote_types(stored, torch.float32)
    selection = select(torch.arange(8), range(300), 1, count, lambda: torch.rand(301))
    units, ones = torch.empty(8, size, dtype=wide), torch.ones(8, dtype=wide)
    softmax = FusedSoftmax(weight, units, selection, Options(64, dtype, math.inf, None, threshold, smooths))
    softmax.sums()
    softmax.gradients(ones, Weights(ones[0], None), ones if smooths else None, of_units=False, of_rows=True)


def update(kind, dtype, width, is_scaled, **options):
    weight = torch.nn.Parameter(torch.empty(32, width, dtype=dtype))
    weight.grad = torch.ones_like(weight).to_sparse(1)
    optimizer = kind([weight], fused=True, **options)
    if is_scaled:
        optimizer.found_inf, optimizer.grad_scale = torch.zeros(()), torch.ones(())
    optimizer.step()
    rows.rescale(weight.grad, torch.ones(()), torch.zeros(()) if is_scaled else None)


def launch(name, elements, t, *arguments):
    compile_instead(name, 1, t, *arguments, kernels.BLOCK)
    return True


triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
kernels.run, kernels.launch, rows.fits_kernels = compile_instead, launch, lambda t: True
elementwise()
head(torch.float32, torch.bfloat16, 512, 300)
head(torch.bfloat16, torch.float16, 512, 200, 0.4, True)
head(torch.float32, torch.bfloat16, 5, 200)
head(torch.float32, torch.float32, 5000, 300, 0.4, True)
head(torch.float64, torch.float64, 100, 200, 0.4, True)
update(optim.SGD, torch.float32, 512, False, lr=0.1, momentum=0.9)
update(optim.SGD, torch.bfloat16, 512, True, lr=torch.tensor(0.1), momentum=0.9, nesterov=True)
update(optim.SGD, torch.float32, 1, True, lr=0.1)
update(optim.AdamW, torch.float32, 100, False)
update(optim.AdamW, torch.bfloat16, 512, True, lr=torch.tensor(0.1), amsgrad=True)
