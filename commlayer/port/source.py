"""One file's tree, with what libcst does not record: parents, order, and the variable that each name refers to.

libcst's own scope analysis takes several times as long as the rest of a port.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from commlayer.port import syntax
from commlayer.port.syntax import Expression, Node

N = TypeVar("N", bound=Node)

_PATTERNS = (cst.Tuple, cst.List, cst.Element, cst.StarredElement)
_TARGETS = (cst.AssignTarget, cst.AnnAssign, cst.AugAssign, cst.For, cst.CompFor, cst.NamedExpr)
_SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef)


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    source: Source
    #: The module, function or class that the variable belongs to.
    scope: Node
    #: Each place that binds the variable: an assignment's target, a Param, an ImportAlias, or a definition.
    bindings: list[Node] = dataclasses.field(default_factory=list)
    reads: list[cst.Name] = dataclasses.field(default_factory=list)

    @property
    def is_import(self) -> bool:
        return all(isinstance(binding, cst.ImportAlias) for binding in self.bindings)


class Source:
    def __init__(self, path: Path, module: cst.Module) -> None:
        self.path, self.module = path, module
        self.parent: dict[Node, Node] = {}
        #: Each node's index in a pre-order walk. For statements, that is their order in the file.
        self.order: dict[Node, int] = {}
        #: The variable of each node that reads or binds one.
        self.variable: dict[Node, Variable] = {}
        self.variables: dict[tuple[Node, str], Variable] = {}
        self.scope: dict[Node, Node] = {module: module}
        self._by_type: dict[type, list[Any]] = collections.defaultdict(list)
        self._link()
        self._bind()

    def all(self, kind: type[N]) -> list[N]:
        return self._by_type.get(kind, [])

    def all_of(self, *kinds: type[Node]) -> list[Any]:
        """Return the nodes of several types, outer ones first."""
        return sorted((node for kind in kinds for node in self.all(kind)), key=self.order.__getitem__)

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node in self.parent:
            yield (node := self.parent[node])

    def within(self, node: Node, outer: Node) -> bool:
        return node is outer or outer in self.ancestors(node)

    def enclosing(self, node: Node, *kinds: type[Node]) -> Node | None:
        """Return the innermost node of one of these types around a node."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kinds)), None)

    def is_tried(self, node: Node) -> bool:
        return any(isinstance(outer, cst.Try) and outer.handlers for outer in self.ancestors(node))

    def is_statement(self, call: Node) -> bool:
        return isinstance(self.parent[call], cst.Expr)

    def conditions(self, node: Node) -> Iterator[tuple[Expression, bool]]:
        """Yield each test around a node in its own function, with the outcome that leads to the node."""
        for parent in self.ancestors(node):
            if isinstance(parent, _SCOPES):
                return
            if isinstance(parent, cst.If | cst.IfExp) and node is not parent.test:
                yield parent.test, node is parent.body
            elif isinstance(parent, cst.BooleanOperation) and node is parent.right:
                yield parent.left, isinstance(parent.operator, cst.And)
            elif isinstance(parent, cst.ListComp | cst.GeneratorExp) and node is parent.elt:
                yield from ((condition.test, True) for condition in parent.for_in.ifs)
            node = parent

    def is_target(self, node: Node) -> bool:
        while isinstance(parent := self.parent.get(node), _PATTERNS):
            node = parent
        return isinstance(parent, cst.AsName | cst.Del) or (isinstance(parent, _TARGETS) and parent.target is node)

    def assigned(self, target: Node) -> Expression | None:
        """Return the expression that a plain assignment stores in a target."""
        parent = self.parent[target]
        if isinstance(parent, cst.Element):
            pattern = self.parent[parent]
            targets, values = syntax.elements(pattern) or [], syntax.elements(self.assigned(pattern)) or []
            return values[targets.index(target)] if len(targets) == len(values) else None  # type: ignore[arg-type]
        holder = self.parent[parent] if isinstance(parent, cst.AssignTarget) else parent
        return holder.value if isinstance(holder, cst.Assign | cst.AnnAssign | cst.NamedExpr) else None

    def line(self, node: Node) -> int:
        return self._positions[node].start.line

    @functools.cached_property
    def _positions(self) -> Mapping[Node, CodeRange]:
        return MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)

    def _link(self) -> None:
        stack: list[Node] = [self.module]
        while stack:
            node = stack.pop()
            self.order[node] = len(self.order)
            self._by_type[type(node)].append(node)
            below = list(syntax.children(node))
            for child in below:
                self.parent[child] = node
                opens = isinstance(node, _SCOPES) and child in (node.body, getattr(node, "params", None))
                self.scope[child] = node if opens else self.scope[node]
                if isinstance(node, cst.Param) and child is not node.name:
                    self.scope[child] = self.scope[self.scope[node]]
            stack.extend(reversed(below))

    def _bind(self) -> None:
        declarations = self.all_of(cst.Global, cst.Nonlocal)
        outer = {(self.scope[node], item.name.value) for node in declarations for item in node.names}
        bindings = [(node, node.name.value) for node in self.all_of(cst.Param, cst.FunctionDef, cst.ClassDef)]
        for alias in self.all(cst.ImportAlias):
            bindings.append((alias, alias.evaluated_alias or alias.evaluated_name.partition(".")[0]))
        names = [name for name in self.all(cst.Name) if self._is_variable(name)]
        bindings += [(name, name.value) for name in names if self.is_target(name)]
        for node, name in bindings:
            if (self.scope[node], name) not in outer:
                self.variables.setdefault((self.scope[node], name), Variable(name, self, self.scope[node]))
        for node, name in sorted(bindings, key=lambda binding: self.order[binding[0]]):
            self.variable[node] = self._look_up(self.scope[node], name)
            self.variable[node].bindings.append(node)
        for read in names:
            if read not in self.variable or isinstance(self.parent[read], cst.AugAssign | cst.Del):
                self.variable[read] = self._look_up(self.scope[read], read.value)
                self.variable[read].reads.append(read)

    def _is_variable(self, name: cst.Name) -> bool:
        parent: Any = self.parent[name]
        if isinstance(parent, cst.Attribute | cst.Arg) and parent.value is not name:
            return False
        if isinstance(parent, cst.Param | cst.FunctionDef | cst.ClassDef | cst.NameItem):
            return parent.name is not name
        while isinstance(parent, cst.Attribute | cst.AsName):
            parent = self.parent[parent]
        return not isinstance(parent, cst.ImportAlias | cst.ImportFrom)

    def _look_up(self, start: Node, name: str) -> Variable:
        scope = start
        while scope is not self.module:
            if (scope, name) in self.variables and (scope is start or not isinstance(scope, cst.ClassDef)):
                break
            scope = self.scope[scope]
        if (scope, name) not in self.variables:
            self.variables[scope, name] = Variable(name, self, scope)
        return self.variables[scope, name]
