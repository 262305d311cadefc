"""The four main collectives, from a caller's arguments to one primitive.

A plan must follow from the argument and the tensors' dtype, shape, device and layout alone: `Repeats` keeps it
for later calls that agree in those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from commlayer.backend import ReduceOp
from commlayer.core import rows
from commlayer.core.arguments import Arguments
from commlayer.core.operands import Operand
from commlayer.watch.signatures import Listed, Signature


class Plan(NamedTuple):
    """A checked call that is one primitive. The last five fields are the arguments of `Transport.run`."""

    signature: Signature
    result: Operand
    primitive: str
    target: Operand | None
    source: Operand | None
    arguments: tuple[Any, ...] = ()
    op: ReduceOp | None = None


#: Takes the checks, ``t``, ``out`` and the call's one other argument.
Planner = Callable[[Arguments, Any, Any, Any], Plan]


def broadcast(check: Arguments, t: Any, out: None, src: Any) -> Plan:
    x, src = check.tensor(t, written=True), check.root(src, "src")
    target, source = (None, x) if src == check.rank else (x, None)
    return Plan(("broadcast", x.dtype, x.shape, src), x, "broadcast", target, source, (src,))


def all_reduce(check: Arguments, t: Any, out: None, op: Any) -> Plan:
    x = check.tensor(t, written=True)
    op = check.op(op, x.dtype)
    return Plan(("all_reduce", x.dtype, x.shape, op), x, "all_reduce", x, x, (), op)


def all_gather(check: Arguments, t: Any, out: Any, splits: Any) -> Plan:
    x = check.tensor(t)
    mine, *row = x.shape or (1,)
    counts = [mine] * check.world_size if splits is None else check.counts(splits, "splits")
    if counts[check.rank] != mine:
        raise check.wrong_value(f"splits {counts} give this rank {counts[check.rank]} rows, but t has {mine}.")
    target = check.out(out, x, (sum(counts), *row))
    primitive, arguments = rows.primitive_for("all_gather", counts, x)
    shape = (("*", *row), Listed(counts)) if arguments else ((mine, *row),)
    return Plan(("all_gather", x.dtype, *shape), target, primitive, target, x, arguments)


def reduce_scatter(check: Arguments, t: Any, out: Any, op: Any, splits: Any = None) -> Plan:
    x = check.tensor(t)
    op, counts = check.op(op, x.dtype), check.splits(splits, x)
    target = check.out(out, x, (counts[check.rank], *x.shape[1:]))
    primitive, arguments = rows.primitive_for("reduce_scatter", counts, x)
    signature = ("reduce_scatter", x.dtype, x.shape, op, *([Listed(counts)] if arguments else []))
    return Plan(signature, target, primitive, target, x, arguments, op)
