"""Checks for reductions whose result is unused, and for lists passed in place of one tensor."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.script import Script
from commlayer.port.syntax import Node

Place = tuple[str, int]
_SEND_THEN_RECV = ("send_tensor", 0), ("recv_tensor", 1)
_OUTPUT_THEN_INPUT = ("input", 1), ("output", 0)
_TAKE_ONE_TENSOR = tuple(f"{names.DIST}{name}" for name in ("reduce_scatter_tensor", "reduce_scatter_single"))
#: The reductions that leave their input unchanged, with the keyword and position of the input and of the result.
_INTO_BUFFER: dict[str, tuple[Place, Place]] = {
    **{f"{names.BAGUA}{name}": _SEND_THEN_RECV for name in ("allreduce", "reduce", "reduce_scatter")},
    **dict.fromkeys(_TAKE_ONE_TENSOR, _OUTPUT_THEN_INPUT),
    f"{names.DIST}reduce_scatter": (("input_list", 1), ("output", 0)),
}
_IN_PLACE = (f"{names.DIST}all_reduce", f"{names.DIST}reduce", f"{names.BAGUA}allreduce_inplace")
_FRESH = frozenset(
    {"clone", "zeros", "empty", "ones", "zeros_like", "empty_like", "ones_like", "new_zeros", "new_empty"}
)
_SAME_MEMORY_OR_COPY = frozenset({"cuda", "to", "detach", "contiguous", "float"})
_BLOCKS = (cst.IndentedBlock, cst.SimpleStatementSuite, cst.Module)
_NO_USE = frozenset({"zero_", "fill_", "shape", "size", "dtype", "device", "numel"})


def unused_result(script: Script) -> Advice:
    reductions = list(_reductions(script))
    written = {result for _, _, result in reductions}
    for call, given, result in reductions:
        if _is_unused(script, call, result, written) and _is_used_after(script, call, given):
            where = "a new tensor" if result is None or isinstance(result, cst.Call) else shown(result)
            cause = f"the reduction goes into {where}, which is not used, while {shown(given)} stays unreduced"
            yield call, f"{cause}. Use the result, or reduce in place with comm.all_reduce."


def _reductions(script: Script) -> Iterator[tuple[cst.Call, Node, Node | None]]:
    """Yield each call with its input, and the buffer for its result if the caller provides one."""
    for call in script.source.all(cst.Call):
        name, places = script.called(call), _INTO_BUFFER.get(script.called(call))
        if script.kind(syntax.receiver(call, "Allreduce", "Reduce")) & Kind.MPI_COMMUNICATOR:
            places = ("sendbuf", 0), ("recvbuf", 1)
        if places is not None:
            given, result = (_without_data(syntax.argument(call, *place)) for place in places)
            if given is not None and result is not None and not given.deep_equals(result):
                yield call, given, result
        elif name == f"{names.HOROVOD}allreduce" and script.source.is_statement(call) and call.args:
            yield call, call.args[0].value, None
        elif name in _IN_PLACE and call.args:
            copy = _last_value(script, call.args[0].value, call)
            if original := syntax.receiver(copy, "clone"):
                yield call, original, call.args[0].value


def _without_data(node: Node | None) -> Node | None:
    return node.value if isinstance(node, cst.Attribute) and node.attr.value == "data" else node


def _span(script: Script, name: Node, call: Node) -> tuple[Node | None, list[cst.Name]]:
    """Return the binding of a variable that is in effect at a call, and the reads that can see the same value."""
    source, variable = script.source, script.source.variable[name]
    place = source.order.__getitem__
    after = bisect.bisect(variable.bindings, place(call), key=place)
    binding = variable.bindings[after - 1] if after else None
    around = set(source.ancestors(call))
    later = (variable.bindings[index] for index in range(after, len(variable.bindings)))
    end = next((each for each in later if source.enclosing(each, *_BLOCKS) in around and source.assigned(each)), None)
    start = bisect.bisect(variable.reads, place(binding) if binding else 0, key=place)
    stop = len(variable.reads)
    if end is not None:
        *_, last = syntax.walk(source.assigned(end) or end)
        stop = bisect.bisect(variable.reads, place(last), key=place)
    return binding, variable.reads[start:stop]


def _last_value(script: Script, node: Node, call: Node) -> Node | None:
    if node not in script.source.variable:
        return node
    binding, _ = _span(script, node, call)
    return None if binding is None else script.source.assigned(binding)


def _is_fresh(value: Node | None) -> bool:
    while inner := syntax.receiver(value, *_SAME_MEMORY_OR_COPY):
        value = inner
    return isinstance(value, cst.Call) and syntax.last_name(value.func) in _FRESH


def _is_unused(script: Script, call: cst.Call, result: Node | None, written: set[Node | None]) -> bool:
    if result is None:
        return True
    if isinstance(result, cst.Attribute):
        key = script.values.key(result)
        fresh = [_is_fresh(value) for value in script.values.assigned(key)]
        return bool(fresh) and all(fresh) and written.issuperset(script.values.reads(key))
    if not _is_fresh(_last_value(script, result, call)):
        return False
    if result not in script.source.variable:
        return True
    variable = script.source.variable[result]
    if variable.scope is not script.source.scope[call]:
        return written.issuperset(script.values.reads(variable))
    return all(read in written or _is_no_use(script, read) for read in _span(script, result, call)[1])


def _is_no_use(script: Script, read: Node) -> bool:
    parent = script.source.parent[read]
    return isinstance(parent, cst.Attribute) and parent.attr.value in _NO_USE


def _is_used_after(script: Script, call: cst.Call, given: Node) -> bool:
    """Return whether the input is read after the call.

    A benchmark reads neither buffer, which is no mistake. An attribute or an argument may be read anywhere.
    """
    source = script.source
    while isinstance(given, cst.Call) and isinstance(given.func, cst.Attribute):
        given = given.func.value
    if given not in source.variable:
        return isinstance(given, cst.Attribute | cst.Subscript) and not script.name(given)
    binding, reads = _span(script, given, call)
    later = (read for read in reads if source.order[read] > source.order[call] and not source.within(read, call))
    is_callers = binding is not None and source.assigned(binding) is None
    return is_callers or any(not _is_no_use(script, read) and not _is_sent(script, read) for read in later)


def _is_sent(script: Script, read: Node) -> bool:
    return script.called(script.source.parent[script.source.parent[read]]).startswith((names.BAGUA, names.DIST))


def list_for_tensor(script: Script) -> Advice:
    bagua = script.calls(f"{names.BAGUA}reduce_scatter", f"{names.BAGUA}reduce_scatter_inplace")
    methods = script.method_calls("reduce_scatter")
    ours = [call for call in methods if script.kind(syntax.receiver(call, "reduce_scatter")) & Kind.COMMUNICATOR]
    for call in (*bagua, *ours, *script.calls(*_TAKE_ONE_TENSOR)):
        for arg in call.args:
            if not syntax.is_name(arg.keyword, "splits") and _is_list(script, arg.value, call):
                cause = f"{shown(arg.value)} is a list, but {shown(call.func)} takes one tensor with all ranks' shares"
                yield call, f"{cause}. Pass torch.cat of it, or call torch.distributed.reduce_scatter."
                break


def _is_list(script: Script, node: Node, call: Node) -> bool:
    value = _last_value(script, node, call)
    if isinstance(value, cst.Call):
        return syntax.last_name(value.func) in ("list", "tuple", "chunk", "split", "tensor_split", "unbind")
    repeated = value.left if isinstance(value, cst.BinaryOperation) else value
    return isinstance(repeated, cst.List | cst.ListComp | cst.Tuple)
