"""Pickles that travel between ranks. Each is signed with the job's key, since unpickling can run any code.

A pickle with another signature may hold only tensors and plain data. Its sender is a stranger, or a rank whose host has
a different secret.
"""

from __future__ import annotations

import collections
import functools
import hmac
import io
import pathlib
import pickle
from typing import Any, TypeVar

import numpy as np
import torch

from commlayer import compat
from commlayer.errors import SECRET_CURE, ConfigError

T = TypeVar("T", bound=type)

_DIGEST, _SIGNATURE_BYTES = "sha256", 32


def dumps(obj: Any, key: bytes, kind: Any = pickle.Pickler) -> memoryview:
    """Return the pickle and its signature, in memory that is writable, as ``torch.frombuffer`` needs."""
    _with_plain_arrays(kind)(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(obj)
    file.write(hmac.digest(key, file.getbuffer(), _DIGEST))
    return file.getbuffer()


def loads(payload: bytes | bytearray | memoryview, key: bytes, sender: int) -> Any:
    pickled, signature = memoryview(payload)[:-_SIGNATURE_BYTES], payload[-_SIGNATURE_BYTES:]
    if hmac.compare_digest(hmac.digest(key, pickled, _DIGEST), signature):
        return pickle.loads(pickled)
    try:
        return _PlainUnpickler(io.BytesIO(pickled)).load()
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"Rank {sender} has sent more than tensors and plain data ({error}), but its secret differs from this "
            f"rank's, so that is not unpickled. {SECRET_CURE}"
        ) from None


def plain(record: T) -> T:
    """Let a class of commlayer's own count as plain data. Making one must do nothing but store its fields."""
    _PLAIN[f"{record.__module__}.{record.__qualname__}"] = record
    _WITH_ATTRIBUTES.add(record)
    return record


class _PlainUnpickler(pickle._Unpickler):  # noqa: SLF001  # Only the Python version lets a subclass see an opcode.
    def load_build(self: Any) -> None:
        """Set attributes only on an object that the pickle has made, and never on a class or a function."""
        if type(target := self.stack[-2]) not in _WITH_ATTRIBUTES:
            raise pickle.UnpicklingError(f"attributes of a {type(target).__name__}")
        super().load_build()  # type: ignore[misc]

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}  # noqa: SLF001

    def find_class(self, module: str, name: str) -> Any:
        """Allow what torch allows under ``weights_only``, and `_PLAIN`."""
        if (found := _PLAIN.get(path := f"{module}.{name}") or compat.weights_only_globals().get(path)) is None:
            raise pickle.UnpicklingError(path)
        return found


@functools.cache
def _with_plain_arrays(kind: Any) -> Any:
    """Return a pickler whose arrays and tensors can be read safely.

    NumPy's own reconstructors can be made to follow any address, and torch's unpickles a storage without limits.
    """

    def reducer_override(self: Any, obj: Any) -> Any:
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            torch.save(obj, file := io.BytesIO())
            return _storage, (file.getvalue(),)
        if (type(obj) is np.ndarray or isinstance(obj, np.generic)) and obj.dtype.kind in "biufcSUMm":
            order: Any = "F" if (array := np.asarray(obj)).flags.fnc else "C"
            data = pickle.PickleBuffer(array.ravel(order).view(np.uint8).data)
            return _array, (data, array.dtype.str, array.shape, order, array is not obj)
        return inherited(self, obj)

    inherited = getattr(kind, "reducer_override", lambda *_: NotImplemented)
    return type(kind.__name__, (kind,), {"reducer_override": reducer_override})


def _array(data: bytes, dtype: str, shape: tuple[int, ...], order: Any, is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape, order=order)  # frombuffer refuses objects.
    return array[()] if is_scalar else array


def _storage(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError:
        raise pickle.UnpicklingError("code inside a tensor") from None


_BUILT_IN = (bool, int, float, str, list, dict, frozenset, range, slice)
_WITH_ATTRIBUTES: set[type] = {collections.OrderedDict}
_PLAIN: dict[str, Any] = {
    f"{each.__module__}.{each.__qualname__}": each
    for each in (*_BUILT_IN, _array, _storage, collections.defaultdict, pathlib.PosixPath, pathlib.PurePosixPath)
}
