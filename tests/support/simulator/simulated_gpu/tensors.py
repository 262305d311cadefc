"""Turns torch's operations on GPU tensors into kernels on the current stream."""

import functools
import sys
import threading

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import memory, streams

aten, CPU = torch.ops.aten, torch.device("cpu")
SIZE_DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
ONLY_METADATA = {aten._unsafe_view, aten.unsafe_split, aten.is_same_size, aten.is_set_to, aten.set_, aten.resize_}
ONLY_METADATA |= {aten._sparse_coo_tensor_with_dims_and_tensors, aten._coalesced_, aten.is_coalesced, aten._nnz}
ONLY_METADATA |= {aten.sparse_dim, aten.dense_dim}
ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}

#: The GPU's default random generator.
generator = torch.Generator()


class Placement(threading.local):
    #: The device that the running factory was asked for, if it was asked from Python.
    device = None


placement = Placement()


def mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, each) for each in value)
    return {key: mapped(function, each) for key, each in value.items()} if isinstance(value, dict) else value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def for_a_kernel(t):
    """A kernel gets a GPU tensor's address, and a CPU tensor's present values."""
    if (block := memory.block_of(t)) is None:
        return t.clone()
    if block.future is not None:
        streams.current_stream(block.stream.device).wait_event(block.future)
        block.future = None
    return memory.raw(t)


def zeros_like(t):
    return t.clone() if memory.block_of(t) is None else aten.zeros_like(t)


def launch(name, stream, kernel, touched=()):
    streams.log.add("kernels", name)
    if streams.log.touched is not None:
        streams.log.touched.append((name, [t.nbytes for t in tensors_in(touched)]))
    stream.launch(kernel)


class Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise every process would import the compiler.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, given, asked, placement.device = kwargs or {}, placement.device, placement.device, None
        try:
            inputs = tensors_in((args, kwargs))
            dense = [memory.values_of(t) if t.is_sparse else t for t in inputs]
            gpus = [block.stream.device for block in map(memory.block_of, dense) if block is not None]
            if asked is None and not inputs and is_for_a_model(kwargs, sys._getframe(1)):
                asked = streams.current_stream().device
            device = asked or next(iter(gpus), None)
            is_elsewhere = device is None or device.type != "cuda" or str(kwargs.get("device")) == "meta"
            if is_elsewhere or op.namespace != "aten":
                return op(*args, **kwargs)
            if op._can_decompose():
                placement.device = asked
                torch._C._push_on_torch_dispatch_stack(self)
                try:
                    return op.decompose(*args, **kwargs)
                finally:
                    torch._C._pop_torch_dispatch_stack(None)
            if op.is_view or op.overloadpacket in ONLY_METADATA or torch.Tag.inplace_view in op.tags:
                return op(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
            stream = streams.current_stream(device)
            if op is aten.clone.default and args[0].is_sparse:  # Under a dispatch mode, autograd copies each gradient.
                return with_parts(args[0], lambda t: copied(t, stream))
            return copy(stream, *args, **kwargs) if op is aten.copy_.default else run(stream, op, args, kwargs, inputs)
        finally:
            placement.device = given


def enter():
    """Turn the mode on for this thread. Its ``with`` statement also sets flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(Kernels())


def leave():
    """A thread that ended with the mode on would need the GIL to free it, which aborts a process that is exiting."""
    torch._C._pop_torch_dispatch_stack(None)


def is_for_a_model(kwargs, frame):
    """autograd and DDP make tensors in C++, with the device of a tensor that C++ takes for the CPU's."""
    dtype = kwargs.get("dtype") or torch.float32
    is_model_code = frame.f_globals.get("__name__", "").startswith(("torch.autograd", "torch.nn"))
    return is_model_code and dtype.is_floating_point and memory.blocks


def copy(stream, target, source, non_blocking=False):
    def argument(t):
        return t if memory.block_of(t) is None and (t is target or memory.is_pinned(t)) else for_a_kernel(t)

    to, values = argument(target), argument(source)
    to_host, from_host = to is target, memory.block_of(source) is None and source.dim() > 0
    if (to_host or from_host) and not memory.is_pinned(target if to_host else source):
        streams.refuse_in_a_capture("a copy of unpinned memory")
    launch("to the host" if to_host else "to the GPU" if from_host else "copy_", stream, lambda: to.copy_(values))
    if (from_host and not non_blocking) or (to_host and not (non_blocking and memory.is_pinned(target))):
        streams.host_waits("copy", [stream.end()])
    return target


def run(stream, op, args, kwargs, inputs):
    """Launch an operation. A dry run on zeros shows the sizes of its results."""
    packet, schema = op.overloadpacket, op._schema
    if packet not in TAKE_CPU_INDICES | ALLOCATIONS:
        on_host = [t for t in inputs if t.dim() and t.numel() and t.layout is torch.strided and not memory.block_of(t)]
        if on_host and len(on_host) < len(inputs):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found cuda and cpu")
    has_mask = packet is aten.index and any(t.dtype is torch.bool for t in inputs[1:])
    is_sparse = "sparse" in op.__name__ or any(t.layout is not torch.strided for t in inputs)
    if is_sparse or has_mask or (packet is not aten.index and SIZE_DEPENDS_ON_VALUES.intersection(op.tags)):
        mapped(for_a_kernel, inputs)
        streams.host_waits(op.__name__, [stream.end()])
        return mapped(lambda t: placed(t, stream), op(*args, **kwargs))
    named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    returns_written = bool(written) and all(each.alias_info for each in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    dry, is_captured = None, stream.recorder is not None
    if is_captured and kwargs.get("generator") is not None:
        raise RuntimeError("CUDA error: a generator that the graph does not know is used during its capture")
    if is_random or (schema.returns and not returns_written) or any(not t.numel() for t in tensors_in(written)):
        dry = dry_run(op, args, kwargs, is_random)
    if returns_written:
        result = None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)
        for t, sized in zip(tensors_in(result), tensors_in(dry), strict=False):
            if t.shape != sized.shape:
                t.set_(like(sized, stream))
    else:
        result = mapped(lambda t: like(t, stream), dry)
    if packet in ALLOCATIONS:
        return result
    outputs = [memory.raw(t) for t in tensors_in(result)] if is_random or not returns_written else []
    pointers, dry = mapped(for_a_kernel, (args, kwargs)), dry if is_random else None

    def kernel():
        if is_random:  # Each replay of a graph draws anew.
            values = dry_run(op, *pointers, True) if is_captured else dry
        else:
            values = op(*pointers[0], **pointers[1])
        for output, value in zip(outputs, tensors_in(values), strict=False):
            output.copy_(value)

    launch(packet.__name__, stream, kernel, (pointers, outputs))
    return result


def dry_run(op, args, kwargs, is_random):
    if op.overloadpacket in ALLOCATIONS:
        return op(*args, **kwargs)
    args, kwargs = mapped(zeros_like, (args, kwargs))
    if op.overloadpacket in (aten.remainder, aten.floor_divide, aten.div) and isinstance(args[1], Tensor):
        args[1].fill_(1)
    if not is_random or kwargs.get("generator") is not None:
        return op(*args, **kwargs)
    of_the_cpu = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_cpu)


def copied(t, stream):
    """Copy a tensor for the simulator's own needs, so the log does not show it."""
    source = t if memory.block_of(t) is None else memory.raw(t)
    stream.launch(functools.partial(memory.raw(result := like(t, stream)).copy_, source))
    return result


def with_parts(sparse, function):
    """Return a sparse tensor whose indices and values have gone through ``function``."""
    parts = (
        sparse.sparse_dim(),
        sparse.dense_dim(),
        sparse.shape,
        function(sparse._indices()),
        function(sparse._values()),
    )
    made = aten._sparse_coo_tensor_with_dims_and_tensors(*parts, dtype=sparse.dtype, layout=sparse.layout, device=CPU)
    return made._coalesced_(sparse.is_coalesced())


def placed(t, stream):
    """Move a result that the host has computed to the GPU. A sparse tensor is changed in place."""
    if t.is_sparse:
        t.data = with_parts(t, lambda part: placed(part, stream))
    return t if t.is_sparse or memory.block_of(t) is not None else copied(t, stream)


def like(t, stream):
    return memory.allocate(t.shape, t.stride(), t.dtype, stream)
