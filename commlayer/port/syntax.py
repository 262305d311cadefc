"""Small queries on libcst nodes."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node

Node = cst.CSTNode
Expression = cst.BaseExpression
Function = cst.FunctionDef
T = TypeVar("T")

# Fields that hold only layout and punctuation. Skipping them makes a walk several times quicker than a visitor's.
_LAYOUT = frozenset(
    {"lpar", "rpar", "lbracket", "rbracket", "lbrace", "rbrace", "comma", "semicolon", "dot", "equal", "colon"}
    | {"leading_lines", "lines_after_decorators", "header", "footer", "operator", "relative", "star", "asynchronous"}
)
#: The last names of calls that are assumed to have no side effects.
_PURE_CALL = re.compile(
    r"_*(is|has|get|use)(_\w+)?|isinstance|(has|get)attr|getenv|keys|device_count|(local_|world_)?(rank|size)"
    r"|int|str|bool|len|any|all|lower|(starts|ends)with"
)


@functools.cache
def _fields(kind: Any, layout: bool) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if layout or not (name in _LAYOUT or "whitespace" in name))


def children(node: Node, *, layout: bool = False) -> Iterator[Node]:
    for name in _fields(type(node), layout):
        value = getattr(node, name)
        for child in value if isinstance(value, tuple | list) else (value,):
            if isinstance(child, Node):
                yield child


def walk(node: Node, *, layout: bool = False) -> Iterator[Node]:
    """Yield a node and all below it, each before its children."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(list(children(node, layout=layout))))


def reachable(start: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield the items at the start and all that they lead to, each once, in a graph that may have cycles."""
    seen, stack = set(), list(start)
    while stack:
        if (item := stack.pop()) not in seen:
            seen.add(item)
            yield item
            stack.extend(successors(item))


def code(node: Node) -> str:
    return cst.Module([]).code_for_node(node)


def text(node: Node | None) -> str | None:
    """Return the value of a plain string literal."""
    value = node.evaluated_value if isinstance(node, cst.SimpleString) and "\\" not in node.value else None
    return value if isinstance(value, str) else None


def number(node: Node | None) -> int | None:
    """Return the value of an integer literal, which may be negative."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return None if (value := number(node.expression)) is None else -value
    return node.evaluated_value if isinstance(node, cst.Integer) else None


def literal(node: Node | None) -> int | None:
    """Return the number in ``-1`` or ``"-1"``."""
    digits = text(node) or ""
    return int(digits) if digits.removeprefix("-").isdecimal() else number(node)


def is_name(node: Node | None, *names: str) -> bool:
    return isinstance(node, cst.Name) and node.value in names


def last_name(node: Node | None) -> str:
    """Return ``gpu`` for ``gpu``, ``args.gpu`` and ``args["gpu"]``, and an empty string for other nodes."""
    if isinstance(node, cst.Subscript):
        return text(index(node)) or ""
    return node.value if isinstance(node, cst.Name) else node.attr.value if isinstance(node, cst.Attribute) else ""


def index(node: cst.Subscript) -> Expression | None:
    only = node.slice[0].slice
    return only.value if len(node.slice) == 1 and isinstance(only, cst.Index) else None


def elements(node: Node | None) -> list[Expression] | None:
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple | cst.List | cst.Set) else None


def method(call: cst.Call) -> str:
    return call.func.attr.value if isinstance(call.func, cst.Attribute) else ""


def receiver(node: Node | None, *methods: str) -> Expression | None:
    """Return ``x`` in ``x.f(...)``, if ``f`` is one of these methods."""
    func = node.func if isinstance(node, cst.Call) else None
    return func.value if isinstance(func, cst.Attribute) and func.attr.value in methods else None


def positional(call: cst.Call) -> list[Expression]:
    return [arg.value for arg in call.args if arg.keyword is None and not arg.star]


def argument(call: cst.Call, keyword: str, position: int | None = None) -> Expression | None:
    for arg in call.args:
        if is_name(arg.keyword, keyword):
            return arg.value
    given = positional(call)
    return given[position] if position is not None and position < len(given) else None


def converted(node: Node) -> Expression | None:
    """Return ``x`` in ``int(x)``."""
    if isinstance(node, cst.Call) and is_name(node.func, "int") and len(node.args) == 1:
        return node.args[0].value
    return None


def aliases(statement: cst.ImportFrom) -> Sequence[cst.ImportAlias]:
    """Return the names that an import takes. A star import lists none."""
    return () if isinstance(statement.names, cst.ImportStar) else statement.names


def module_name(statement: cst.ImportFrom) -> str:
    return "" if statement.module is None else get_full_name_for_node(statement.module) or ""


def device_name(node: Node) -> list[Expression] | None:
    """Return the ``n`` in ``f"cuda:{n}"``, ``"cuda:%d" % n``, ``"cuda:{}".format(n)`` or ``"cuda:" + str(n)``."""
    if isinstance(node, cst.FormattedString):
        filled = [part.expression for part in node.parts if isinstance(part, cst.FormattedStringExpression)]
        shape = "".join(part.value if isinstance(part, cst.FormattedStringText) else "{}" for part in node.parts)
        return filled if shape == "cuda:{}" else None
    if isinstance(node, cst.BinaryOperation) and re.fullmatch(r"cuda:(%[dis])?", text(node.left) or ""):
        return elements(node.right) or [node.right]
    if isinstance(node, cst.Call) and (template := text(receiver(node, "format"))):
        return [arg.value for arg in node.args] if re.fullmatch(r"cuda:\{[\w:]*\}", template) else None
    return None


def comparison(node: Node) -> tuple[Expression, cst.BaseCompOp, Expression] | None:
    """Return the three parts of a comparison, unless it is a chain."""
    if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
        return node.left, node.comparisons[0].operator, node.comparisons[0].comparator
    return None


def arms(node: Node | None) -> list[Node]:
    """Return the values that a conditional expression chooses from. Any other node is its own only arm."""
    if isinstance(node, cst.IfExp):
        return [*arms(node.body), *arms(node.orelse)]
    return [node] if node else []


def negated(node: Node) -> Expression | None:
    return node.expression if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not) else None


def has_side_effects(test: Node) -> bool:
    """Whether a test may have side effects, and so must run even if its branches are empty: ``if set_up(args):``."""
    return any(
        isinstance(node, cst.NamedExpr | cst.Await | cst.Yield)
        or (isinstance(node, cst.Call) and not _PURE_CALL.fullmatch(last_name(node.func)))
        for node in walk(test)
    )


def statements(suite: Node) -> list[Node]:
    """Return a block's statements, with each line taken apart at its semicolons."""
    body: Sequence[Node] = getattr(suite, "body", ())
    return [part for line in body for part in (line.body if isinstance(line, cst.SimpleStatementLine) else (line,))]
