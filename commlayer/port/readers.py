"""Works out whether one of a script's own functions does no more than make a number of an environment variable.

The call is traced through the function, with and without the variable. Any step that is not known here ends that.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.project import Project
from commlayer.port.syntax import Expression, Function, Node

_CONSTANTS = {"None": None, "True": True, "False": False}
_ORDERS = {
    cst.Equal: operator.eq,
    cst.NotEqual: operator.ne,
    cst.LessThan: operator.lt,
    cst.LessThanEqual: operator.le,
    cst.GreaterThan: operator.gt,
    cst.GreaterThanEqual: operator.ge,
}


class Unsure(Exception):
    """The function may do something else."""


class _Raises(Exception):
    """The function would raise."""


class _Set(enum.Enum):
    """A launcher's value. Other values are constants, tuples of values, or expressions of the caller's."""

    TEXT = enum.auto()
    NUMBER = enum.auto()


def fallback(project: Project, callee: tuple[Function, bool], call: cst.Call, keys: Sequence[str]) -> Expression | None:
    """Give the call's value when none of these variables is set, or None if it then raises."""
    function = callee[0]
    if function.asynchronous or not all(syntax.is_name(each.decorator, "staticmethod") for each in function.decorators):
        raise Unsure

    def result(present: Collection[str]) -> Any:
        trace = _Trace(project, function, _bound(*callee, call), {key: key in present for key in keys})
        try:
            return next(trace.results(function.body), None)
        except _Raises:
            return _Raises

    if any(result(present) is not _Set.NUMBER for present in (keys, *([key] for key in keys))):
        raise Unsure
    value = result(())
    if value is None or type(value) is int:
        return cst.parse_expression(repr(value))
    if isinstance(value, Expression):
        return value
    if value is not _Raises:
        raise Unsure
    return None


def _given(node: Expression) -> Any:
    """Give a literal's value, and any other expression as it is."""
    if isinstance(node, cst.Tuple | cst.List) and all(isinstance(each, cst.Element) for each in node.elements):
        return tuple(_given(each.value) for each in node.elements)
    if isinstance(node, cst.Name):
        return _CONSTANTS.get(node.value, node)
    return next(value for value in (syntax.number(node), syntax.text(node), node) if value is not None)


def _bound(function: Function, has_self: bool, call: cst.Call) -> dict[str, Any]:
    """Give the parameters' values. A default that is no literal is left out, since the caller may not see it."""
    if any(arg.star for arg in call.args):
        raise Unsure
    params, given = function.params, [_given(value) for value in syntax.positional(call)]
    ordered = [*params.posonly_params, *params.params][has_self:]
    defaults = {each.name.value: _given(each.default) for each in (*ordered, *params.kwonly_params) if each.default}
    values = {name: value for name, value in defaults.items() if not isinstance(value, Node | tuple)}
    values |= {each.name.value: value for each, value in zip(ordered, given, strict=False)}
    if isinstance(params.star_arg, cst.Param):
        values[params.star_arg.name.value] = tuple(given[len(ordered) :])
    return values | {arg.keyword.value: _given(arg.value) for arg in call.args if arg.keyword}


