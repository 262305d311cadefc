"""The Communicator's tensor calls as custom ops, ``torch.ops.commlayer.*``, for compiled graphs.

An op takes a communicator's name and a method's arguments, and calls that method. So compiled and eager ranks can share
a call, and get the same checks and errors. Where the method writes to a tensor, the op returns a new one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.errors import CommError

#: Each op's parameters after the communicator's name, and its result.
_SCHEMAS = {
    "broadcast": ("Tensor t, SymInt src", "Tensor"),
    "all_reduce": ("Tensor t, str op", "Tensor"),
    "reduce": ("Tensor t, SymInt dst, str op", "Tensor"),
    "all_gather": ("Tensor t, Tensor? out, SymInt[]? splits, bool uneven", "Tensor"),
    "reduce_scatter": ("Tensor t, Tensor? out, str op, SymInt[]? splits", "Tensor"),
    "all_to_all": ("Tensor t, Tensor? out, SymInt[]? splits, SymInt[]? recv_splits", "Tensor"),
    "gather": ("Tensor t, Tensor? out, SymInt dst", "Tensor"),
    "scatter": ("Tensor t, Tensor? out, SymInt src", "Tensor"),
    "recv": ("Tensor t, SymInt src", "Tensor"),
    "sendrecv": ("Tensor t, SymInt dst, Tensor out, SymInt src", "Tensor"),
    "all_reduce_many": ("Tensor[] tensors, str op", "Tensor[]"),
    "broadcast_many": ("Tensor[] tensors, SymInt src", "Tensor[]"),
    "send": ("Tensor t, SymInt dst", "()"),
    "barrier": ("", "()"),
}
#: The calls that overwrite ``t``.
IN_PLACE = ("broadcast", "all_reduce", "reduce", "recv")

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
    if out is not None or call in IN_PLACE:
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


def _run(call: str, comm: Any, **arguments: Any) -> Any:
    """Make the eager call, with a new tensor in place of each that it writes to."""
    if call in IN_PLACE:
        arguments["t"] = _copy(arguments["t"])
    elif "tensors" in arguments:
        arguments["tensors"] = [_copy(t) for t in arguments["tensors"]]
    elif arguments.get("out") is not None:
        arguments["out"] = torch.empty_like(arguments["out"], memory_format=torch.contiguous_format)
    result = getattr(comm, call)(**arguments)
    return arguments["t"].new_empty(0) if call == "gather" and result is None else result


def _fake(call: str, comm: Any, **arguments: Any) -> Any:
    if "tensors" in arguments:
        return [_copy(t) for t in arguments["tensors"]]
    return None if call in ("send", "barrier") else result_of(call, comm, **arguments)


def _define(call: str, parameters: str, returns: str) -> None:
    names = [parameter.split()[-1] for parameter in parameters.split(", ") if parameter]

    def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda comm, *values: function(call, communicator(comm), **dict(zip(names, values, strict=True)))

    schema = f"(str comm, {parameters})" if parameters else "(str comm)"
    dynamo.ordered_op(call, f"{schema} -> {returns}", by_name(_run), by_name(_fake))


for _call, _schema in _SCHEMAS.items():
    _define(_call, *_schema)
