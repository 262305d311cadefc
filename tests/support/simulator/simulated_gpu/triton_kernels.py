"""Runs Triton's interpreter on the current stream, and gives it a bfloat16 that works.

The interpreter holds bfloat16 as uint16. It truncates when it converts, and multiplies the integers in a product.
"""

import warnings

import numpy as np
import torch

from simulated_gpu import streams, tensors


def widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def rounded(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)


def mend_bfloat16(interpreter):
    builder, tl, handle = interpreter.InterpreterBuilder, interpreter.tl, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def wide(value):
        return handle(widened(value.data), tl.float32) if value.dtype.scalar == tl.bfloat16 else value

    def cast_impl(self, value, dtype):
        if dtype.scalar == tl.bfloat16:
            return handle(rounded(wide(value).data), tl.bfloat16)
        return cast(self, wide(value), dtype)

    builder.cast_impl = cast_impl
    builder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)


def install(interpreter):
    mend_bfloat16(interpreter)
    run = interpreter.InterpretedFunction.run
    # The interpreter copies each tensor's whole memory to the host and back, where it is already.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    def launch(self, *args, **kwargs):
        assert all(t.is_cuda for t in tensors.tensors_in(args)), "a kernel got a pointer to the host's memory"
        with torch._C._DisableTorchDispatch():
            pointers = tensors.mapped(tensors.for_a_kernel, args)

        # The interpreter takes milliseconds for each program.
        if self.fn.__name__ == "order_bits" and (programs := kwargs["grid"][0]) > 16:
            pointers, kwargs = (*pointers[:-1], 16 * pointers[-1]), kwargs | {"grid": (-(-programs // 16),)}

        def kernel():
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of the NaNs that a GPU takes in silence.
                run(self, *pointers, **kwargs)

        return tensors.launch(self.fn.__name__, streams.current_stream(), kernel, pointers)

    interpreter.InterpretedFunction.run = launch