class _Trace:
    def __init__(self, project: Project, function: Function, values: dict[str, Any], is_set: dict[str, bool]) -> None:
        self._project, self._source = project, project.home[function]
        self._values, self._is_set = values, is_set

    def results(self, suite: Node) -> Iterator[Any]:
        """Give what a block returns. Only the first counts."""
        for node in syntax.statements(suite):
            yield from self._statement(node)

    def _statement(self, node: Node | None) -> Iterator[Any]:
        if isinstance(node, cst.Return):
            yield None if node.value is None else self._value(node.value)
        elif isinstance(node, cst.Raise):
            raise _Raises
        elif isinstance(node, cst.If):
            yield from self.results(node.body) if self._holds(node.test) else self._statement(node.orelse)
        elif isinstance(node, cst.Else):
            yield from self.results(node.body)
        elif isinstance(node, cst.For) and node.orelse is None:
            for _ in self._rounds(node):
                yield from self.results(node.body)
        elif isinstance(node, cst.Assign) and len(node.targets) == 1:
            self._store(node.targets[0].target, self._value(node.value))
        elif node is not None and not (isinstance(node, cst.Expr) and isinstance(node.value, cst.SimpleString)):
            raise Unsure

    def _store(self, target: Node, value: Any) -> None:
        if not isinstance(target, cst.Name):
            raise Unsure
        self._values[target.value] = value

    def _rounds(self, loop: cst.For | cst.CompFor) -> Iterator[None]:
        if not isinstance(items := self._value(loop.iter), tuple):
            raise Unsure
        for item in items:
            self._store(loop.target, item)
            yield

    def _value(self, node: Expression) -> Any:
        if isinstance(node, cst.Name) and node.value in self._values:
            return self._values[node.value]
        if isinstance(node, cst.IfExp):
            return self._value(node.body if self._holds(node.test) else node.orelse)
        if isinstance(node, cst.BooleanOperation):
            is_decided = self._holds(node.left) == isinstance(node.operator, cst.Or)
            return self._value(node.left if is_decided else node.right)
        if isinstance(node, cst.Subscript) and self._name(node.value) == "os.environ":
            if not self._has(syntax.index(node)):
                raise _Raises
            return _Set.TEXT
        if isinstance(node, cst.Call):
            return self._call(node)
        if isinstance(node, cst.NamedExpr):
            self._store(node.target, value := self._value(node.value))
            return value
        if (inner := syntax.negated(node)) is not None:
            return not self._holds(inner)
        if parts := syntax.comparison(node):
            return self._compare(*parts)
        if isinstance(value := _given(node), Node | tuple):
            raise Unsure
        return value

    def _call(self, call: cst.Call) -> Any:
        name, given = self._name(call.func), syntax.positional(call)
        if name in ("os.getenv", "os.environ.get") and not any(arg.star for arg in call.args):
            default = syntax.argument(call, "default", 1)
            missing = None if default is None else self._value(default)
            return _Set.TEXT if self._has(syntax.argument(call, "key", 0)) else missing
        if name == "int" and len(given) == len(call.args) == 1:
            return _as_number(self._value(given[0]))
        if name == "next" and given and len(given) == len(call.args) and isinstance(given[0], cst.GeneratorExp):
            return self._first(given[0], [self._value(each) for each in given[1:]])
        raise Unsure

    def _first(self, generator: cst.GeneratorExp, otherwise: list[Any]) -> Any:
        loop, outer = generator.for_in, dict(self._values)
        if loop.inner_for_in or any(isinstance(node, cst.NamedExpr) for node in syntax.walk(generator)):
            raise Unsure
        passed = (True for _ in self._rounds(loop) if all(self._holds(each.test) for each in loop.ifs))
        found = [self._value(generator.elt)] if any(passed) else otherwise
        self._values = outer
        if not found:
            raise _Raises
        return found[0]

    def _compare(self, first: Expression, how: cst.BaseCompOp, second: Expression) -> bool:
        if isinstance(how, cst.In | cst.NotIn) and self._name(second) == "os.environ":
            return self._has(first) == isinstance(how, cst.In)
        left, right = self._value(first), self._value(second)
        if isinstance(how, cst.Is | cst.IsNot) and right is None and not isinstance(left, Node):
            return (left is None) == isinstance(how, cst.Is)
        if type(how) in _ORDERS and isinstance(right, int) and (left is _Set.NUMBER or isinstance(left, int)):
            samples = (0, max(right, 0), abs(right) + 1) if left is _Set.NUMBER else (left,)
            outcomes = {bool(_ORDERS[type(how)](sample, right)) for sample in samples}
            if len(outcomes) == 1:  # The same for every rank.
                return outcomes.pop()
        raise Unsure

    def _holds(self, test: Expression) -> bool:
        value = self._value(test)
        if value is _Set.NUMBER or isinstance(value, Node):
            raise Unsure
        return bool(value)

    def _has(self, key: Expression | None) -> bool:
        if key is None or (variable := self._value(key)) not in self._is_set:
            raise Unsure
        return self._is_set[variable]

    def _name(self, node: Node) -> str:
        return self._project.name(self._source, node)


def _as_number(value: Any) -> Any:
    if isinstance(value, _Set):
        return _Set.NUMBER
    if isinstance(value, Expression):
        return cst.Call(cst.Name("int"), [cst.Arg(value)])
    try:
        return int(value)
    except (TypeError, ValueError):
        raise _Raises from None
