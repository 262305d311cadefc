"""Everything that differs between the supported versions of Python and torch, or is private to torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import pickle
import re
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd import profiler as _profiler
from torch.distributed import distributed_c10d as c10d
from torch.utils.data import dataloader

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["tomllib"]

T = TypeVar("T")

#: torch's profiler module. Reading its ``_is_profiler_enabled`` is far quicker than entering ``record_function``.
profiler: Any = _profiler
if not hasattr(profiler, "_is_profiler_enabled"):  # A later torch may lack it. Calls then do not show in its profiler.
    profiler = types.SimpleNamespace(_is_profiler_enabled=False)
_UNPROFILED = contextlib.nullcontext()
_RELAXED_CAPTURE_MODE = 2


def is_profiling() -> bool:
    return bool(profiler._is_profiler_enabled)


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    return profiler.record_function(f"commlayer::{name}") if profiler._is_profiler_enabled else _UNPROFILED


def profiled_until_return(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """Open a range that ends when another thread has run the function. The profiler does not see that thread."""
    returned: Any = torch.futures.Future()
    with profiler.record_function(f"commlayer::{name}") as record:
        record._call_end_callbacks_on_future(returned)

    def run(*arguments: Any) -> T:
        try:
            return function(*arguments)
        finally:
            returned.set_result(None)

    return run


_streams: dict[object, torch.cuda.Stream] = {}


def current_stream(index: int) -> torch.cuda.Stream:
    """Like ``torch.cuda.current_stream``, which takes a good part of a small call's time to build a new object."""
    key = torch._C._cuda_getCurrentStream(index)
    return _streams.get(key) or _streams.setdefault(key, torch.cuda.current_stream(index))


TimingEvent: TypeAlias = torch.cuda.Event


def timing_event(index: int) -> TimingEvent:
    """Record an event that can be timed on a GPU's current stream. Nothing waits for it, so it orders no work."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(current_stream(index))
    return event


@contextlib.contextmanager
def ignoring_captures() -> Iterator[None]:
    """Let this thread query events while another captures a CUDA graph. By default that would ruin the capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def assert_on_gpu(condition: torch.Tensor, message: str) -> None:
    """Enqueue a check. If it fails, CUDA prints the message, and the process's next CUDA call raises."""
    torch._assert_async(condition, message)


def default_store() -> dist.Store:
    """Return the store behind torch's default process group."""
    store: dist.Store = c10d._get_default_store()
    return store


def new_group(
    backend: str, store: dist.Store, ranks: Sequence[int], name: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Create a process group with ``ranks`` in any order. Only its members call this.

    ``dist.new_group`` cannot do that: it sorts the ranks, and names a group from state that non-members must share.
    """
    world: Any = dist.group.WORLD
    bound = getattr(world, "bound_device_id", None)
    if bound is not None:
        world.bound_device_id = None  # Otherwise torch splits the world's NCCL communicator, which needs every rank.
    make: Any = c10d._new_process_group_helper
    try:
        rank = ranks.index(dist.get_rank())
        made = make(len(ranks), rank, list(ranks), dist.Backend(backend), store, group_name=name, timeout=timeout)
    finally:
        if bound is not None:
            world.bound_device_id = bound
    group: dist.ProcessGroup = made[0]
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    return group


def skip_flight_recorder(backend: str) -> None:
    """Tell torch that a backend records its own calls. torch 2.16 fails to attach its recorder to a Python group."""
    getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)


def destroy_group(group: dist.ProcessGroup, *, abort: bool) -> None:
    """Destroy a process group, unless the user's code already has. Without ``abort``, NCCL waits for its peers."""
    if group not in c10d._world.pg_map:
        return
    if abort:
        group.abort()
    dist.destroy_process_group(group)


def collectives_enqueued(group: dist.ProcessGroup) -> int:
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


def premultiplier(op: Any) -> Any:
    """Return the factor of a PREMUL_SUM."""
    return op.__getstate__()[1]


def after_backward(callback: Callable[[], None]) -> None:
    """Run a function when the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_averaging(callback: Callable[[], None]) -> None:
    """Run a function after DDP's own callback, which may not be queued yet. Compiled autograd would drop ours."""
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False):
        callback()
    else:
        after_backward(lambda: after_backward(callback))


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(t: torch.Tensor) -> int:
    """Return how often a tensor has been written in place."""
    return t._version


def keeps_graph() -> bool:
    """Return whether the running backward pass retains its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def excluded_from_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def is_in_join(ddp: Any) -> bool:
    """Return whether a ``Join`` has been enabled for this DDP. torch never resets that."""
    return bool(ddp._join_config.enable)


def moved_like_ddp(inputs: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    """Move the tensors in a call's arguments, however nested, as DDP does when it has ``device_ids``."""
    moved, moved_kwargs = torch.distributed.utils._to_kwargs(inputs, kwargs, device, False)
    return (moved[0], moved_kwargs[0]) if moved else (inputs, kwargs)


def exclude_from_ddp(module: torch.nn.Module, names: Sequence[str]) -> None:
    """Keep the named parameters out of DDP's broadcast and averaging, beside any excluded before."""
    excluded = sorted({*excluded_from_ddp(module), *names})
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, excluded)


