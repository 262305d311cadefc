"""Device placement. Whatever meant "this rank's GPU" becomes the communicator's device, which may be the CPU."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.names import DEVICE, ON_GPU
from commlayer.port.survey import Target
from commlayer.port.syntax import Node

#: Calls that put nothing on a GPU, and so may come before the set-up.
_BEFORE_SET_UP = re.compile(
    r"print|format|info|int|str|os\..*|datetime\..*|torch\.(device|cuda\.(is_available|device_count))"
)
_DEVICE_VARIABLE = re.compile(r"(\w+_)?(device|dev)", re.IGNORECASE)


class _Form(enum.Enum):
    """The ways in which an expression names the rank's GPU. Each value is the code that replaces it."""

    OBJECT = DEVICE
    NAME = f"str({DEVICE})"
    TYPE = f"{DEVICE}.type"
    INDEX = ""


def port(target: Target) -> None:
    arguments: list[Node] = []
    for node in target.device_arguments():
        arguments += [node] if _form(target, node) else syntax.arms(node)
    for call in target.calls(*names.SET_DEVICE):
        _port_set_device(target, call)
    for call in target.calls("torch.cuda.device"):
        if isinstance(target.source.parent[call], cst.WithItem) and call.args:
            # On the CPU the index is None, and the context does nothing.
            _port_form(target, call.args[0].value, f"{DEVICE}.index")
    _port_moves(target, arguments)
    for node in arguments:
        _port_form(target, node, DEVICE)
    _port_made_devices(target)
    for call in target.calls("torch.cuda.synchronize", "torch.accelerator.synchronize"):
        _guard(target, call)
    for call in target.calls("torch.accelerator.current_accelerator"):
        either = target.source.parent[call]
        fallback = either.right if isinstance(either, cst.BooleanOperation) else None
        if isinstance(fallback, cst.Call) and target.kind(fallback) == Kind.CPU:  # As in torch.device("cpu").
            target.edits.replace(either, f"{syntax.code(fallback.func)}({_Form.TYPE.value})")
    if target.program.counts_gpus:
        for call in target.calls(*names.GPU_COUNT):
            if not isinstance(target.source.parent[call], cst.Comparison | cst.ComparisonTarget):
                target.edits.replace(call, "commlayer.device_count()")


def _port_moves(target: Target, arguments: list[Node]) -> None:
    # In a lambda that is a map_location, .cuda() moves a storage, which has no matching .to().
    of_storages = {node.body: node for node in arguments if isinstance(node, cst.Lambda)}
    for call in target.method_calls("cuda"):
        if target.called(call).startswith("torch."):
            continue
        if call in of_storages:
            if target.is_own(syntax.argument(call, "device", 0)) or not (call.args or target.switches_gpu):
                target.edits.replace(of_storages[call], DEVICE)
        elif not target.program.defines_cuda:
            _port_cuda_call(target, call)


def _port_made_devices(target: Target) -> None:
    """Port the devices and names that are made for later use, and are not given straight to torch."""
    source, flags = target.source, {flag.call for flag in target.flags}
    made = [*target.device_constructions(), *source.all(cst.IfExp), *_named_cuda(target)]
    for node in sorted(made, key=source.order.__getitem__):
        compared = source.enclosing(node, cst.Comparison, cst.Dict)
        # A flag's default stays, since a host without GPUs may parse the flags and send them to the ranks.
        in_flag = not flags.isdisjoint(source.ancestors(node))
        if (not compared or syntax.device_name(node)) and not in_flag and _form(target, node) is not _Form.INDEX:
            _port_form(target, node)


def _form(target: Target, node: Node | None) -> _Form | None:
    if node is None:
        return None
    if syntax.text(node) == "cuda":
        return _Form.TYPE
    if isinstance(node, cst.IfExp):
        falls_back = target.values.asks_for_gpu(node.test) and syntax.text(node.orelse) == "cpu"
        return _form(target, node.body) if falls_back and not syntax.negated(node.test) else None
    if parts := syntax.device_name(node):
        return _Form.NAME if _form(target, parts[0]) is _Form.INDEX else None
    if isinstance(node, cst.Call) and target.called(node) == "torch.device":
        first = syntax.argument(node, "device", 0) or syntax.argument(node, "type")
        form, index = _form(target, first), syntax.argument(node, "index", 1)
        if index is not None:
            return _Form.OBJECT if form is _Form.TYPE and _form(target, index) is _Form.INDEX else None
        # A device without an index may be passed to any rank, so it stays.
        return None if form in (None, _Form.TYPE) else _Form.OBJECT
    kind = target.kind(node)
    is_index = kind & Kind.OWN_GPU and not kind & Kind.CPU and syntax.last_name(node) != "index"
    return _Form.INDEX if is_index and target.is_own(node) else None


