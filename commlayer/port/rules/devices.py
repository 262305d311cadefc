"""Device placement. Whatever meant "this rank's GPU" becomes the communicator's device, which may be the CPU."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.kinds import Kind
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_DEVICE = "commlayer.get_device()"
_DEVICE_VARIABLE = re.compile(r"(\w+_)?(device|dev)", re.IGNORECASE)


class _Form(enum.Enum):
    """How an expression names the rank's GPU, with the code that names its device in the same way."""

    OBJECT = _DEVICE
    NAME = f"str({_DEVICE})"
    TYPE = f"{_DEVICE}.type"
    INDEX = ""


def port(target: Target) -> None:
    _Placements(target).port()


def runs_on_gpu_only(target: Target, node: Node) -> bool:
    """Whether the script tests for a GPU before it gets here."""
    return any(
        target.values.asks_for_gpu(target.source, test) or re.search("cuda|gpu", syntax.code(test), re.IGNORECASE)
        for test, _ in target.source.conditions(node)
    )


class _Placements:
    def __init__(self, target: Target) -> None:
        self._target, self._source, self._edits = target, target.source, target.edits
        self._is_distributed = target.source in target.survey.distributed
        self._arguments = [
            arm for node in placements.device_arguments(target.project, self._source) for arm in self._arms(node)
        ]
        self._told: set[str] = set()
        self._ported: set[Node] = set()

    def port(self) -> None:
        target, source = self._target, self._source
        for call in target.calls(*names.SET_DEVICE):
            self._remove_set_device(call)
        for node in self._arguments:
            if isinstance(node, cst.Lambda) and isinstance(node.body, cst.Call) and syntax.method(node.body) == "cuda":
                self._edits.replace(node, _DEVICE)  # A map_location, whose storages have no such .to().
        for call in target.calls("torch.cuda.device"):
            if isinstance(source.parent[call], cst.WithItem) and call.args and self._is_own(call.args[0].value):
                self._edits.replace(call, f"torch.cuda.device({_DEVICE}.index)")  # With None it does nothing.
        holders = self._port_variables()
        for call in source.all(cst.Call):
            if syntax.method(call) == "cuda" and not target.name(call.func).startswith("torch.cuda"):
                self._port_cuda_call(call, holders)
        for node in self._arguments:
            if node not in holders:
                self._port(node, _DEVICE)
        for call in source.all(cst.Call):
            given = syntax.argument(call, "device")
            in_library = target.project.callee(source, call.func) is None
            if given and in_library and given not in holders and self._form(given) is _Form.INDEX:
                self._port(given, _DEVICE)
        made: list[Node] = [node for node, _ in placements.device_constructions(target.project, source)]
        for node in sorted([*made, *source.all(cst.IfExp), *self._named_cuda()], key=source.order.__getitem__):
            compared = isinstance(source.parent[node], cst.Comparison | cst.ComparisonTarget)
            if not compared and self._form(node) is not _Form.INDEX:
                self._port(node)
        if self._is_distributed:
            self._guard_synchronize()
            for call in target.calls("torch.cuda.current_device"):
                if not runs_on_gpu_only(target, call):
                    self._edits.replace(call, "commlayer.get_local_rank()")
        if target.program.counts_gpus:
            for call in target.calls(*names.GPU_COUNT):
                if not isinstance(source.parent[call], cst.Comparison | cst.ComparisonTarget):
                    self._edits.replace(call, "commlayer.device_count()")

    def _arms(self, node: Node) -> Iterator[Node]:
        if isinstance(node, cst.IfExp) and self._form(node) is None:
            yield from (*self._arms(node.body), *self._arms(node.orelse))
        else:
            yield node

    def _form(self, node: Node | None) -> _Form | None:
        target = self._target
        if node is None:
            return None
        if syntax.text(node) == "cuda":
            return _Form.TYPE if self._is_distributed else None
        if isinstance(node, cst.IfExp):
            falls_back = target.kind(node.test) == Kind.HAS_GPU and target.kind(node.orelse) == Kind.CPU
            return self._form(node.body) if falls_back else None
        if parts := placements.device_name(node):
            return _Form.NAME if self._is_own(parts[0]) else None
        if isinstance(node, cst.Call) and target.name(node.func) == "torch.device":
            index = syntax.argument(node, "index", 1)
            own = self._form(syntax.argument(node, "device", 0)) if index is None else self._is_own(index)
            return _Form.OBJECT if own and target.kind(syntax.argument(node, "type", 0)) != Kind.CPU else None
        if isinstance(node, cst.Attribute) and node.attr.value == "index":
            return None
        kind = target.kind(node)
        is_index = kind & Kind.BY_RANK or (kind & Kind.CHOSEN_GPU and not kind & Kind.DEVICE)
        return _Form.INDEX if is_index and not kind & (Kind.MULTIPLE | Kind.CPU) else None

    def _is_own(self, index: Node) -> bool:
        kind = self._target.kind(index) if syntax.last_name(index) != "index" else Kind.NONE
        return bool(kind & (Kind.OWN_GPU | Kind.DEVICE)) and not kind & Kind.MULTIPLE

    def _port(self, node: Node, code: str | None = None) -> None:
        if node in self._ported or self._edits.is_gone(self._source.parent[node]):
            return
        self._advise(node)
        if (form := self._form(node)) is not None:
            self._ported.add(node)
            self._edits.undo(node)  # It may have become the local rank.
            self._edits.replace(node, code or form.value)

    def _advise(self, node: Node) -> None:
        """Say once for each file what the choice of device loses."""
        inner = placements.device_name(node) or [arg.value for arg in getattr(node, "args", ())]
        for part in (
            (node, *inner) if isinstance(node, cst.Call | cst.FormattedString | cst.BinaryOperation) else (node,)
        ):
            kind = self._target.kind(part)
            if kind & Kind.MULTIPLE:
                advice = "a rank seems to use several GPUs, which is left as it is. Set devices to each rank's first."
            elif kind & Kind.CPU and kind & Kind.BY_RANK:
                advice = (
                    "this device is sometimes a rank and sometimes the CPU. For the rank, pass commlayer.get_device()."
                )
            elif kind & Kind.GPU and syntax.last_name(part) != "index" and not self._target.program.devices_is_flag:
                advice = (
                    "the GPU index that the script works out is no longer used. Choose GPUs as in devices = [2, 3]."
                )
            elif self._is_distributed and self._is_fixed_gpu(part):
                advice = "every rank takes this same GPU. For a rank's own, write commlayer.get_device()."
            else:
                continue
            if advice not in self._told or not kind & Kind.GPU:
                self._told.add(advice)
                self._edits.note(self._statement(node), advice)

    def _is_fixed_gpu(self, node: Node) -> bool:
        if isinstance(node, cst.IfExp) and self._target.values.asks_for_gpu(self._source, node.test):
            return self._is_fixed_gpu(node.body) or self._is_fixed_gpu(node.orelse)
        return bool(re.fullmatch(r"cuda:\d+", syntax.text(node) or ""))

    def _statement(self, node: Node) -> Node:
        return next(each for each in self._source.ancestors(node) if isinstance(each, cst.BaseStatement))

    def _remove_set_device(self, call: cst.Call) -> None:
        """``init()`` makes the rank's GPU current."""
        given, statement = syntax.argument(call, "device", 0), self._target.statement(call)
        kind = self._target.kind(given)
        if given is None or statement is None or self._edits.is_gone(call) or kind & Kind.MULTIPLE:
            return
        if kind & (Kind.BY_RANK | Kind.DEVICE) or self._is_distributed:
            self._advise(given)
            if syntax.number(given) or kind == Kind.OWN | Kind.CHOSEN_GPU:
                self._edits.note(self._statement(call), "this choice of GPU is gone. Make it with the devices setting.")
            self._edits.remove(statement)

    def _port_variables(self) -> set[Node]:
        """Port ``device = rank`` itself where the variable is only ever a device, and give its reads."""
        uses, holders = {*self._arguments}, set[Node]()
        for variable in self._source.variables.values():
            if not _DEVICE_VARIABLE.fullmatch(variable.name) or variable.scope is self._source.module:
                continue
            values = [self._source.assigned(binding) for binding in variable.bindings]
            reads = [read for read in variable.reads if not self._edits.is_gone(read)]
            if reads and None not in values and uses.issuperset(reads) and _Form.INDEX in map(self._form, values):
                holders.update(reads)
                for value in filter(None, values):
                    self._port(value, _DEVICE)
        return holders

    def _port_cuda_call(self, call: cst.Call, holders: set[Node]) -> None:
        given = syntax.argument(call, "device", 0)
        if given is None or syntax.is_name(given, "None"):
            if not self._is_distributed or any(arg.star for arg in call.args):
                return
        elif self._form(given) is None and not self._target.kind(given) & Kind.DEVICE:
            if self._is_distributed and syntax.number(given) is not None:
                self._edits.note(call, f"every rank takes this same GPU. For a rank's own, write .to({_DEVICE}).")
            return
        stays = given is not None and (given in holders or self._form(given) is None) and self._target.kind(given)
        if given is not None:
            self._advise(given)
        positions = [arg.value is given for arg in call.args]

        def rebuild(new: cst.Call) -> cst.Call:
            first = new.args[positions.index(True)].value if stays else cst.parse_expression(_DEVICE)
            rest = [arg for arg, is_device in zip(new.args, positions, strict=True) if not is_device]
            rest = [arg if arg.keyword or arg.star else _as_keyword("non_blocking", arg) for arg in rest]
            rest[-1:] = [arg.with_changes(comma=new.args[-1].comma) for arg in rest[-1:]]
            return new.with_changes(func=new.func.with_changes(attr=cst.Name("to")), args=[cst.Arg(first), *rest])

        self._edits.change(call, rebuild, [] if given is None or stays else [self._source.parent[given]])

    def _named_cuda(self) -> Iterator[Node]:
        """Give each ``"cuda"`` that is a variable's or a flag's value, where the name says that it is the device."""
        for assignment in self._source.all(cst.Assign):
            if _DEVICE_VARIABLE.fullmatch(syntax.last_name(assignment.targets[0].target)):
                yield from [assignment.value] * bool(syntax.text(assignment.value))
        for flag in self._target.flags:
            if flag.dest == "device" and (default := flag.option("default")) is not None:
                yield default

    def _guard_synchronize(self) -> None:
        for call in self._target.live(self._target.calls("torch.cuda.synchronize")):
            line = self._source.parent[self._source.parent[call]]
            is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
            if is_alone and self._target.statement(call) and not runs_on_gpu_only(self._target, call):
                self._edits.change(line, _only_on_gpu)


def _as_keyword(keyword: str, arg: cst.Arg) -> cst.Arg:
    tight = cst.SimpleWhitespace("")
    return arg.with_changes(keyword=cst.Name(keyword), equal=cst.AssignEqual(tight, tight))


def _only_on_gpu(line: cst.SimpleStatementLine) -> cst.If:
    test = cst.parse_expression(f'{_DEVICE}.type == "cuda"')
    return cst.If(test, cst.IndentedBlock([line.with_changes(leading_lines=())]), leading_lines=line.leading_lines)