def exclude_from_running_ddp(ddp: Any, module: torch.nn.Module, names: Sequence[str]) -> list[torch.Tensor]:
    """Like `exclude_from_ddp`, while DDP's constructor runs. Return the parameters that DDP still manages."""
    # When DDP builds its buckets, it puts a dot before the name of a parameter of the root module.
    ddp.parameters_to_ignore |= {*names, *(f".{name}" for name in names)}
    excluded = {module.get_parameter(name) for name in names}
    for parameter in excluded:
        parameter._ddp_ignored = True  # type: ignore[attr-defined]
    ddp._module_parameters = [parameter for parameter in ddp._module_parameters if parameter not in excluded]
    return [*ddp._module_parameters, *ddp._delay_all_reduce_params]


def ignored_by_fsdp(wrapper: Any) -> set[torch.Tensor]:
    return set(wrapper._ignored_params)


def is_instance(value: object, module: str, name: str) -> bool:
    """Like ``isinstance``, without importing the class: if its module is not loaded, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def has_state_dict_hook(optimizer: torch.optim.Optimizer, hook: object) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()


def onednn_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch has a fast matrix product of this type on this processor."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    return name is None or bool(getattr(torch.ops.mkldnn, name)())


def unwrapped(model: Any) -> Any:
    """Return the module inside any DDP and torch.compile wrappers, whose state dict has none of their prefixes."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if is_instance(model, "torch._dynamo.eval_frame", "OptimizedModule") else model


class LoaderProgress:
    """Counts the batches that a DataLoader has handed to the program. Its workers may have read further."""

    def __init__(self, iterator: Any) -> None:
        #: What gives the loader its indices, or its lists of them.
        self.index_sampler = iterator._index_sampler
        # Keep the iterator's dict, not the iterator, whose workers must end when the program drops it.
        self._state, self.iterator = vars(iterator), weakref.ref(iterator)

    @classmethod
    def of_caller(cls) -> LoaderProgress | None:
        """Find the DataLoader that is asking a sampler for indices. torch gives a sampler no other way to know it."""
        frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 30)
        callers = (frame.f_locals.get("self") for frame, _ in frames if "dataloader" in frame.f_code.co_filename)
        return next((cls(each) for each in callers if isinstance(each, dataloader._BaseDataLoaderIter)), None)

    @property
    def batches(self) -> int:
        return int(self._state["_num_yielded"])

    @property
    def is_in_order(self) -> bool:
        return bool(self._state.get("_in_order", True))


def sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Like ``torch.sparse_coo_tensor`` without checks, which on torch 2.11 warns even if told not to check."""
    dims, options = (len(indices), values.dim() - 1), {"dtype": values.dtype, "device": values.device}
    made = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors
    return cast(torch.Tensor, made(*dims, shape, indices, values, layout=torch.sparse_coo, **options))


def coalesced_gradient(weight: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a sparse gradient of ``weight`` on ascending ``rows``, for the running backward pass to return.

    Autograd drops the coalesced flag when it stores a gradient, and finding that out again would wait for the GPU. So
    the flag is set again after the pass, unless another gradient has been added.
    """

    def mark() -> None:
        stored = weight.grad if weight.is_leaf else None
        if stored is not None and stored.is_sparse and stored._indices().is_set_to(rows[None]):
            stored._coalesced_(True)

    after_backward(mark)
    return sparse_tensor(rows[None], values, weight.shape)._coalesced_(True)


def sparse_indices(t: torch.Tensor) -> torch.Tensor:
    """Return the indices of a sparse tensor, which need not be coalesced."""
    return t._indices()


def sparse_values(t: torch.Tensor) -> torch.Tensor:
    return t._values()


def as_coalesced(t: torch.Tensor) -> torch.Tensor:
    """Return an alias of a sparse tensor that is marked as coalesced. The caller must know that it is."""
    return t.detach()._coalesced_(True)


def step_without_hooks(step: Any) -> None:
    """Call a base class's bound ``step`` without the step hooks, which torch wraps around each class's ``step``."""
    (step.__wrapped__ if getattr(step, "hooked", False) else step.__func__)(step.__self__)


class GradScaler(torch.amp.GradScaler):
    """torch's scaler, with a hook in place of its unscaling of an optimizer's gradients."""

    def _scale_on_device(self) -> torch.Tensor:
        return cast(torch.Tensor, self._scale)

    def _unscale(self, parameters: list[torch.Tensor], factor: torch.Tensor, overflow: torch.Tensor) -> torch.Tensor:
        """Multiply the gradients by ``factor``. Return ``overflow``, or a copy, raised if one is not finite."""
        optimizer: Any = types.SimpleNamespace(param_groups=[{"params": parameters}])
        flags = super()._unscale_grads_(optimizer, factor, overflow, self._allows_float16).values()
        return sum((flag.to(overflow.device) for flag in flags), overflow)

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._allows_float16 = allow_fp16
        return {found_inf.device: self._unscale(parameters, inv_scale, found_inf)}


def weights_only_globals() -> dict[str, Any]:
    """Return by name what ``torch.load(weights_only=True)`` may unpickle."""
    return cast("dict[str, Any]", torch._weights_only_unpickler._get_allowed_globals())


def load_data(path: Path) -> Any:
    """Memory-map a ``torch.save`` file on the CPU. Refuse a file that would run code."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    try:
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "not in the zipfile format" in str(error):
            raise ValueError(
                f"torch {torch.__version__} reads only zip files safely, and pickled code is not run. If it is from "
                "before torch 1.6 and you trust it, load it with weights_only=False and save it again"
            ) from None
        if isinstance(error, RuntimeError) and not re.search("weights_only|TorchScript", str(error)):
            raise
        raise ValueError("it holds more than tensors and plain data, and pickled code is not run") from None
