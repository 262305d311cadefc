"""``all_reduce`` of a Python or NumPy scalar.

Every rank gets all values with their types, and reduces them itself. So Python's integers never overflow, and a rank
whose total is still the integer 0 does not corrupt the other ranks' floats.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from commlayer.backend import ReduceOp
from commlayer.core.arguments import ArgumentChecker, Op
from commlayer.core.operands import DTYPE_NAMES
from commlayer.core.transport import Transport
from commlayer.errors import MismatchError

TYPES = (int, float, complex, np.number, np.bool_)

_PYTHONS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_KINDS: tuple[type, ...] = (*_PYTHONS, *(np.dtype(name).type for name in DTYPE_NAMES if name != "bfloat16"))
_BYTES = 16


def checked_op(check: ArgumentChecker, value: Any, op: Any) -> Op:
    if isinstance(value, np.generic):
        return check.op(op, check.tensor(np.asarray(value)).dtype)
    if isinstance(value, int) and value.bit_length() >= 8 * _BYTES:
        raise check.wrong_value(f"t has {value.bit_length()} bits, and at most 127 fit. Use all_gather_object.")
    return check.op(op, _PYTHONS[_KINDS[_kind(value)]])


def all_reduce(transport: Transport, op: Op, value: Any) -> Any:
    is_integer = _KINDS[kind := _kind(value)] is int
    raw = value.to_bytes(_BYTES, "little", signed=True) if is_integer else np.array(value, _KINDS[kind]).tobytes()
    everyone = transport.all_gather_integers([kind, *np.frombuffer(raw.ljust(_BYTES, b"\0"), np.int64).tolist()])
    kinds = [_KINDS[theirs[0]] for theirs in everyone]
    values = [_value(kind, np.array(theirs[1:]).tobytes()) for kind, theirs in zip(kinds, everyone, strict=True)]
    if len(set(kinds)) > 1 and not set(kinds) <= {bool, int, float, np.float64}:
        other = next(rank for rank, kind in enumerate(kinds) if kind is not kinds[0])
        raise MismatchError(
            f"all_reduce differs between ranks: t is of type {kinds[0].__name__} on rank 0, and "
            f"{kinds[other].__name__} on rank {other}. Convert it to one type."
        )
    widest: Any = max(kinds, key=_KINDS.index)
    result = _reduced(values, op)
    if issubclass(widest, np.integer):  # NumPy's integers wrap, as in an array.
        return np.array(result % 2**64, np.uint64).astype(widest)[()]
    with np.errstate(over="ignore"):
        return widest(result)


def _kind(value: Any) -> int:
    if isinstance(value, np.generic):
        return _KINDS.index(np.dtype(value.dtype.name).type)
    return next(index for index, kind in enumerate(_PYTHONS) if isinstance(value, kind))


def _value(kind: type, raw: bytes) -> Any:
    return int.from_bytes(raw, "little", signed=True) if kind is int else np.frombuffer(raw, kind)[0].item()


def _reduced(values: list[Any], op: Op) -> Any:
    if op in (ReduceOp.MAX, ReduceOp.MIN):
        pick: Callable[..., Any] = max if op is ReduceOp.MAX else min
        return math.nan if any(value != value for value in values) else pick(values)
    total = functools.reduce(operator.mul if op is ReduceOp.PROD else operator.add, values)
    return total / len(values) if op is ReduceOp.AVG else total
