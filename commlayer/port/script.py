"""What a rule or a check knows about one file."""

from __future__ import annotations

from collections.abc import Hashable

import libcst as cst

from commlayer.port.kinds import Kind
from commlayer.port.source import Source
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
        candidates: list[Node] = [*self.source.all(cst.Name), *self.source.all(cst.Attribute)]
        return [node for node in candidates if self.name(node) in wanted and not self.source.is_target(node)]

    def statement(self, call: Node) -> cst.Expr | None:
        """Return the statement that consists of this call alone, if there is one."""
        parent = self.source.parent[call]
        return parent if isinstance(parent, cst.Expr) else None
