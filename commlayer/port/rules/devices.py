"""Device placement. Whatever meant "this rank's GPU" becomes the communicator's device, which may be the CPU."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.kinds import Kind
from commlayer.port.placements import DEVICE, ON_GPU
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
    _Placements(target).port()


class _Placements:
    def __init__(self, target: Target) -> None:
        self._target, self._source, self._edits = target, target.source, target.edits
        #: If the program switches GPUs, a bare "cuda" is not always the rank's GPU, so only the device type may change.
        self._switches_gpu = target.survey.origins.switches_gpu(self._source) or target.program.numbers_itself
        self._arguments = [
            arm for node in placements.device_arguments(target.project, self._source) for arm in self._arms(node)
        ]

    def port(self) -> None:
        target, source = self._target, self._source
        for call in target.calls(*names.SET_DEVICE):
            self._port_set_device(call)
        # In a lambda that is a map_location, .cuda() moves a storage, which has no matching .to().
        of_storages = {node.body: node for node in self._arguments if isinstance(node, cst.Lambda)}
        for call in target.calls("torch.cuda.device"):
            if isinstance(source.parent[call], cst.WithItem) and call.args and self._form(call.args[0].value):
                # On the CPU the index is None, and the context does nothing.
                self._port(call.args[0].value, f"{DEVICE}.index")
        for call in source.all(cst.Call):
            is_move = syntax.method(call) == "cuda" and not target.name(call.func).startswith("torch.")
            if is_move and call in of_storages:
                if target.is_own(syntax.argument(call, "device", 0)) or not (call.args or self._switches_gpu):
                    self._edits.replace(of_storages[call], DEVICE)
            elif is_move and not target.program.defines_cuda:
                self._port_cuda_call(call)
        for node in self._arguments:
            self._port(node, DEVICE)
        flags = {flag.call for flag in target.flags}
        made: list[Node] = [node for node, _ in placements.device_constructions(target.project, source)]
        for node in sorted([*made, *source.all(cst.IfExp), *self._named_cuda()], key=source.order.__getitem__):
            outer = list(source.ancestors(node))
            compared = any(isinstance(each, cst.Comparison | cst.Dict) for each in outer)
            # A flag's default stays, since a host without GPUs may parse the flags and send them to the ranks.
            in_flag = not flags.isdisjoint(outer)
            if (not compared or placements.device_name(node)) and not in_flag and self._form(node) is not _Form.INDEX:
                self._port(node)
        for call in target.calls("torch.cuda.synchronize", "torch.accelerator.synchronize"):
            self._guard(call)
        for call in target.calls("torch.accelerator.current_accelerator"):
            either = source.parent[call]
            fallback = either.right if isinstance(either, cst.BooleanOperation) else None
            if isinstance(fallback, cst.Call) and target.kind(fallback) == Kind.CPU:  # As in torch.device("cpu").
                self._edits.replace(either, f"{syntax.code(fallback.func)}({_Form.TYPE.value})")
        if target.program.counts_gpus:
            for call in target.calls(*names.GPU_COUNT):
                if not isinstance(source.parent[call], cst.Comparison | cst.ComparisonTarget):
                    self._edits.replace(call, "commlayer.device_count()")

    def _arms(self, node: Node) -> list[Node]:
        return [node] if self._form(node) else syntax.arms(node)

    def _form(self, node: Node | None) -> _Form | None:
        target = self._target
        if node is None:
            return None
        if syntax.text(node) == "cuda":
            return _Form.TYPE
        if isinstance(node, cst.IfExp):
            falls_back = target.values.asks_for_gpu(self._source, node.test) and syntax.text(node.orelse) == "cpu"
            return self._form(node.body) if falls_back and not syntax.negated(node.test) else None
        if parts := placements.device_name(node):
            return _Form.NAME if self._form(parts[0]) is _Form.INDEX else None
        if isinstance(node, cst.Call) and target.name(node.func) == "torch.device":
            first = syntax.argument(node, "device", 0) or syntax.argument(node, "type")
            form, index = self._form(first), syntax.argument(node, "index", 1)
            if index is not None:
                return _Form.OBJECT if form is _Form.TYPE and self._form(index) is _Form.INDEX else None
            # A device without an index may be passed to any rank, so it stays.
            return None if form in (None, _Form.TYPE) else _Form.OBJECT
        kind = target.kind(node)
        is_index = kind & Kind.OWN_GPU and not kind & Kind.CPU and syntax.last_name(node) != "index"
        return _Form.INDEX if is_index and target.is_own(node) else None

    def _port(self, node: Node, code: str | None = None) -> None:
        form = self._form(node)
        if form is not None:
            is_current = form is _Form.TYPE and self._switches_gpu
            self._edits.replace(node, form.value if code is None or is_current else code)

    def _port_set_device(self, call: cst.Call) -> None:
        """Remove a ``set_device`` next to the set-up, and guard any other: ``init()`` sets only its thread's GPU."""
        given, statement = syntax.argument(call, "device", 0), self._target.statement(call)
        if given is None or statement is None or not self._target.is_own(given):
            return
        if not self._switches_gpu and self._is_beside_set_up(call):
            self._edits.remove(statement)
        else:
            self._guard(call)

    def _is_beside_set_up(self, call: cst.Call) -> bool:
        """Whether the set-up runs before this call in its function, or after it with no tensor placed between."""
        source, starts, may_place = self._source, set(self._target.survey.starts[self._source]), False
        for other in syntax.walk(source.scope[call]):
            if isinstance(other, cst.Call) and source.scope[other] is source.scope[call]:
                if other in starts:
                    return not may_place and set(source.conditions(other)) <= set(source.conditions(call))
                is_harmless = _BEFORE_SET_UP.fullmatch(self._target.name(other.func) or syntax.method(other))
                may_place |= source.order[other] > source.order[call] and not is_harmless
        return False

    def _port_cuda_call(self, call: cst.Call) -> None:
        given = syntax.argument(call, "device", 0)
        is_bare = given is None or syntax.is_name(given, "None")
        stays = self._target.kind(given) == Kind.DEVICE and self._target.is_own(given)
        if any(arg.star for arg in call.args) or not (is_bare or stays or self._form(given)):
            return
        is_current = self._switches_gpu and (is_bare or self._form(given) is _Form.TYPE)
        device = cst.parse_expression(_Form.TYPE.value if is_current else DEVICE)
        positions = [arg.value is given for arg in call.args]

        def rebuild(new: cst.Call) -> cst.Call:
            first = new.args[positions.index(True)].value if stays else device
            rest = [arg for arg, is_device in zip(new.args, positions, strict=True) if not is_device]
            rest = [arg if arg.keyword else _as_keyword("non_blocking", arg) for arg in rest]
            rest[-1:] = [arg.with_changes(comma=new.args[-1].comma) for arg in rest[-1:]]
            return new.with_changes(func=new.func.with_changes(attr=cst.Name("to")), args=[cst.Arg(first), *rest])

        self._edits.change(call, rebuild, [] if given is None or stays else [self._source.parent[given]])

    def _named_cuda(self) -> Iterator[Node]:
        """Yield the strings given to ``torch.device``, or to a variable that is named like a device."""
        values = [call.args[0].value for call in self._target.calls("torch.device") if len(call.args) == 1]
        for assignment in self._source.all(cst.Assign):
            if _DEVICE_VARIABLE.fullmatch(syntax.last_name(assignment.targets[0].target)):
                values.append(assignment.value)
        yield from (arm for value in values for arm in syntax.arms(value) if syntax.text(arm))

    def _guard(self, call: cst.Call) -> None:
        """Wrap a call that has its own line in a test for a GPU, so that CPU ranks skip it."""
        line = self._source.parent[self._source.parent[call]]
        is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
        if is_alone and self._target.statement(call) and not self._target.runs_on_gpu_only(call):
            self._edits.change(line, _only_on_gpu)


def _as_keyword(keyword: str, arg: cst.Arg) -> cst.Arg:
    tight = cst.SimpleWhitespace("")
    return arg.with_changes(keyword=cst.Name(keyword), equal=cst.AssignEqual(tight, tight))


def _only_on_gpu(line: cst.SimpleStatementLine) -> cst.If:
    test = cst.parse_expression(ON_GPU)
    return cst.If(test, cst.IndentedBlock([line.with_changes(leading_lines=())]), leading_lines=line.leading_lines)
