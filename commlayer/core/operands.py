"""One view of torch tensors, NumPy arrays and CuPy arrays, whatever their layout."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer.backend import DTYPES

#: The integer types that carry the bits of other dtypes, by their size.
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
#: The dtypes that can be reduced.
DTYPE_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in (*DTYPES, *UNSIGNED)}
#: Stands for a NumPy dtype that torch lacks. Each element of such an array travels as a row of bytes.
_BYTES = torch.bits8
_MOVED = {each for each in vars(torch).values() if isinstance(each, torch.dtype) and "torch.q" not in str(each)}
#: Every dtype that can be moved, in one order on all ranks, so that an index can name one.
ALL_DTYPES = (*DTYPES, *sorted(_MOVED.difference(DTYPES), key=str))
_CARRIERS = {dtype: SIGNED[dtype.itemsize] for dtype in ALL_DTYPES[len(DTYPES) :]} | {each: each for each in DTYPES}
_STRIDED = torch.strided


class Operand:
    """A caller's tensor or array, in the form that routes and staging need.

    ``flat`` is a one-dimensional alias of the same memory. It is None if the layout has no such alias, and `read_into`
    and `write_from` then copy the values. Autograd sees none of these writes. Where ``dtype`` is none of an adapter's,
    ``tensor`` and ``flat`` hold its bits as integers.
    """

    __slots__ = ("device", "dtype", "flat", "nbytes", "shape", "tensor", "value")

    def __init__(self, value: Any, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        if (carrier := _CARRIERS.get(self.dtype)) is None:
            raise _bad_dtype(self.dtype)
        tensor = plain_alias(tensor if carrier is self.dtype else tensor.detach().view(carrier))
        self.value = value
        self.tensor = tensor
        self.device = tensor.device
        self.shape = shape = tensor.shape
        self.nbytes = tensor.nbytes
        self.flat: Tensor | None = None
        if self.nbytes and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            self.flat = tensor if len(shape) == 1 else tensor.view(-1)

    def result(self) -> Any:
        """Return the value that the caller gets. This runs on the caller's thread, once the data has arrived."""
        return self.value

    def is_torchs_on(self, device: torch.device) -> bool:
        return type(self) is Operand and self.device == device

    def layout(self) -> object:
        """Return a cache key that is equal for operands which pass the same checks and are staged alike."""
        return type(self), self.dtype, self.shape, self.device, self.flat is None and self.tensor.stride()

    def new_empty(self, shape: Sequence[int]) -> Operand:
        """Allocate a result of the same kind, dtype and device."""
        tensor = self.tensor.new_empty(shape, dtype=self.dtype)
        return Operand(tensor, tensor)

    def read_into(self, flat: Tensor) -> None:
        target, values = (flat.view(self.shape), self.tensor) if self.flat is None else (flat, self.flat)
        target.copy_(values)

    def write_from(self, flat: Tensor) -> None:
        target, values = (self.tensor, flat.view(self.shape)) if self.flat is None else (self.flat, flat)
        target.copy_(values, target.is_cuda)  # A copy to a GPU need not block the host.

    def copy(self) -> Operand:
        """Return the values as a contiguous torch tensor on the same device."""
        self.read_into(flat := self.tensor.new_empty(self.shape.numel()))
        self.result()
        return Operand(None, flat.view(self.shape).view(self.dtype))

    def span(self) -> tuple[int, int]:
        """Return the address of the lowest element, and the address just past the highest."""
        if self.flat is not None:
            return (start := self.flat.data_ptr()), start + self.nbytes
        size = self.dtype.itemsize
        return _span(self.tensor.data_ptr(), self.shape, [stride * size for stride in self.tensor.stride()], size)

    def check_writable(self) -> None:
        if self.flat is None and _overlaps_itself(self.shape, self.tensor.stride()):
            raise ValueError("is expanded: several of its elements share one memory location. Pass a clone of it.")


class _NumpyOperand(Operand):
    __slots__ = ("_array", "_dtype", "_shared")

    def __init__(self, value: Any) -> None:
        array = np.asarray(value)
        if array.dtype.hasobject or not array.itemsize:
            raise _bad_dtype(array.dtype)
        self._dtype = array.dtype
        dtype = DTYPE_NAMES.get(array.dtype.name) if array.dtype.kind in "biufc" else None
        self._array = array = np.atleast_1d(array)[..., None].view(np.int8) if dtype is None else array
        # torch supports neither negative or fractional strides nor a foreign byte order, so NumPy copies such arrays.
        self._shared = (
            array.dtype.isnative
            and array.flags.aligned
            and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        )
        if self._shared:
            super().__init__(value, torch.from_numpy(array if array.flags.writeable else _unlocked(array)))
        else:
            super().__init__(value, torch.empty((), dtype=dtype or torch.int8, device="cpu").expand(array.shape))
            self.flat = None
        self.dtype = dtype or _BYTES

    def layout(self) -> object:
        return self.dtype, self.shape, self._array.strides, self._array.flags.writeable, self._shared

    def new_empty(self, shape: Sequence[int]) -> Operand:
        if self.dtype is _BYTES:
            return _NumpyOperand(np.empty(shape[:-1], self._dtype))
        return _NumpyOperand(np.empty(shape, self._dtype.newbyteorder("=")))

    def read_into(self, flat: Tensor) -> None:
        if self._shared:
            super().read_into(flat)
        else:
            native = self._array.astype(self._array.dtype.newbyteorder("="), order="C")
            flat.copy_(torch.from_numpy(native).view(-1).view(flat.dtype))

    def write_from(self, flat: Tensor) -> None:
        if self._shared:
            super().write_from(flat)
        else:
            self._array[...] = flat.cpu().numpy().view(self._array.dtype.newbyteorder("=")).reshape(self.shape)

    def span(self) -> tuple[int, int]:
        return _span(self._array.ctypes.data, self.shape, self._array.strides, self._array.itemsize)

    def check_writable(self) -> None:
        if not self._array.flags.writeable:
            raise ValueError("is a read-only array. Pass a copy of it.")
        if self.flat is None and _overlaps_itself(self.shape, self._array.strides):
            raise ValueError("is expanded: several of its elements share one memory location. Pass a copy of it.")


