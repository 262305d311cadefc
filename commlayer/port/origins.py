"""Distinguishes a GPU index that is always the rank's from one that the user may choose.

`values` finds what a variable may hold. An index can be replaced only if it holds the rank's GPU on every path.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.source import Source
from commlayer.port.syntax import Node, reachable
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
        self._with_flags = {project.program[source] for source in project.sources if values.flags[source]}
        feeds: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        for key, origins in self._inflows():
            for origin in origins:
                feeds[origin].append(key)
        #: The variables, attributes and results whose value the user may choose.
        self._chosen = set(reachable([_UNKNOWN], feeds.__getitem__))
        for call in project.calls(*names.SET_DEVICE, "torch.cuda.device"):
            if not self.switches_gpu(call) and not self.is_own(syntax.argument(call, "device", 0)):
                self._chosen.update(reachable([self._current_gpu(call)], feeds.__getitem__))

    def is_own(self, node: Node | None) -> bool:
        """Whether an index or a device is the rank's own, whatever the command line says."""
        if node is None or not self._values.of(node) & (Kind.OWN_GPU | Kind.DEVICE):
            return False
        return self._chosen.isdisjoint(self._of(node))

    def switches_gpu(self, node: Node) -> bool:
        """Whether a node's program may make a GPU other than the rank's the current one."""
        return self._current_gpu(node) in self._chosen

    def _current_gpu(self, node: Node) -> Hashable:
        return self._values.attribute(node, "current_device()")

    def _inflows(self) -> Iterator[tuple[Hashable, Iterable[Hashable]]]:
        """Yield variables, attributes and results, each with those that it may take its value from."""
        values = self._values
        for source in values.project.sources:
            for key, value in self._other_inflows(source):
                yield key, [_UNKNOWN] if value is None else self._of(value)
        for key, value, position in values.flows:
            yield key, self._of(value) if position is None else [values.result(value, position) or _UNKNOWN]

    def _other_inflows(self, source: Source) -> Iterator[tuple[Hashable, Node | None]]:
        """Yield the values that reach variables in ways that `values` does not follow. None stands for any value."""
        values = self._values
        for flag in values.flags[source]:
            if not flag.is_local_rank:  # --local_rank is the launcher's, whatever its default.
                yield values.attribute(flag.call, flag.dest), None
        for variable in source.variables.values():
            given = [each for each in values.assigned(variable) if not isinstance(source.parent.get(each), cst.Param)]
            from_spawn = 1 if values.of_key(variable) & Kind.INDEX else 0
            if len(given) + from_spawn < len(variable.bindings):
                yield variable, None  # A loop or an unknown caller binds the variable.
            if isinstance(variable.scope, cst.ClassDef):
                yield from ((values.attribute(variable.scope, variable.name), value) for value in given)

    def _of(self, node: Node) -> Iterator[Hashable]:
        """Yield the variables and results that an expression may take its value from."""
        values, parts = self._values, self._parts(node)
        if parts is not None:
            yield from (origin for part in parts for origin in self._of(part))
            return
        is_ranked = values.of(node) & (Kind.OWN_GPU | Kind.DEVICE)
        if isinstance(node, cst.Call):
            name = values.project.called(node)
            if name == "torch.cuda.current_device":
                yield self._current_gpu(node)
            elif values.assigned(result := values.result(node)):
                yield result
            elif not is_ranked or name == "getattr":
                yield _UNKNOWN
        elif (key := values.key(node)) is not None:
            is_seen = (is_ranked or values.assigned(key)) and not self._may_be_loaded(node, key)
            yield key if is_seen else _UNKNOWN
        elif values.of(node) & (Kind.GPU | Kind.OWN):
            yield _UNKNOWN  # The script chooses its GPUs, as by an offset or from a list.
        elif not is_ranked and (syntax.text(node) or syntax.number(node)) not in _NEUTRAL:
            yield _UNKNOWN

    def _parts(self, node: Node) -> list[Node] | None:
        """Return the subexpressions whose value an expression passes on, or None if it computes its own."""
        values = self._values
        if syntax.is_name(node, "None"):
            return []
        if (read := values.environ.read(node)) and read.variable in names.GETTER_FOR:
            return [read.default] if read.default else []
        if isinstance(node, cst.IfExp | cst.BooleanOperation):
            return [node.body, node.orelse] if isinstance(node, cst.IfExp) else [node.left, node.right]
        if (filled := syntax.device_name(node)) is not None:
            return list(filled)
        if isinstance(node, cst.Call) and values.project.called(node) in ("int", "str", "torch.device"):
            return [arg.value for arg in node.args]
        if isinstance(node, cst.Attribute) and node.attr.value in ("index", "type"):
            return [node.value]
        return None

    def _may_be_loaded(self, node: Node, key: Hashable) -> bool:
        """Return whether an attribute such as ``config.gpu`` may come from outside the code, such as from a file."""
        if not isinstance(node, cst.Attribute | cst.Subscript) or not isinstance(key, tuple):
            return False
        owner = syntax.last_name(node.value)
        is_parsed = _PARSED.fullmatch(owner) and key[0] in self._with_flags
        is_in_sight = owner == "self" or is_parsed or "rank" in syntax.last_name(node).lower()
        return not is_in_sight and not self._values.of(node.value) & Kind.COMMUNICATOR
