"""Records the changes that the rules want in one file. `rewriting` applies them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.source import Source
from commlayer.port.syntax import Node

# The parents under which a conditional expression or a comparison needs no parentheses.
_NO_PARENTHESES = (cst.Assign, cst.AnnAssign, cst.Arg, cst.Return, cst.If, cst.Element, cst.Assert)


class Edits:
    """The edits of one file. The first edit of a node wins, and an edit inside a removed node has no effect."""

    def __init__(self, source: Source) -> None:
        self.source = source
        #: A function for each changed node. It gets the node after the edits below it have been applied.
        self.changes: dict[Node, Callable[[Any], Any]] = {}
        self._gone: set[Node] = set()

    def replace(self, node: Node, code: str) -> None:
        """Put an expression in the place of another."""
        new = cst.parse_expression(code)
        if getattr(node, "lpar", ()):
            new = new.with_changes(lpar=node.lpar, rpar=node.rpar)  # type: ignore[attr-defined]
        elif isinstance(new, cst.IfExp | cst.Comparison | cst.UnaryOperation):
            parent = self.source.parent[node]
            is_test = isinstance(parent, cst.IfExp | cst.BooleanOperation) and not isinstance(new, cst.IfExp)
            new = new if is_test or isinstance(parent, _NO_PARENTHESES) else cst.parse_expression(f"({code})")
        self.change(node, lambda _: new, without=[node])

    def change(self, node: Node, function: Callable[[Any], Any], without: Iterable[Node] = ()) -> None:
        """Rebuild a node with ``function``. ``without`` lists the parts that the function drops."""
        if node not in self.changes and not self.is_gone(node):
            self.changes[node] = function
            self._gone.update(without)

    def remove(self, statement: Node) -> None:
        self.change(statement, lambda _: cst.RemoveFromParent(), without=[statement])

    def drop_arguments(self, call: cst.Call, unwanted: Iterable[Node | None], add: Sequence[str] = ()) -> None:
        """Remove the arguments with these values, and add others after the last positional or keyword argument."""
        unwanted = set(unwanted)
        keep = [arg.value not in unwanted for arg in call.args]

        def rebuild(updated: cst.Call) -> cst.Call:
            kept = [arg for arg, wanted in zip(updated.args, keep, strict=True) if wanted]
            for code in add:
                new = cst.ensure_type(cst.parse_expression(f"f({code})"), cst.Call).args[0]
                kept.insert(len(kept) if new.keyword else len(syntax.positional(updated)), new)
            return _with_arguments(updated, kept)

        if add or not all(keep):
            self.change(call, rebuild, without=[arg for arg in call.args if arg.value in unwanted])

    def is_gone(self, node: Node) -> bool:
        return node in self._gone or any(ancestor in self._gone for ancestor in self.source.ancestors(node))


def _with_arguments(call: cst.Call, args: list[cst.Arg]) -> cst.Call:
    """Replace a call's arguments and keep its layout, including the space before the closing parenthesis."""
    if not args:
        return call.with_changes(args=[], whitespace_before_args=cst.SimpleWhitespace(""))
    old = list(call.args) or [cst.Arg(cst.Name("_"))]
    between = old[0].comma if len(old) > 1 else cst.MaybeSentinel.DEFAULT
    if any(isinstance(node, cst.Comment) for node in syntax.walk(old[0], layout=True)):
        between = cst.MaybeSentinel.DEFAULT
    plain = {"comma": between, "whitespace_after_arg": cst.SimpleWhitespace("")}
    tidy = [arg if arg in old[:-1] else arg.with_changes(**plain) for arg in args[:-1]]
    comma, after = old[-1].comma, old[-1].whitespace_after_arg
    if isinstance(comma, cst.Comma):
        comma = comma.with_changes(whitespace_after=_after(args[-1], comma.whitespace_after))
    last = args[-1].with_changes(comma=comma, whitespace_after_arg=_after(args[-1], after))
    return call.with_changes(args=[*tidy, last])


def _after(arg: cst.Arg, space: cst.BaseParenthesizableWhitespace) -> cst.BaseParenthesizableWhitespace:
    """Return the line end ``space``, with its comment replaced by that of ``arg``."""
    if not isinstance(space, cst.ParenthesizedWhitespace):
        return space
    own = (getattr(arg.comma, "whitespace_after", None), arg.whitespace_after_arg)
    ends = (each.first_line for each in own if isinstance(each, cst.ParenthesizedWhitespace))
    return space.with_changes(first_line=next(ends, cst.TrailingWhitespace(newline=space.first_line.newline)))
