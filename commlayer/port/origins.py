"""Distinguishes a GPU index that is always the rank's from one that the user may choose.

`values` finds what a variable may hold. An index can be replaced only if it holds the rank's GPU on every path.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterator

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.kinds import Kind
from commlayer.port.source import Source
from commlayer.port.syntax import Node
from commlayer.port.values import Values

#: The origin of every value that is not known to be a rank.
_UNKNOWN = object()
#: Defaults for a run without a launcher. They mean the first GPU or the CPU, as the rank's device then does.
_NEUTRAL = (0, -1, "0", "-1", "cpu", "cuda", "cuda:0")
#: The usual names of argparse's result. Any other object, except ``self``, may get its attributes from a file.
_PARSED = re.compile(r"_?(args?|opts?|options|flags)", re.IGNORECASE)


class Origins:
    def __init__(self, values: Values) -> None:
        self._values, project = values, values.project
        self._feeds: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        self._chosen: set[Hashable] = set()
        self._with_flags = {project.program[source][0] for source in project.sources if values.flags[source]}
        for source in project.sources:
            for key, value in self._other_inflows(source):
                self._link(key, [_UNKNOWN] if value is None else list(self._of(source, value)))
        for flow in values.flows:
            if flow.position is None:
                self._link(flow.target, list(self._of(flow.source, flow.value)))
            else:
                callee = project.callee(flow.source, flow.value.func) if isinstance(flow.value, cst.Call) else None
                self._link(flow.target, [(callee[0], flow.position) if callee else _UNKNOWN])
        self._spread(_UNKNOWN)
        for source in project.sources:
            for call in project.calls(source, *names.SET_DEVICE, "torch.cuda.device"):
                if not self.is_own(source, syntax.argument(call, "device", 0)):
                    self._spread(self._current_gpu(source))

    def is_own(self, source: Source, node: Node | None) -> bool:
        """Whether an index or a device is the rank's own, whatever the command line says."""
        kind = self._values.of(source, node)
        if node is None or not kind & (Kind.OWN_GPU | Kind.DEVICE):
            return False
        return self._chosen.isdisjoint(self._of(source, node))

    def switches_gpu(self, source: Source) -> bool:
        """Whether a file's program may make a GPU other than the rank's the current one."""
        return self._current_gpu(source) in self._chosen

    def _current_gpu(self, source: Source) -> Hashable:
        return self._values.attribute(source, "current_device()")

    def _link(self, key: Hashable, origins: list[Hashable]) -> None:
        for origin in origins:
            self._feeds[origin].append(key)

    def _spread(self, start: Hashable) -> None:
        stack = [start]
        while stack:
            self._chosen.add(key := stack.pop())
            stack += self._feeds.pop(key, ())

    def _other_inflows(self, source: Source) -> Iterator[tuple[Hashable, Node | None]]:
        """Yield the values that reach variables in ways that `values` does not follow. None stands for any value."""
        values = self._values
        for flag in values.flags[source]:
            if not flag.is_local_rank:  # --local_rank is the launcher's, whatever its default.
                yield values.attribute(source, flag.dest), None
        for variable in source.variables.values():
            given = [
                value for home, value in values.assigned(variable) if not isinstance(home.parent.get(value), cst.Param)
            ]
            if len(given) < len(variable.bindings) - bool(values.of_key(variable) & Kind.INDEX):
                yield variable, None  # A loop or an unknown caller binds the variable.
            if isinstance(variable.scope, cst.ClassDef):
                yield from ((values.attribute(source, variable.name), value) for value in given)

    def _of(self, source: Source, node: Node) -> Iterator[Hashable]:
        """Yield the variables and results that an expression may take its value from."""
        values, parts = self._values, self._parts(source, node)
        if parts is not None:
            yield from (origin for part in parts for origin in self._of(source, part))
            return
        is_ranked = values.of(source, node) & (Kind.OWN_GPU | Kind.DEVICE)
        if isinstance(node, cst.Call):
            name, callee = values.project.name(source, node.func), values.project.callee(source, node.func)
            if name == "torch.cuda.current_device":
                yield self._current_gpu(source)
            elif callee and values.assigned((callee[0], None)):
                yield callee[0], None
            elif not is_ranked or name == "getattr":
                yield _UNKNOWN
        elif (key := values.key(source, node)) is not None:
            is_seen = (is_ranked or values.assigned(key)) and not self._may_be_loaded(source, node, key)
            yield key if is_seen else _UNKNOWN
        elif values.of(source, node) & (Kind.GPU | Kind.OWN):
            yield _UNKNOWN  # The script chooses its GPUs, as by an offset or from a list.
        elif not is_ranked and (syntax.text(node) or syntax.number(node)) not in _NEUTRAL:
            yield _UNKNOWN

    def _parts(self, source: Source, node: Node) -> list[Node] | None:
        """Return the subexpressions whose value an expression passes on, or None if it computes its own."""
        values = self._values
        if syntax.is_name(node, "None"):
            return []
        if (read := values.environ[source].read(node)) and read.variable in names.GETTER_FOR:
            return [read.default] if read.default else []
        if isinstance(node, cst.IfExp | cst.BooleanOperation):
            return [node.body, node.orelse] if isinstance(node, cst.IfExp) else [node.left, node.right]
        if (filled := placements.device_name(node)) is not None:
            return list(filled)
        if isinstance(node, cst.Call) and values.project.name(source, node.func) in ("int", "str", "torch.device"):
            return [arg.value for arg in node.args]
        if isinstance(node, cst.Attribute) and node.attr.value in ("index", "type"):
            return [node.value]
        return None

    def _may_be_loaded(self, source: Source, node: Node, key: Hashable) -> bool:
        """Return whether an attribute such as ``config.gpu`` may come from outside the code, such as from a file."""
        if not isinstance(node, cst.Attribute | cst.Subscript) or not isinstance(key, tuple):
            return False
        owner = syntax.last_name(node.value)
        is_parsed = _PARSED.fullmatch(owner) and key[0] in self._with_flags
        is_in_sight = owner == "self" or is_parsed or "rank" in syntax.last_name(node).lower()
        return not is_in_sight and not self._values.of(source, node.value) & Kind.COMMUNICATOR