def _port_form(target: Target, node: Node, code: str | None = None) -> None:
    form = _form(target, node)
    if form is not None:
        is_current = form is _Form.TYPE and target.switches_gpu
        target.edits.replace(node, form.value if code is None or is_current else code)


def _port_set_device(target: Target, call: cst.Call) -> None:
    """Remove a ``set_device`` next to the set-up, and guard any other: ``init()`` sets only its thread's GPU."""
    if not target.source.is_statement(call) or not target.is_own(syntax.argument(call, "device", 0)):
        return
    if not target.switches_gpu and _is_beside_set_up(target, call):
        target.edits.remove(target.source.parent[call])
    else:
        _guard(target, call)


def _is_beside_set_up(target: Target, call: cst.Call) -> bool:
    """Whether the set-up runs before this call in its function, or after it with no tensor placed between."""
    source, starts, may_place = target.source, set(target.survey.starts.get(target.source, ())), False
    for other in syntax.walk(source.scope[call]):
        if isinstance(other, cst.Call) and source.scope[other] is source.scope[call]:
            if other in starts:
                return not may_place and set(source.conditions(other)) <= set(source.conditions(call))
            is_harmless = _BEFORE_SET_UP.fullmatch(target.called(other) or syntax.method(other))
            may_place |= source.order[other] > source.order[call] and not is_harmless
    return False


def _port_cuda_call(target: Target, call: cst.Call) -> None:
    given = syntax.argument(call, "device", 0)
    is_bare = given is None or syntax.is_name(given, "None")
    stays = target.kind(given) == Kind.DEVICE and target.is_own(given)
    if any(arg.star for arg in call.args) or not (is_bare or stays or _form(target, given)):
        return
    is_current = target.switches_gpu and (is_bare or _form(target, given) is _Form.TYPE)
    device = cst.parse_expression(_Form.TYPE.value if is_current else DEVICE)
    positions = [arg.value is given for arg in call.args]

    def rebuild(new: cst.Call) -> cst.Call:
        first = new.args[positions.index(True)].value if stays else device
        rest = [arg for arg, is_device in zip(new.args, positions, strict=True) if not is_device]
        rest = [arg if arg.keyword else _as_keyword("non_blocking", arg) for arg in rest]
        if rest:
            rest[-1] = rest[-1].with_changes(comma=new.args[-1].comma)
        return new.with_changes(func=new.func.with_changes(attr=cst.Name("to")), args=[cst.Arg(first), *rest])

    target.edits.change(call, rebuild, [] if given is None or stays else [target.source.parent[given]])


def _named_cuda(target: Target) -> Iterator[Node]:
    """Yield the strings given to ``torch.device``, or to a variable that is named like a device."""
    values = [call.args[0].value for call in target.calls("torch.device") if len(call.args) == 1]
    for assignment in target.source.all(cst.Assign):
        if _DEVICE_VARIABLE.fullmatch(syntax.last_name(assignment.targets[0].target)):
            values.append(assignment.value)
    yield from (arm for value in values for arm in syntax.arms(value) if syntax.text(arm))


def _guard(target: Target, call: cst.Call) -> None:
    """Wrap a call that has its own line in a test for a GPU, so that CPU ranks skip it."""
    line = target.source.parent[target.source.parent[call]]
    is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    if is_alone and target.source.is_statement(call) and not target.runs_on_gpu_only(call):
        target.edits.change(line, _only_on_gpu)


def _as_keyword(keyword: str, arg: cst.Arg) -> cst.Arg:
    tight = cst.SimpleWhitespace("")
    return arg.with_changes(keyword=cst.Name(keyword), equal=cst.AssignEqual(tight, tight))


def _only_on_gpu(line: cst.SimpleStatementLine) -> cst.If:
    test = cst.parse_expression(ON_GPU)
    return cst.If(test, cst.IndentedBlock([line.with_changes(leading_lines=())]), leading_lines=line.leading_lines)