class _CupyOperand(Operand):
    """A CuPy array. Each DLPack exchange orders the importing library's stream after the exporting one's."""

    __slots__ = ("_reversed", "_stream")

    def __init__(self, value: Any) -> None:
        if value.dtype.name not in DTYPE_NAMES:
            raise _bad_dtype(value.dtype)
        cupy = sys.modules["cupy"]
        #: The caller's stream in CuPy, which gets the memory back when the array is freed.
        self._stream = cupy.cuda.get_current_stream(value.device.id)
        self._reversed = [axis for axis, stride in enumerate(value.strides) if stride < 0]
        forward = cupy.flip(value, tuple(self._reversed)) if self._reversed else value
        super().__init__(value, torch.from_dlpack(forward))  # type: ignore[attr-defined]
        if self._reversed:
            self.flat = None

    def result(self) -> Any:
        """Order CuPy's stream after torch's, and likewise the stream that was CuPy's at the call."""
        cupy = sys.modules["cupy"]
        with self.value.device:
            cupy.from_dlpack(self.tensor)
            if cupy.cuda.get_current_stream() != self._stream:
                with self._stream:
                    cupy.from_dlpack(self.tensor)
        return self.value

    def new_empty(self, shape: Sequence[int]) -> Operand:
        """Take CuPy's memory, since torch would reuse its own while CuPy's stream still reads it."""
        with self.value.device, self._stream:
            return _CupyOperand(sys.modules["cupy"].empty(tuple(shape), self.value.dtype))

    def read_into(self, flat: Tensor) -> None:
        flat.view(self.shape).copy_(self.tensor.flip(self._reversed) if self._reversed else self.tensor)

    def write_from(self, flat: Tensor) -> None:
        values = flat.view(self.shape)
        self.tensor.copy_(values.flip(self._reversed) if self._reversed else values)


def operand(value: Any) -> Operand:
    """Wrap a tensor or array. The caller puts the argument's name in front of an error's message."""
    if isinstance(value, Operand):
        return value
    if isinstance(value, Tensor):
        if value.layout is not _STRIDED or value.is_nested:
            raise TypeError(f"is a {'nested' if value.is_nested else value.layout} tensor. Pass a dense one.")
        if type(value) is not Tensor and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"is a {type(value).__name__}, which has no memory of its own. Pass its local tensor.")
        return Operand(value, value)
    if isinstance(value, np.ndarray):
        return _NumpyOperand(value)
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _CupyOperand(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        raise TypeError(f"is a {type(value).__name__} of tensors. Pass one tensor, in which the ranks' parts are rows.")
    raise TypeError(
        f"is of type {type(value).__name__}, not a torch tensor or a NumPy or CuPy array. "
        "For other values use broadcast_object or all_gather_object."
    )


def overlap(a: Operand, b: Operand) -> bool:
    """Return whether two contiguous operands share memory. Other operands are copied anyway."""
    return a.flat is not None and b.flat is not None and -a.nbytes < a.flat.data_ptr() - b.flat.data_ptr() < b.nbytes


def unwrap_result(value: Any) -> Any:
    """Unwrap the operands in a call's result into the tensors or arrays that the caller gets."""
    if type(value) is list:
        return [unwrap_result(item) for item in value]
    return value.result() if isinstance(value, Operand) else value


def _span(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return address + sum(min(r, 0) for r in reaches), address + sum(max(r, 0) for r in reaches) + itemsize


def _bad_dtype(dtype: object) -> TypeError:
    return TypeError(f"has dtype {dtype}, whose values are not plain bits. Convert it to a dtype of numbers.")


def plain_alias(tensor: Tensor) -> Tensor:
    """Alias a tensor so that any thread may write to it, in or out of inference mode, unseen by autograd."""
    if not tensor.is_inference() or tensor.is_meta:
        return tensor.data
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias  # noqa: SLF001


def _unlocked(array: Any) -> Any:
    """Return a writable alias of a read-only array, to avoid torch's warning. `check_writable` prevents writes."""
    interface = {**array.__array_interface__, "data": (array.__array_interface__["data"][0], False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if 0 in shape:
        return False
    axes = sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True) if size > 1)
    span = 0
    for stride, size in axes:
        if stride == 0:
            return True
        if stride <= span:  # The axes interleave, which only unfold and as_strided cause. Count the distinct locations.
            offsets = sum(np.ix_(*(np.arange(length) * step for step, length in axes)), start=np.zeros((), int))
            return bool(np.unique(offsets).size < offsets.size)
        span += stride * (size - 1)
    return False
