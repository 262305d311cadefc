"""The prepare function of each tensor collective: it checks the arguments, and returns a `Call`.

All have the parameters of `context.Prepare`. `Context.call` caches their results. So a `Call` must depend only on the
last argument and on the tensors' dtype, shape, layout and device, and must not keep the caller's tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from commlayer.core import rows
from commlayer.core.arguments import ArgumentChecker, WithSplits
from commlayer.core.call import Call, Route
from commlayer.core.context import Context
from commlayer.core.transport import Transport
from commlayer.watch.signatures import Listed, Signature

Counts = Sequence[int] | None


def broadcast(transport: Transport, check: ArgumentChecker, t: Any, _out: None, src: Any) -> Call:
    x, src = check.tensor(t, written=True), check.root(src, "src")
    return Call(("broadcast", x.dtype, x.shape, src), x.nbytes, transport.route_chooser("broadcast", (src,)))


def all_reduce(transport: Transport, check: ArgumentChecker, t: Any, _out: None, op: Any) -> Call:
    x = check.tensor(t, written=True)
    op = check.op(op, x.dtype)
    return Call(("all_reduce", x.dtype, x.shape, op), x.nbytes, transport.route_chooser("all_reduce", (), op))


def all_reduce_sparse(context: Context, t: Tensor) -> None:
    """Sum a sparse tensor in place. The contract has no sparse tensors, so only the bridge and ``nn`` call this."""
    signature = ("all_reduce", t.dtype, t.shape, "sparse")
    context.collective(signature, lambda t: rows.all_reduce_sparse(context.transport, t), t)


def reduce(transport: Transport, check: ArgumentChecker, t: Any, _out: None, arguments: tuple[int, Any]) -> Call:
    x, dst = check.tensor(t, written=True), arguments[0]
    op = check.op(arguments[1], x.dtype)
    return Call(("reduce", x.dtype, x.shape, dst, op), x.nbytes, transport.route_chooser("reduce", (dst,), op))


def all_gather(transport: Transport, check: ArgumentChecker, t: Any, out: Any, splits: Counts | bool) -> Call:
    """``splits`` is the ranks' row counts, None if they are equal, or True if the ranks must first exchange them."""
    x = check.tensor(t)
    mine, *row = x.shape or (1,)
    if splits is True:
        check.out(out, x, (None, *row))
        return Call(("all_gather", x.dtype, ("*", *row)), x.nbytes, rows.all_gather(transport, x), returns_value=True)
    counts = [mine] * check.world_size if splits is None else check.counts(splits, "splits")
    if counts[check.rank] != mine:
        raise check.wrong_value(f"splits {counts} give this rank {counts[check.rank]} rows, but t has {mine}.")
    shape = check.out(out, x, (sum(counts), *row))
    primitive, arguments = rows.primitive_for("all_gather", counts, x.shape)
    details = (("*", *row), Listed(counts)) if arguments else ((mine, *row),)
    return Call(("all_gather", x.dtype, *details), x.nbytes, transport.route_chooser(primitive, arguments), shape)


def reduce_scatter(transport: Transport, check: ArgumentChecker, t: Any, out: Any, argument: Any) -> Call:
    """``argument`` is the op, or the op and the splits."""
    op, splits = argument if type(argument) is WithSplits else (argument, None)
    x = check.tensor(t)
    op, counts = check.op(op, x.dtype), check.splits(splits, x)
    shape = check.out(out, x, (counts[check.rank], *x.shape[1:]))
    primitive, arguments = rows.primitive_for("reduce_scatter", counts, x.shape)
    signature = ("reduce_scatter", x.dtype, x.shape, op, *([Listed(counts)] if arguments else []))
    return Call(signature, x.nbytes, transport.route_chooser(primitive, arguments, op), shape)


def all_to_all(
    transport: Transport, check: ArgumentChecker, t: Any, out: Any, counts: tuple[Counts, Counts, bool]
) -> Call:
    """``counts`` is the rows to send, the rows to receive, and whether the peers must confirm the rows to receive."""
    x = check.tensor(t)
    splits, recv_splits, confirm = counts
    sent, row = check.splits(splits, x), x.shape[1:]
    signature: Signature = ("all_to_all", x.dtype, ("*", *row))
    if recv_splits is None:
        check.out(out, x, (None, *row))
        return Call(signature, x.nbytes, rows.all_to_all(transport, x, sent), returns_value=True)
    signature += ("recv_splits",)
    expected = check.counts(recv_splits, "recv_splits")
    if expected[check.rank] != sent[check.rank]:
        raise check.wrong_value(f"splits {sent} and recv_splits {expected} disagree on what this rank keeps.")
    shape = check.out(out, x, (sum(expected), *row))
    if confirm:
        return Call(signature, x.nbytes, rows.all_to_all(transport, x, sent, expected), returns_value=True)
    elements = rows.elements(expected, x.shape), rows.elements(sent, x.shape)
    return Call(signature, x.nbytes, transport.route_chooser("all_to_all", elements), shape)


def gather(transport: Transport, check: ArgumentChecker, t: Any, out: Any, dst: Any) -> Call:
    x, dst = check.tensor(t), check.root(dst, "dst")
    check.out(out, x, (None, *x.shape[1:]))
    signature = ("gather", x.dtype, ("*", *x.shape[1:]), dst)
    return Call(signature, x.nbytes, rows.gather(transport, x, dst), returns_value=True)


def scatter(transport: Transport, check: ArgumentChecker, t: Any, out: Any, src: Any) -> Call:
    x, src = check.tensor(t), check.root(src, "src")
    counts = check.splits(None, x)
    shape = check.out(out, x, (counts[check.rank], *x.shape[1:]))
    elements = rows.elements(counts, x.shape)
    arriving = rows.counts_for_peer(src, elements[check.rank], check.world_size)
    if src == check.rank:
        choose_route = transport.route_chooser("all_to_all", (arriving, elements))
    else:
        choose_route = _sending_nothing(transport.route_chooser("all_to_all", (arriving, (0,) * check.world_size)))
    return Call(("scatter", x.dtype, x.shape, src), x.nbytes, choose_route, shape)


def _sending_nothing(choose_route: Callable[..., Route]) -> Callable[..., Route]:
    def choose_without_input(out: Any, _t: Any) -> Route:
        nothing = out.new_empty((0, *out.shape[1:]))
        run, launch = choose_route(out, nothing)
        return Route(lambda out, _t: run(out, nothing), launch and (lambda out, _t: launch(out, nothing)))

    return choose_without_input
