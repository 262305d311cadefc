"""Encodes a state as JSON, with its tensors as pieces. Unlike a pickle, it cannot name code to run.

JSON's own values are stored as they are. Any other value is an object whose single key names its kind.
"""

from __future__ import annotations

import collections
import json
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer.checkpoint import objects, pieces
from commlayer.checkpoint.objects import Place, shown
from commlayer.errors import CheckpointError
from commlayer.shard_tensor import ShardTensor

SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
DTYPES = {str(t): t for t in vars(torch).values() if type(t) is torch.dtype}
#: For each kind that is stored as text: its class, its encoder and its decoder.
TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, repr, complex),
    "path": (pathlib.Path, str, pathlib.Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, str, DTYPES.__getitem__),
}
#: The tensors that make up each sparse layout but COO.
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_COMPRESSED = {"sparse_csr": _BY_ROW, "sparse_bsr": _BY_ROW, "sparse_csc": _BY_COLUMN, "sparse_bsc": _BY_COLUMN}
_DEEPEST = 100


class Encoder:
    def __init__(self, state: Mapping[str, Any]) -> None:
        #: This rank's pieces, by name, and the rows that it holds of each tensor that is a head's for certain.
        self.pieces: pieces.Chunks = {}
        self.rows: dict[str, tuple[int, int, int]] = {}
        self._roles = objects.Roles(state)
        #: Each tensor's first place and its pieces. Holding the tensor keeps its address from being reused.
        self._seen: dict[object, tuple[str, list[str], Tensor]] = {}

    def encode(self, value: Any, place: Place, in_module: bool = False) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, place, in_module)
        if len(place) > _DEEPEST:
            raise CheckpointError(f"{shown(place[:1])} is nested more than {_DEEPEST} deep, or holds itself.")
        if value is objects.ELSEWHERE:
            return {"elsewhere": None}
        is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in "biufcSUMm":
            array = np.asarray(value)
            raw = torch.from_numpy(np.require(array.ravel().view(np.uint8), requirements="W"))
            shape = list(array.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [{"tensor": self._entry(raw, place)}, array.dtype.str, shape]}
        if type(value) is list:
            return [self.encode(item, (*place, index)) for index, item in enumerate(value)]
        for kind, each in SEQUENCES.items():
            if isinstance(value, each):
                items = self.encode(list(value), place)
                return {kind: sorted(items, key=json.dumps) if "set" in kind else items}
        for kind, each in MAPPINGS.items():
            if isinstance(value, each):
                versions = getattr(value, "_metadata", None)  # A module's state dict carries its layers' versions.
                pairs = [
                    [self.encode(key, place), self.encode(item, (*place, key), versions is not None)]
                    for key, item in value.items()
                ]
                return {kind: [pairs, self.encode(versions, place)]}
        for kind, (each, to_text, _) in TEXTS.items():
            if isinstance(value, each):
                return {kind: to_text(value)}
        for kind, generator in objects.GENERATORS.items():
            if type(value) is generator.kind:
                return {"generator": [kind, self.encode(generator.get(value), place)]}
        cure = "Give it a key of its own in the state" if hasattr(value, "state_dict") else "Convert it to plain data"
        raise CheckpointError(f"{shown(place)} is a {type(value).__name__}, which only a pickle could hold. {cure}.")

    def _tensor(self, t: Tensor, place: Place, in_module: bool) -> Any:
        if isinstance(t, ShardTensor) and t.place is None:
            return {"own": None}
        if type(t) not in (Tensor, torch.nn.Parameter, ShardTensor):
            raise CheckpointError(
                f"{shown(place)} is a {type(t).__name__}, and may hold only this rank's part. Save a model that FSDP "
                "shards with torch.distributed.checkpoint."
            )
        layout = str(t.layout).removeprefix("torch.")
        if t.is_meta or t.is_nested or t.is_quantized or layout not in ("strided", "sparse_coo", *_COMPRESSED):
            raise CheckpointError(f"{shown(place)} is a meta, nested or quantised tensor. Convert it to a plain one.")
        if layout != "strided":
            t, is_coalesced = t.detach(), t.is_sparse and t.is_coalesced()
            parts = [getattr(t, name)() for name in _COMPRESSED.get(layout, ("_indices", "_values"))]
            return {"layout": [layout, self.encode(parts, place), list(t.shape), is_coalesced]}
        entry = self._entry(plain := t.as_subclass(Tensor).detach(), place)
        if not plain.is_contiguous():  # torch's fused optimizers assume that their state has its parameter's layout.
            entry["strides"] = list(torch.empty_like(plain, device="meta").stride())
        if isinstance(t, torch.nn.Parameter):
            entry["parameter"] = t.requires_grad
        entry |= self._roles.of(t, in_module)
        if "rows" in entry and entry["rows"][2]:
            self.rows[shown(place)] = entry["rows"][0], entry["rows"][0] + len(t), entry["rows"][1]
        return {"tensor": entry}

    def _entry(self, t: Tensor, place: Place) -> dict[str, Any]:
        key = t.data_ptr(), t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()
        entry: dict[str, Any] = {"dtype": str(t.dtype), "shape": list(t.shape)}
        if key in self._seen and t.numel():
            return entry | {"pieces": self._seen[key][1], "same": self._seen[key][0]}
        named = [(pieces.checksum(pieces.bytes_of(chunk)), chunk) for chunk in pieces.chunks(t)]
        self.pieces.update(named)
        self._seen[key] = shown(place), [name for name, _ in named], t
        return entry | {"pieces": self._seen[key][1]}


def slots_of(node: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """Return a container's outline, and where each of its items lies. A sequence of scalars counts as one value."""
    kind, entry = next(iter(node.items())) if isinstance(node, dict) else ("list", node)
    if kind in MAPPINGS:
        return [kind, [key for key, _ in entry[0]], entry[1]], [(pair, 1) for pair in entry[0]]
    if kind in ("list", "tuple") and isinstance(entry, list) and any(isinstance(each, list | dict) for each in entry):
        return [kind, len(entry)], [(entry, index) for index in range(len(entry))]
    return None, []


def differences(first: Any, second: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    """Yield the paths of the smallest values in which two trees differ. Python's own == confuses 1 with True."""
    if json.dumps(first) != json.dumps(second):
        (outline, ours), (other, theirs) = slots_of(first), slots_of(second)
        if outline is None or json.dumps(outline) != json.dumps(other):
            yield path
        else:
            for index, ((a, i), (b, j)) in enumerate(zip(ours, theirs, strict=True)):
                yield from differences(a[i], b[j], (*path, index))


def pieces_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "tensor" in node:
        yield from node["tensor"]["pieces"]
    elif isinstance(node, list | dict):
        for each in node.values() if isinstance(node, dict) else node:
            yield from pieces_in(each)
