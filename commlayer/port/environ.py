"""Recognises the ways in which scripts read and write environment variables."""

from __future__ import annotations

from typing import NamedTuple

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.project import Project
from commlayer.port.syntax import Expression, Node


class Read(NamedTuple):
    variable: str
    #: Whether a missing variable yields ``default`` or None, instead of a KeyError.
    optional: bool = False
    default: Expression | None = None


class Environ:
    def __init__(self, project: Project) -> None:
        self._project = project

    def is_environ(self, node: Node) -> bool:
        return self._project.name(syntax.receiver(node, "keys") or node) == "os.environ"

    def read(self, node: Node | None) -> Read | None:
        if isinstance(node, cst.Subscript) and self.is_environ(node.value):
            variable = syntax.text(syntax.index(node))
            return Read(variable) if variable and not self._project.home[node].is_target(node) else None
        if isinstance(node, cst.Call) and self._project.called(node) in ("os.environ.get", "os.getenv"):
            variable = syntax.text(syntax.argument(node, "key", 0))
            return Read(variable, True, syntax.argument(node, "default", 1)) if variable else None
        return None

    def writes(self, statement: Node) -> dict[str, Expression]:
        """Return the variables that a statement sets, if it does nothing else."""
        pairs: list[tuple[str | None, Expression]] = []
        if isinstance(statement, cst.Assign):
            for target in (each.target for each in statement.targets):
                is_ours = isinstance(target, cst.Subscript) and self.is_environ(target.value)
                pairs.append((syntax.last_name(target) if is_ours else None, statement.value))
        elif isinstance(statement, cst.Expr) and isinstance(call := statement.value, cst.Call):
            name, given = self._project.called(call), syntax.positional(call)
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
        if present and self._project.called(test) == names.IS_LAUNCHED:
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
                number = self.read(syntax.converted(parts[0]))
                if number and number.variable in names.GETTER_FOR and syntax.literal(number.default) == -1:
                    variable = number.variable
        if read and read.optional and read.default is None:
            variable = read.variable
        return {variable} if variable and (variable in names.GETTER_FOR or names.FOREIGN.fullmatch(variable)) else set()
