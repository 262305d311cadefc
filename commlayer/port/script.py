"""What a rule or a check knows about one file."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import libcst as cst

from commlayer.port import syntax
from commlayer.port.kinds import Kind
from commlayer.port.source import Source, module_name
from commlayer.port.syntax import Node
from commlayer.port.values import Values


class Script:
    def __init__(self, source: Source, values: Values) -> None:
        self.source, self.values, self.project = source, values, values.project
        self.environ, self.flags = values.environ[source], values.flags[source]

    def name(self, node: Node) -> str:
        return self.project.name(self.source, node)

    def calls(self, *wanted: str) -> list[cst.Call]:
        return self.project.calls(self.source, *wanted)

    def calls_into(self, library: str) -> list[cst.Call]:
        return self.calls(*(name for name in self.project.library_calls(self.source) if name.startswith(library)))

    def kind(self, node: Node | None) -> Kind:
        return self.values.of(self.source, node)

    def key(self, node: Node) -> Hashable | None:
        return self.values.key(self.source, node)

    def references(self, *wanted: str) -> list[Node]:
        """Return each use of a library's object, called or not."""
        candidates = self.source.all_of(cst.Name, cst.Attribute)
        return [node for node in candidates if self.name(node) in wanted and not self.source.is_target(node)]

    def imports(self) -> Iterator[tuple[Node, str]]:
        """Yield each absolute import, by statement or by call, with the dotted name of what it takes."""
        for plain in self.source.all(cst.Import):
            yield from ((plain, alias.evaluated_name) for alias in plain.names)
        for statement in self.source.all(cst.ImportFrom):
            if not statement.relative:
                taken = (
                    ["*"]
                    if isinstance(statement.names, cst.ImportStar)
                    else [a.evaluated_name for a in statement.names]
                )
                yield from ((statement, f"{module_name(statement)}.{name}") for name in taken)
        for call in self.calls("importlib.import_module", "__import__"):
            yield call, syntax.text(syntax.argument(call, "name", 0)) or ""

    def statement(self, call: Node) -> cst.Expr | None:
        """Return the statement that consists of this call alone, if there is one."""
        parent = self.source.parent[call]
        return parent if isinstance(parent, cst.Expr) else None
