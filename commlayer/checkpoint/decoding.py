"""Turns an encoded state back into values, for this rank of any number of ranks."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer import shards
from commlayer.checkpoint import objects, pieces
from commlayer.checkpoint.encoding import DTYPES, MAPPINGS, SEQUENCES, TEXTS
from commlayer.checkpoint.objects import Place, shown
from commlayer.errors import CheckpointError
from commlayer.shard_tensor import ShardTensor

Entry = dict[str, Any]
_PLAIN = (Tensor, torch.nn.Parameter, ShardTensor)
#: The length of the tuple that is the state of Python's generator. No rank may take another's, as it may with numbers.
_TWISTER_STATE = 625


class Decoder:
    """Decodes into the tensors that a module or an optimizer has now, so a load needs no second copy of those.

    Nothing that the program holds changes until it runs `writes`. ``rank`` is this rank's index among those that saved,
    or None on another number of ranks. Without ``heads``, a head's rows come whole.
    """

    def __init__(
        self, files: pieces.Files, rank: int | None, heads: Sequence[shards.Sharded] | None, *, extend: bool = False
    ) -> None:
        self.writes: list[Callable[[], object]] = []
        self._files, self._rank, self._heads, self._extend = files, rank, heads, extend
        #: New tensors by their first place, and the program's tensors with the pieces that they are to get.
        self._made: dict[str, Tensor] = {}
        self._claimed: dict[int, object] = {}
        self._may_overwrite = objects.may_overwrite(None)
        self._is_plain = self._averages = False

    def root(self, node: Any, key: str, owner: Any, present: Any, *, is_plain: bool, averages: bool = False) -> Any:
        """Decode one key. ``averages`` says that its replicas must be equal, even on as many ranks as saved it."""
        self._may_overwrite, self._is_plain, self._averages = objects.may_overwrite(owner), is_plain, averages
        value = self._decode(node, (key,), present)
        if is_plain and not objects.restored_in_place(present) <= objects.restored_in_place(value):
            raise CheckpointError(f"{shown((key,))} has a parameter or a generator that does not fit what was saved.")
        return value

    def _decode(self, node: Any, place: Place, present: Any = None, like: Tensor | None = None) -> Any:
        """``present`` is what the program has at this place, and ``like`` the parameter whose state it is."""
        if present is objects.ELSEWHERE:
            return present
        if isinstance(node, list):
            now = present if isinstance(present, list | tuple) and len(present) == len(node) else [None] * len(node)
            return [self._decode(item, (*place, index), now[index]) for index, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return node
        ((kind, entry),) = node.items()
        if kind in ("tensor", "ranks"):
            return self._choose(entry if kind == "ranks" else [node], place, present, like)
        if kind in SEQUENCES:
            return SEQUENCES[kind](self._decode(entry, place, present))
        if kind in MAPPINGS:
            mapping, held = MAPPINGS[kind](), present if isinstance(present, Mapping) else {}
            like = present.like if isinstance(present, objects.ParameterState) else None
            for key, item in entry[0]:
                key = self._decode(key, place)
                if item != {"own": None} or key in held:  # A head's record of its classes stays as it is.
                    mapping[key] = self._decode(item, (*place, key), held.get(key), like)
            if entry[1] is not None:
                vars(mapping)["_metadata"] = self._decode(entry[1], place)
            return mapping
        return TEXTS[kind][2](entry) if kind in TEXTS else self._other(kind, entry, place, present)

    def _other(self, kind: str, entry: Any, place: Place, present: Any) -> Any:
        match kind:
            case "numpy":
                array = self._decode(entry[0], place).numpy().view(entry[1] if np.dtype(entry[1]).itemsize else "U1")
                return array.reshape(entry[2]) if entry[2] is not None else array[0] if len(array) else np.str_()
            case "layout":
                *indices, values = self._decode(entry[1], place)
                options = {"is_coalesced": entry[3]} if len(indices) == 1 else {"layout": getattr(torch, entry[0])}
                make: Any = torch.sparse_coo_tensor if len(indices) == 1 else torch.sparse_compressed_tensor
                return make(*indices, values, entry[2], device="cpu", check_invariants=False, **options)
            case "generator":
                generator, state = objects.GENERATORS[entry[0]], self._decode(entry[1], place)
                target = present if type(present) is generator.kind else generator.new(state)
                self.writes.append(functools.partial(generator.set, target, state))
                return target
            case "scalar":  # Only earlier formats have this kind and the next two.
                t = torch.tensor(entry[0], dtype=DTYPES[entry[1]], device="cpu")
                if not self._takes(present, t.shape, t.dtype, entry):
                    return t
                self.writes.append(functools.partial(present.copy_, t))
            case "sparse":
                return self._decode(entry[0], place).to_sparse(entry[1])
            case "pairs":
                return torch.view_as_complex(self._decode(entry, place))
        return present

    def _choose(self, nodes: list[Any], place: Place, present: Any, like: Tensor | None) -> Any:
        """Decode a value from each saving rank's node, or from one that they share."""
        held = [node for node in nodes if node != {"elsewhere": None}]
        entries = [node["tensor"] for node in held if isinstance(node, dict) and "tensor" in node]
        entries = entries if len(entries) == len(held) else []
        are_equal = len(held) < 2 or len({json.dumps(_bare(node)) for node in held}) == 1
        if entries and (rows := self._rows(entries, place, present, like, are_equal)) is not None:
            return rows
        rule = entries[0].get("rule") if entries else None
        if rule == "mean" and not are_equal and (self._rank is None or self._averages):
            return self._tensor(entries, place, present, like)
        own = self._rank if len(held) == len(nodes) > 1 else None
        if not are_equal and (by_key := _by_key(held, own or 0)) is not None:
            chosen = by_key
        elif own is not None:
            chosen = nodes[own]
        elif are_equal or rule == "first" or (self._is_plain and all(map(_is_numbers, held))):
            chosen = held[0]
        else:
            raise CheckpointError(
                f"{shown(place)} differs between the {len(nodes)} ranks that saved it, so it loads only on as many. "
                f"Leave {place[0]!r} out of the load, and start it afresh."
            )
        if isinstance(chosen, dict) and "tensor" in chosen:
            return self._tensor([chosen["tensor"]], place, present, like)
        return self._decode(chosen, place, present, like)

    def _tensor(self, entries: list[Entry], place: Place, present: Any, like: Tensor | None) -> Tensor:
        """Decode a tensor, or the mean of several."""
        entry, streams = entries[0], [self._files.stream(each["pieces"]) for each in entries]
        dtype, shape = DTYPES[entry["dtype"]], torch.Size(entry["shape"])
        if shape and isinstance(like, ShardTensor) and self._heads is not None and (self._rank is None or self._extend):
            raise CheckpointError(
                f"{shown(place)} is neither a number nor shaped like the head's weight, so it cannot be divided anew. "
                f"Leave {place[0]!r} out of the load."
            )
        if self._takes(present, shape, dtype, entry["pieces"]):
            self.writes.append(functools.partial(pieces.fill, _alias(present), dtype, streams))
            return present  # type: ignore[no-any-return]
        if (t := self._made.get(entry.get("same", ""))) is None or t.shape != shape:
            device = like.device if like is not None and like.shape == shape and shape else "cpu"
            t = torch.empty(shape, dtype=dtype, device=device)
            t = t.new_empty_strided(shape, entry["strides"]) if "strides" in entry else t
            pieces.fill(t, dtype, streams)
            t = torch.nn.Parameter(t, entry["parameter"]) if "parameter" in entry else t
            self._made[entry.get("same") or shown(place)] = t
        return t

    def _takes(self, present: Any, shape: torch.Size, dtype: torch.dtype | None, content: object) -> bool:
        """Return whether to write into the program's tensor. One that is tied to another must get the same content."""
        if type(present) not in _PLAIN or present.layout is not torch.strided:
            return False
        if present.is_meta or present.is_quantized or not self._may_overwrite(present, dtype) or present.shape != shape:
            return False
        is_expanded = any(size > 1 and not stride for size, stride in zip(shape, present.stride(), strict=True))
        is_free = not present.numel() or self._claimed.setdefault(present.data_ptr(), content) == content
        return is_free and not is_expanded

    def _rows(self, entries: list[Entry], place: Place, present: Any, like: Any, are_equal: bool) -> Tensor | None:
        """Return this rank's rows of a matrix that the ranks held together, or None if the tensors are not that."""
        marks: list[Any] = [entry.get("rows") for entry in entries]
        if None in marks or len({(mark[1], entry["shape"][1]) for mark, entry in zip(marks, entries, strict=True)}) > 1:
            return None
        (_, total, is_certain), width = marks[0], entries[0]["shape"][1]
        fitting = self._fitting(total, width, present if like is None and isinstance(present, Tensor) else like)
        # A tensor may have a shard's shape by chance. If all ranks saved equal values, it counts as rows only if the
        # program's tensor has another shape now.
        if not is_certain:
            has_changed = isinstance(present, Tensor) and list(present.shape) != entries[0]["shape"]
            if (self._rank is not None and not self._extend) or not fitting or (are_equal and not has_changed):
                return None
        if len(fitting) != 1:
            here = " or ".join({f"{h.place[1]} of size {h.weight.shape[1]}" for h in self._heads or ()}) or "none"
            raise CheckpointError(
                f"{shown(place)} was saved for a head with {total} centres of size {width}, but here there are {here}. "
                "Build the head as it was. To add classes, pass extend=True."
            )
        ((wanted, new_total),) = fitting
        dtype, shape = DTYPES[entries[0]["dtype"]], torch.Size([len(wanted), width])
        if self._takes(present, shape, None, entries[0]["pieces"]):
            result = present
        elif new_total > total and like is None and isinstance(present, Tensor) and present.shape == shape:
            result = _alias(present).to("cpu", dtype, copy=True)
        else:
            kind = {"dtype": dtype, "device": "cpu"} if like is None else {"dtype": like.dtype, "device": like.device}
            result = torch.zeros(shape, **kind) if new_total > total else torch.empty(shape, **kind)
        target, done, own = _alias(result), wanted.start, entries[(self._rank or 0) % len(entries)]
        # Several ranks hold the same rows if the head has a subgroup, so start with this rank's own.
        for entry in sorted(entries, key=lambda each: (each["rows"][0], each is not own)):
            start, stop = entry["rows"][0], min(entry["rows"][0] + entry["shape"][0], wanted.stop)
            if start <= done < stop:
                stream = self._files.stream(entry["pieces"], (done - start) * width * dtype.itemsize)
                part, done = target[done - wanted.start : stop - wanted.start], stop
                self.writes.append(functools.partial(pieces.fill, part, dtype, [stream]))
        if done < min(total, wanted.stop):
            raise CheckpointError(f"The checkpoint lacks row {done} of {shown(place)}.")
        if like is not None:  # New classes have no optimizer state.
            self.writes.append(target[done - wanted.start :].zero_)
            return target
        # Keep the mark for an optimizer nested in another object, which needs it to save before its next step.
        keeps_mark = is_certain and self._heads is not None and result is not present
        return ShardTensor.at(result, (wanted.start, new_total)) if keeps_mark else result

    def _fitting(self, total: int, width: int, now: Any) -> set[tuple[range, int]]:
        """Return the rows that this rank may want of a saved matrix, each with their total."""
        if self._heads is None:
            return {(range(total), total)}
        if isinstance(now, ShardTensor) and now.place is not None:
            candidates = [(*now.place, now.shape)]
        else:
            candidates = [(*h.place, h.weight.shape) for h in self._heads if now is None or now.shape == h.weight.shape]
        return {
            (range(start, start + shape[0]), size)
            for start, size, shape in candidates
            if shape[1] == width and (size == total or (self._extend and size > total))
        }


