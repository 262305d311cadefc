"""What torch.compile traces in place of a Communicator's call: a custom op, and a copy for an in-place call.

An async call ends before the graph continues. A graph assumes that only its own ops change memory, so a result that
arrived later would be lost if the program waited only for the last of its handles.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.core import custom_ops
from commlayer.core.arguments import WithSplits, op_name
from commlayer.core.work import Finished


def call(context: Any, prepare: Any, t: Any, out: Any, argument: Any, async_op: bool) -> Any:
    """Replace `Context.call` while torch.compile traces."""
    name, arguments = prepare.__name__, {"t": t, "out": out}
    if name in custom_ops.IN_PLACE:
        arguments, out = {"t": t}, t
    if name in ("broadcast", "scatter"):
        arguments["src"] = argument
    elif name == "all_reduce":
        arguments["op"] = argument
    elif name == "reduce":
        arguments["dst"], arguments["op"] = argument
    elif name == "all_gather":
        arguments["splits"], arguments["uneven"] = (None, True) if argument is True else (argument, False)
    elif name == "reduce_scatter":
        arguments["op"], arguments["splits"] = argument if isinstance(argument, WithSplits) else (argument, None)
    elif name == "all_to_all":
        arguments["splits"], arguments["recv_splits"], _ = argument
    else:
        arguments["dst"] = argument
    result = through_op(context, name, out, **arguments)
    result = None if name == "gather" and argument != context.group.rank else result
    return Finished(result) if async_op else result


def many(context: Any, name: str, tensors: Any, async_op: bool, **arguments: Any) -> Any:
    tensors = tensors if hasattr(type(tensors), "shape") else list(tensors)
    result = through_op(context, name, tensors, tensors=tensors, **arguments)
    return Finished(result) if async_op else result


def message(context: Any, name: str, written: Any, async_op: bool, **arguments: Any) -> Any:
    """An async message runs between two graphs. If it ended before the graph went on, a ring would deadlock."""
    if async_op:
        return _eagerly(context.name, name, {**arguments, "async_op": True})
    return through_op(context, name, written, **arguments)


def through_op(context: Any, name: str, written: Any, **arguments: Any) -> Any:
    """Call a custom op with ``arguments``, in its schema's order, and copy the result to ``written`` if given."""
    dynamo.give_up_on_checkpoint()
    if not all(_fits_an_op(key, value) for key, value in arguments.items()):
        return _eagerly(context.name, name, arguments)
    with torch.no_grad():
        values = [op_name(value) if key == "op" else value for key, value in arguments.items()]
        result = getattr(torch.ops.commlayer, name).default(context.name, *values)
        if isinstance(written, list):
            for t, value in zip(written, result, strict=True):
                t.copy_(value)
        elif written is not None:
            written.copy_(result)
    return result if written is None else written


def _fits_an_op(name: str, value: Any) -> bool:
    """Return whether a custom op can take this argument. If not, the eager method handles or refuses it."""
    if name in ("t", "out"):
        return (isinstance(value, Tensor) and not value.is_meta) or (name == "out" and value is None)
    if name == "tensors":
        return isinstance(value, list) and len(value) > 0 and all(_fits_an_op("t", t) for t in value)
    if name in ("src", "dst"):
        return isinstance(value, int) and not isinstance(value, bool)
    return name != "op" or isinstance(op_name(value), str)


@dynamo.untraced
def _eagerly(comm: str, name: str, arguments: dict[str, Any]) -> Any:
    return getattr(custom_ops.communicator(comm), name)(**arguments)
