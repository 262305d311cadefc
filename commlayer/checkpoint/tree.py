"""Encodes plain data as JSON, with its tensors stored separately. Unlike a pickle, it cannot name code to run.

JSON's own values are stored as they are. Any other value is an object whose single key names its kind.
"""

from __future__ import annotations

import collections
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer import shards
from commlayer.errors import CheckpointError
from commlayer.nn.shard_tensor import ShardTensor

#: The keys and indices that lead to a value.
Place = tuple[Any, ...]

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
#: For each kind that is stored as text: its class, its encoder and its decoder.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, repr, complex),
    "path": (pathlib.Path, str, pathlib.Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, str, {str(t): t for t in vars(torch).values() if type(t) is torch.dtype}.__getitem__),
}


def shown(place: Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)


class Encoder:
    def __init__(self) -> None:
        #: The replicated tensors, and this rank's rows of the sharded ones, by their names in a file.
        self.common: dict[str, Tensor] = {}
        self.shards: dict[str, ShardTensor] = {}
        self._divided = shards.divided()
        self._names: dict[object, str] = {}
        #: One tensor for each storage seen so far. Holding it keeps that address from being reused.
        self._storages: dict[int, Tensor] = {}

    def encode(self, value: Any, place: Place) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [self._keep(raw, place), value.dtype.str, shape]}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, place)
        if type(value) is list:
            return [self.encode(item, (*place, index)) for index, item in enumerate(value)]
        for kind, each in _SEQUENCES.items():
            if isinstance(value, each):
                return {kind: self.encode(list(value), place)}
        for kind, each in _MAPPINGS.items():
            if isinstance(value, each):
                pairs = [[self.encode(key, place), self.encode(item, (*place, key))] for key, item in value.items()]
                # A module's state dict carries its layers' versions in an attribute.
                return {kind: [pairs, self.encode(getattr(value, "_metadata", None), place)]}
        for kind, (each, to_text, _) in _TEXTS.items():
            if isinstance(value, each):
                return {kind: to_text(value)}
        cure = "Give it a key of its own in the state" if hasattr(value, "state_dict") else "Convert it to plain data"
        raise CheckpointError(f"{shown(place)} is a {type(value).__name__}, which only a pickle could hold. {cure}.")

    def _tensor(self, t: Tensor, place: Place) -> Any:
        if isinstance(t, ShardTensor):
            if t.place is None:
                return {"own": None}
            self.shards[shown(place)] = t
            return {"rows": [shown(place), t.place[1], t.shape[1]]}
        if type(t) not in (Tensor, torch.nn.Parameter):
            raise CheckpointError(
                f"{shown(place)} is a {type(t).__name__}, and may hold only this rank's part. Save a model that FSDP "
                "shards with torch.distributed.checkpoint."
            )
        if t.is_sparse:
            return {"sparse": [self._tensor(t.to_dense(), place), t.sparse_dim()]}
        if t.is_complex():
            return {"pairs": self._tensor(torch.view_as_real(t.detach().resolve_conj()), place)}
        if t in self._divided:
            raise CheckpointError(f"{shown(place)} is this rank's shard alone. Put the head itself in the state.")
        if t.is_contiguous():
            return {"tensor": [self._keep(t, place)]}
        # Record the strides, since torch's fused optimizers assume that their state has its parameter's layout.
        return {"strided": [self._keep(t, place), list(torch.empty_like(t, device="meta").stride())]}

    def _keep(self, t: Tensor, place: Place) -> str:
        """Add a tensor to `common`.

        Tied weights are stored once, and other views are copied, as safetensors requires.
        """
        key, storage = (t.data_ptr(), t.dtype, t.shape, t.stride()), t.untyped_storage().data_ptr()
        if key not in self._names:
            name = self._names[key] = f"{len(self.common)} {shown(place)}"
            self.common[name] = t.detach().clone() if storage in self._storages else t
            self._storages[storage] = t
        return self._names[key]


def decode(node: Any, place: Place, read: Callable[[str, Any, Place], Any]) -> Any:
    """Decode a tree. ``read(kind, entry, place)`` returns the values of the kinds "tensor", "rows" and "own"."""
    if isinstance(node, list):
        return [decode(item, (*place, index), read) for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    ((kind, entry),) = node.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(entry, place, read))
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind]()
        for key, item in entry[0]:
            key = decode(key, place, read)
            mapping[key] = decode(item, (*place, key), read)
        if entry[1] is not None:
            vars(mapping)["_metadata"] = decode(entry[1], place, read)
        return mapping
    if kind in _TEXTS:
        return _TEXTS[kind][2](entry)
    if kind == "numpy":
        array = np.frombuffer(read("tensor", entry, place).numpy(), entry[1]).copy()
        return array[0] if entry[2] is None else array.reshape(entry[2])
    if kind == "strided":
        t = read("tensor", entry, place)
        return t.new_empty_strided(t.shape, entry[1]).copy_(t)
    if kind == "sparse":
        return decode(entry[0], place, read).to_sparse(entry[1])
    if kind == "pairs":
        return torch.view_as_complex(decode(entry, place, read))
    return read(kind, entry, place)
