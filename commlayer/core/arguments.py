"""Checks of a call's arguments, made before anything is sent."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from commlayer.backend import ReduceOp
from commlayer.core.operands import DTYPE_NAMES, Operand, operand

_OPS: dict[str, ReduceOp] = {op.value: op for op in ReduceOp} | {"product": ReduceOp.PROD}
_REDUCED = frozenset(DTYPE_NAMES.values())
_INT = frozenset({int})
_TORCH_OP = type(dist.ReduceOp.SUM)


class BitwiseOp(str, enum.Enum):
    """torch's bitwise reductions. The Communicator's contract does not have them, so only the bridge passes them."""

    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"

    __str__ = str.__str__


Op = ReduceOp | BitwiseOp


class WithSplits(NamedTuple):
    """The op and the splits of a reduce_scatter. A class of its own tells the pair from a tuple passed as the op."""

    op: Any
    splits: tuple[int, ...] | None


def is_defined(op: ReduceOp, dtype: torch.dtype) -> bool:
    if op is ReduceOp.AVG:
        return dtype.is_floating_point or dtype.is_complex
    return op is ReduceOp.SUM or not dtype.is_complex


def op_name(op: Any) -> Any:
    """Return the name of one of commlayer's or torch's ops. Any other value is returned unchanged."""
    kind = getattr(op, "op", op)  # An instance of torch's ReduceOp holds one of its constants.
    return kind.name if isinstance(kind, (_TORCH_OP, ReduceOp)) else kind


def even_splits(rows: int, parts: int) -> list[int]:
    """Return row counts as ``torch.tensor_split`` makes them: the first parts take the remainder."""
    size, remainder = divmod(rows, parts)
    return [size + 1] * remainder + [size] * (parts - remainder)


class ArgumentChecker:
    """Checks the arguments of one of the Communicator's methods. Its errors name that method and the rank."""

    __slots__ = ("_where", "rank", "world_size")

    def __init__(self, call: str, rank: int, world_size: int) -> None:
        self._where = f"{call} on rank {rank}"
        self.rank = rank
        self.world_size = world_size

    def wrong_type(self, problem: str) -> TypeError:
        return TypeError(f"{self._where}: {problem}")

    def wrong_value(self, problem: str) -> ValueError:
        return ValueError(f"{self._where}: {problem}")

    def tensor(self, value: Any, name: str = "t", *, written: bool = False) -> Operand:
        try:
            x = operand(value)
            if written:
                x.check_writable()
        except TypeError as error:
            raise self.wrong_type(f"{name} {error}") from None
        except ValueError as error:
            raise self.wrong_value(f"{name} {error}") from None
        if x.tensor.is_meta:
            raise self.wrong_value(f"{name} is a meta tensor, which holds no data. Pass one on a real device.")
        return x

    def tensors(self, values: Iterable[Any]) -> list[Operand]:
        """Check tensors that are all written in place."""
        if hasattr(values, "shape") or not isinstance(values, Iterable):
            raise self.wrong_type(f"tensors is one {type(values).__name__}. Pass a list of tensors.")
        return [self.tensor(value, f"tensors[{index}]", written=True) for index, value in enumerate(values)]

    def out(self, value: Any, like: Operand, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Check the caller's ``out`` buffer, if there is one, and return ``shape``.

        If ``shape[0]`` is None, the buffer may have any number of rows.
        """
        if value is None:
            return shape
        out = self.tensor(value, "out", written=True)
        if out.dtype is not like.dtype:
            raise self.wrong_type(f"out has dtype {out.dtype} and t has {like.dtype}. Give both the same.")
        if out.shape != shape and (shape[0] is not None or not out.shape or out.shape[1:] != shape[1:]):
            raise self.wrong_value(
                f"out has shape {list(out.shape)}, but the result has {list(shape)}.".replace("None", "*")
            )
        return shape

    def rows(self, x: Operand) -> int:
        if not x.shape:
            raise self.wrong_value("t is 0-d, so it has no rows to split. Pass t.reshape(1).")
        return x.shape[0]

    def op(self, value: Any, dtype: torch.dtype) -> Op:
        if dtype not in _REDUCED:
            raise self.wrong_type(
                f"t's dtype can be moved, but not reduced. Convert it to one of {', '.join(DTYPE_NAMES)}."
            )
        if isinstance(value, BitwiseOp):
            if dtype.is_floating_point or dtype.is_complex:
                raise self.wrong_type(f"a bitwise op needs integers or bools, not {dtype}.")
            return value
        op = (_OPS.get(value) if isinstance(value, str) else None) or self._unusual_op(value)
        if is_defined(op, dtype):
            return op
        if op is ReduceOp.AVG:
            raise self.wrong_type(f"avg of {dtype} would have to round. Convert to floating point, or use sum.")
        raise self.wrong_type(f"{op} is not available for {dtype}. Complex numbers take sum and avg.")

    def _unusual_op(self, value: Any) -> ReduceOp:
        name, expected = op_name(value), f"Use one of {', '.join(ReduceOp)}."
        if not isinstance(name, str):
            raise self.wrong_type(f"op is {value!r}, not a string or a ReduceOp. {expected}")
        if name.lower() not in _OPS:
            raise self.wrong_value(f"op {name!r} is not known. {expected}")
        return _OPS[name.lower()]

    def integer(self, value: Any, name: str) -> int:
        try:
            return operator.index(value)
        except TypeError:
            raise self.wrong_type(f"{name} is {value!r}, not an integer.") from None

    def root(self, value: Any, name: str) -> int:
        if isinstance(value, bool):
            raise self.wrong_type(f"{name} is {value}, not a rank.")
        rank = value if type(value) is int else self.integer(value, name)
        if not 0 <= rank < self.world_size:
            raise self.wrong_value(
                f"{name} is {rank}, but this communicator's ranks run from 0 to {self.world_size - 1}. "
                "Pass a rank within it, not a GPU index or a rank of its parent."
            )
        return rank

    def peer(self, value: Any, name: str) -> int:
        rank = self.root(value, name)
        if rank == self.rank:
            raise self.wrong_value(f"{name} is this rank itself, so the call could never end. Use copy_ instead.")
        return rank

    def counts(self, value: Any, name: str) -> list[int]:
        """Check one row count for each rank."""
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, Iterable):
            raise self.wrong_type(f"{name} is {value!r}. Pass a list with one row count for each rank.")
        counts = [self.integer(item, f"an entry of {name}") for item in items]
        if len(counts) != self.world_size or min(counts) < 0:
            raise self.wrong_value(f"{name} is {counts}. Give {self.world_size} row counts, none below 0.")
        return counts

    def key(self, counts: Any, name: str) -> tuple[int, ...] | None:
        """Return row counts as a tuple, which the call cache can hash.

        Plain integers are not checked here: the collective checks them when the cache misses.
        """
        if counts is None:
            return None
        is_plain = type(counts) in (list, tuple) and _INT.issuperset(map(type, counts))
        return tuple(counts if is_plain else self.counts(counts, name))

    def splits(self, value: Any, x: Operand) -> list[int]:
        """Check row counts that divide ``x`` among the ranks, or make even ones."""
        rows = self.rows(x)
        if value is None:
            return even_splits(rows, self.world_size)
        splits = self.counts(value, "splits")
        if sum(splits) != rows:
            raise self.wrong_value(f"splits {splits} add up to {sum(splits)}, but t has {rows} rows.")
        return splits


class Checks(dict[str, ArgumentChecker]):
    """One rank's `ArgumentChecker`, by the name of the call."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._place = rank, world_size
        # Create these entries now. torch.compile traces their lookup, and would recompile if one appeared later.
        self.update({call: self[call] for call in ("reduce", "all_gather", "reduce_scatter", "all_to_all")})

    def __missing__(self, call: str) -> ArgumentChecker:
        return self.setdefault(call, ArgumentChecker(call, *self._place))