def _alias(t: Tensor) -> Tensor:
    return t.as_subclass(Tensor).detach()


def _bare(node: Any) -> Any:
    is_tensor = isinstance(node, dict) and "tensor" in node
    return [node["tensor"][key] for key in ("dtype", "shape", "pieces")] if is_tensor else node


def _is_numbers(node: Any) -> bool:
    """Whether a node holds nothing but None and numbers, such as a running loss, in any containers."""
    if not isinstance(node, dict):
        return all(map(_is_numbers, node)) if isinstance(node, list) else _is_number(node)
    ((kind, entry),) = node.items()
    if kind in MAPPINGS:
        return all(_is_numbers(item) for _, item in entry[0])
    if kind in ("tensor", "numpy"):
        return not (entry["shape"] if kind == "tensor" else entry[2])
    return kind == "tuple" and len(entry) != _TWISTER_STATE and _is_numbers(entry)


def _is_number(value: Any) -> bool:
    """Leave out integers beyond 64 bits, since those are the state of one of NumPy's generators."""
    return not isinstance(value, str) and not (isinstance(value, int) and value >= 2**64)


def _by_key(nodes: list[Any], own: int) -> Any:
    """Return mappings that have the same keys as one mapping, in the order of rank ``own``'s, or else None."""
    if not all(isinstance(node, dict) and node.keys() == nodes[0].keys() <= MAPPINGS.keys() for node in nodes):
        return None
    ((kind, (pairs, versions)),) = nodes[own].items()
    tables = [{json.dumps(key): item for key, item in node[kind][0]} for node in nodes]
    if any(table.keys() != tables[0].keys() for table in tables):
        return None
    return {kind: [[[key, {"ranks": [table[json.dumps(key)] for table in tables]}] for key, _ in pairs], versions]}
