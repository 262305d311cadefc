"""Recognises the ways in which scripts read and write environment variables."""

from __future__ import annotations

import functools
from typing import NamedTuple

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.project import Project
from commlayer.port.source import Source
from commlayer.port.syntax import Expression, Node


class Read(NamedTuple):
    variable: str
    #: Whether a missing variable yields ``default`` or None, instead of a KeyError.
    optional: bool = False
    default: Expression | None = None


class Environ:
    def __init__(self, project: Project, source: Source) -> None:
        self._project, self._source = project, source

    def is_environ(self, node: Node) -> bool:
        return self._project.name(self._source, syntax.receiver(node, "keys") or node) == "os.environ"

    def read(self, node: Node) -> Read | None:
        if isinstance(node, cst.Subscript) and self.is_environ(node.value) and not self._source.is_target(node):
            variable = syntax.text(syntax.index(node))
            return Read(variable) if variable else None
        if not isinstance(node, cst.Call):
            return None
        if self._project.name(self._source, node.func) in ("os.environ.get", "os.getenv"):
            variable = syntax.text(syntax.argument(node, "key", 0))
            return Read(variable, True, syntax.argument(node, "default", 1)) if variable else None
        return None

    @functools.cached_property
    def reads(self) -> dict[Node, Read]:
        """Every read in the file, outer ones first."""
        return {node: read for node in self._source.all_of(cst.Subscript, cst.Call) if (read := self.read(node))}

    @functools.cached_property
    def assignments(self) -> dict[Node, dict[str, Expression]]:
        """Every statement in the file that sets variables, with the values that it sets."""
        return {node: written for node in self._source.all_of(cst.Assign, cst.Expr) if (written := self.writes(node))}

    def writes(self, statement: Node) -> dict[str, Expression]:
        """Return the variables that a statement sets, if it does nothing else."""
        pairs: list[tuple[str | None, Expression]] = []
        if isinstance(statement, cst.Assign):
            for target in (each.target for each in statement.targets):
                is_ours = isinstance(target, cst.Subscript) and self.is_environ(target.value)
                pairs.append((syntax.last_name(target) if is_ours else None, statement.value))
        elif isinstance(statement, cst.Expr) and isinstance(call := statement.value, cst.Call):
            name, given = self._project.name(self._source, call.func), syntax.positional(call)
            if name in ("os.environ.setdefault", "os.putenv") and len(given) == 2:
                pairs.append((syntax.text(given[0]), given[1]))
            elif name == "os.environ.update":
                for arg in call.args:
                    if arg.keyword is None and isinstance(arg.value, cst.Dict):
                        pairs += [(syntax.text(getattr(item, "key", None)), item.value) for item in arg.value.elements]
                    else:
                        pairs.append((syntax.last_name(arg.keyword), arg.value))
        return {name: value for name, value in pairs if name} if all(name for name, _ in pairs) else {}

    def asks_for(self, test: Node, *, present: bool = True) -> set[str]:
        """Return the launcher variables that a test checks for presence (or absence), if it checks nothing else."""
        if isinstance(test, cst.BooleanOperation):
            right = self.asks_for(test.right, present=present)
            left = self.asks_for(test.left, present=present) if right else set()
            return left | right if left else set()
        if present and isinstance(test, cst.Call) and self._project.name(self._source, test.func) == names.IS_LAUNCHED:
            return {"RANK"}
        if (inner := syntax.negated(test)) is not None:
            return self.asks_for(inner, present=not present)
        variable, read = None, self.read(test) if present else None
        if parts := syntax.comparison(test):
            if isinstance(parts[1], cst.In if present else cst.NotIn) and self.is_environ(parts[2]):
                variable = syntax.text(parts[0])
            elif isinstance(parts[1], cst.IsNot if present else cst.Is) and syntax.is_name(parts[2], "None"):
                read = self.read(parts[0])
            elif isinstance(parts[1], cst.NotEqual if present else cst.Equal) and syntax.number(parts[2]) == -1:
                return self._with_sentinel(parts[0])
        if read and read.optional and read.default is None:
            variable = read.variable
        return {variable} if variable and (variable in names.GETTER_FOR or names.FOREIGN.fullmatch(variable)) else set()

    def _with_sentinel(self, node: Node) -> set[str]:
        is_int = isinstance(node, cst.Call) and syntax.is_name(node.func, "int") and len(node.args) == 1
        read = self.read(node.args[0].value) if is_int else None  # type: ignore[attr-defined]
        if read and read.variable in names.GETTER_FOR and syntax.literal(read.default) == -1:
            return {read.variable}
        return set()
