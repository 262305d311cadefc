"""The Communicator's tensor calls as custom ops, ``torch.ops.commlayer.*``, for compiled graphs.

An op takes a communicator's name and a method's arguments, and calls that method. So compiled and eager ranks can share
a call, and get the same checks and errors. Where the method writes to a tensor, the op returns a new one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.errors import CommError

Rows = Sequence[int] | None

_communicators: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(comm: Any) -> str:
    """Return a new name for a communicator. It includes the rank, since processes share the compiler's cache."""
    _communicators[name := f"{next(_numbers)}: rank {comm.rank} of {comm.world_size}"] = comm
    return name


def communicator(name: str) -> Any:
    if (comm := _communicators.get(name)) is None:
        raise CommError("A compiled graph uses a communicator that is closed.")
    return comm


def result_of(call: str, comm: Any, t: Tensor, **arguments: Any) -> Tensor:
    """Return an empty tensor shaped like a call's result, for tracing. Its sizes may be symbolic."""
    out, splits, arriving = (arguments.get(name) for name in ("out", "splits", "recv_splits"))
    for name, counts in (("splits", splits), ("recv_splits", arriving)):
        if counts is not None and len(counts) != comm.world_size:
            comm.context.checks[call].counts(counts, name)
    mine, *row = t.shape or (1,)
    if call == "gather" and arguments["dst"] != comm.rank:
        return t.new_empty(0)
    if out is not None or call in ("broadcast", "all_reduce", "reduce", "recv"):
        return torch.empty_like(t if out is None else out, memory_format=torch.contiguous_format)
    if call in ("reduce_scatter", "scatter"):
        rows = (mine + comm.world_size - 1 - comm.rank) // comm.world_size if splits is None else splits[comm.rank]
    elif (arriving := splits if call == "all_gather" else arriving) is not None:
        rows = sum(arriving)
    elif call == "all_gather" and not arguments["uneven"]:
        rows = mine * comm.world_size
    else:
        rows = torch.library.get_ctx().new_dynamic_size()  # The row count depends on the peers' tensors.
    return t.new_empty((rows, *row))


def _copy(t: Tensor) -> Tensor:
    return t.clone(memory_format=torch.contiguous_format)


def _op(call: str, parameters: str, returns: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op. ``run`` takes the bound method and ``fake`` the communicator, then the arguments by name."""
    names = [parameter.split()[-1] for parameter in parameters.split(", ") if parameter]
    return dynamo.ordered_op(
        call,
        f"({', '.join(filter(None, ['str comm', parameters]))}) -> {returns}",
        lambda comm, *values: run(getattr(communicator(comm), call), **dict(zip(names, values, strict=True))),
        lambda comm, *values: fake(communicator(comm), **dict(zip(names, values, strict=True))),
    )


def _in_place(method: Callable[..., Tensor], t: Tensor, **arguments: Any) -> Tensor:
    return method(_copy(t), **arguments)


def _into_new(method: Callable[..., Tensor | None], t: Tensor, out: Tensor | None, **arguments: Any) -> Tensor:
    out = None if out is None else torch.empty_like(out, memory_format=torch.contiguous_format)
    result = method(t, out=out, **arguments)
    return t.new_empty(0) if result is None else result


def _on_one(call: str, parameters: str) -> Any:
    run: Any = _into_new if " out" in parameters else _in_place
    return _op(call, f"Tensor t, {parameters}", "Tensor", run, lambda comm, **named: result_of(call, comm, **named))


def _on_many(call: str, parameter: str) -> Any:
    return _op(
        call,
        f"Tensor[] tensors, {parameter}",
        "Tensor[]",
        lambda method, tensors, **named: method([_copy(t) for t in tensors], **named),
        lambda _comm, tensors, **_: [_copy(t) for t in tensors],
    )


def _without_result(call: str, parameters: str) -> Any:
    return _op(call, parameters, "()", lambda method, **named: method(**named), lambda _comm, **_: None)


broadcast = _on_one("broadcast", "SymInt src")
all_reduce = _on_one("all_reduce", "str op")
reduce = _on_one("reduce", "SymInt dst, str op")
all_gather = _on_one("all_gather", "Tensor? out, SymInt[]? splits, bool uneven")
reduce_scatter = _on_one("reduce_scatter", "Tensor? out, str op, SymInt[]? splits")
all_to_all = _on_one("all_to_all", "Tensor? out, SymInt[]? splits, SymInt[]? recv_splits")
gather = _on_one("gather", "Tensor? out, SymInt dst")
scatter = _on_one("scatter", "Tensor? out, SymInt src")
recv = _on_one("recv", "SymInt src")
sendrecv = _on_one("sendrecv", "SymInt dst, Tensor out, SymInt src")
all_reduce_many = _on_many("all_reduce_many", "str op")
broadcast_many = _on_many("broadcast_many", "SymInt src")
send = _without_result("send", "Tensor t, SymInt dst")
barrier = _without_result("barrier", "")
