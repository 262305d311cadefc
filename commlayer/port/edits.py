"""The changes that the rules want in one file, and the new tree that has them. No comment is lost."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.source import Source
from commlayer.port.syntax import Node

# Where a conditional expression or a comparison needs no parentheses.
_ROOMY = (cst.Assign, cst.AnnAssign, cst.Arg, cst.Return, cst.If, cst.Element, cst.Assert)


class Edits:
    """The first edit of a node stands, and an edit within a node that goes has no effect."""

    def __init__(self, source: Source) -> None:
        self.source = source
        #: Each gets the node with the edits below it already made.
        self.changes: dict[Node, Callable[[Any], Any]] = {}
        self.outcomes: dict[cst.If, bool] = {}
        self.additions: dict[Node, list[str]] = collections.defaultdict(list)
        self._gone: set[Node] = set()
        self._notes: list[tuple[Node, str]] = []

    def replace(self, node: Node, code: str) -> None:
        """Put an expression in the place of another."""
        new = cst.parse_expression(code)
        if getattr(node, "lpar", ()):
            new = new.with_changes(lpar=node.lpar, rpar=node.rpar)  # type: ignore[attr-defined]
        elif isinstance(new, cst.IfExp | cst.Comparison | cst.UnaryOperation):
            parent = self.source.parent[node]
            is_test = isinstance(parent, cst.IfExp | cst.BooleanOperation) and not isinstance(new, cst.IfExp)
            new = new if is_test or isinstance(parent, _ROOMY) else cst.parse_expression(f"({code})")
        self.change(node, lambda _: new, without=[node])

    def change(self, node: Node, function: Callable[[Any], Any], without: Iterable[Node] = ()) -> None:
        """Rebuild a node. ``without`` names the parts that this drops."""
        if node not in self.changes and not self.is_gone(node):
            self.changes[node] = function
            self._gone.update(without)

    def undo(self, node: Node) -> None:
        """Take back the replacement of an expression, so that another can be made."""
        if self.changes.pop(node, None):
            self._gone.discard(node)

    def remove(self, statement: Node) -> None:
        self.change(statement, lambda _: cst.RemoveFromParent(), without=[statement])

    def drop_arguments(self, call: cst.Call, unwanted: Iterable[Node | None], add: Sequence[str] = ()) -> None:
        """Take out the arguments that have these values, and append others."""
        unwanted = set(unwanted)
        keep = [arg.value not in unwanted for arg in call.args]

        def rebuild(updated: cst.Call) -> cst.Call:
            kept = [arg for arg, wanted in zip(updated.args, keep, strict=True) if wanted]
            return _with_arguments(updated, [*kept, *cst.parse_expression(f"f({', '.join(add)})").args])  # type: ignore[attr-defined]

        if add or not all(keep):
            self.change(call, rebuild, without=[arg for arg in call.args if arg.value in unwanted])

    def decide(self, branch: cst.If, outcome: bool) -> None:
        """Keep only what runs when the branch's test has this outcome."""
        if branch not in self.outcomes:
            self.outcomes[branch] = outcome
            self._gone.update(filter(None, (branch.test, branch.orelse if outcome else branch.body)))

    def add_after(self, statement: Node, code: str) -> None:
        self.additions[statement].append(code)

    def note(self, node: Node, advice: str) -> None:
        self._notes.append((node, advice))

    @property
    def notes(self) -> list[tuple[Node, str]]:
        """Those on code that stays, or that was removed for the reason which they give."""
        return [(node, advice) for node, advice in self._notes if not self.is_gone(self.source.parent[node])]

    def is_gone(self, node: Node) -> bool:
        return node in self._gone or any(ancestor in self._gone for ancestor in self.source.ancestors(node))

    def __bool__(self) -> bool:
        return bool(self.changes or self.outcomes or self.additions)

    def apply(self) -> cst.Module:
        return self.source.module.visit(_Rewriter(self)) if self else self.source.module


def _with_arguments(call: cst.Call, args: list[cst.Arg]) -> cst.Call:
    """Keep the call's layout: the last argument carries what stands before the closing parenthesis."""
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
    """Give another argument's line end, with this one's comment in it."""
    if not isinstance(space, cst.ParenthesizedWhitespace):
        return space
    own = (getattr(arg.comma, "whitespace_after", None), arg.whitespace_after_arg)
    ends = (each.first_line for each in own if isinstance(each, cst.ParenthesizedWhitespace))
    return space.with_changes(first_line=next(ends, cst.TrailingWhitespace(newline=space.first_line.newline)))


class _Rewriter(cst.CSTTransformer):
    def __init__(self, edits: Edits) -> None:
        super().__init__()
        self._edits, self._source = edits, edits.source
        self._above: set[Node] = set()
        #: The statements of blocks that hold an edit themselves, not only in a block below them.
        self._edited: set[Node] = set()
        for node in (*edits.changes, *edits.outcomes, *edits.additions):
            path = [node, *self._source.ancestors(node)]
            self._above.update(path)
            self._edited.add(next(each for each in path if self._is_block(self._source.parent[each])))
        self._results: dict[Node, list[Any]] = {}

    @staticmethod
    def _is_block(node: Node) -> bool:
        return isinstance(node, cst.IndentedBlock | cst.Module)

    def on_visit(self, node: Node) -> bool:
        return node in self._above

    def on_leave(self, original: Any, updated: Any) -> Any:
        if original not in self._above:
            return updated
        if self._is_block(original):
            return self._block(original, updated)
        if isinstance(original, cst.If):
            updated = self._branch(original, updated)
        if original in self._edits.changes:
            updated = self._edits.changes[original](updated)
        if original in self._edits.additions:
            added = (syntax.statements(cst.parse_module(code))[0] for code in self._edits.additions[original])
            self._results[self._source.parent[original]] = [cst.SimpleStatementLine([each]) for each in added]  # type: ignore[list-item]
        if isinstance(original, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            updated = self._line(original, updated)
        if not self._is_block(self._source.parent[original]):
            return updated
        new = [] if isinstance(updated, cst.RemovalSentinel) else updated if isinstance(updated, list) else [updated]
        self._results[original] = [*new, *self._results.get(original, ())]
        return original  # The block puts the results in its place, since it has to move comments between them.

    def _line(self, original: Any, updated: Any) -> Any:
        if not isinstance(updated, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            return updated
        body = list(updated.body)
        if isinstance(original, cst.SimpleStatementSuite):
            body += [line.body[0] for line in self._results.pop(original, ())]
        elif not body:
            return cst.RemoveFromParent()
        if body and len(body) != len(original.body):
            body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        return updated.with_changes(body=body)

    def _branch(self, original: cst.If, updated: cst.If) -> Any:
        outcome, rest = self._edits.outcomes.get(original), updated.orelse
        if isinstance(rest, cst.Else) and not rest.body.body:
            updated, rest = updated.with_changes(orelse=None), None
        if outcome is None and (updated.body.body or rest is not None):
            return updated
        if outcome is None and any(isinstance(node, cst.NamedExpr) for node in syntax.walk(original.test)):
            return updated
        if not outcome and not isinstance(rest, cst.Else):
            return cst.RemoveFromParent() if rest is None else _led_by(rest, original.leading_lines)
        suite = updated.body if outcome or rest is None else rest.body
        if isinstance(self._source.parent[original], cst.If):
            return cst.Else(suite, original.leading_lines)
        return lines_of(suite, original.leading_lines)

    def _block(self, original: Any, updated: Any) -> Any:
        body: list[Any] = []
        carried: list[cst.EmptyLine] = []
        for old in original.body:
            new = list(self._results.get(old, [old]))
            if old in self._edited or (isinstance(old, cst.If) and old in self._above):
                carried += _lost_lines(old, new, first=not body and not carried)
            if new and carried:
                own = list(new[0].leading_lines)
                merged = [*own, *carried] if old in self._edited and not _has_blank(carried) else _joined(carried, own)
                new[0], carried = new[0].with_changes(leading_lines=merged), []
            body += new
        footer = [line for line in carried if line.comment] + list(updated.footer)
        return updated.with_changes(body=body, footer=footer)


def lines_of(suite: cst.BaseSuite, leading_lines: Sequence[cst.EmptyLine]) -> list[Any]:
    """Give a block's statements, to stand in the place of the statement that held it."""
    if isinstance(suite, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(suite.body, leading_lines, suite.trailing_whitespace)] if suite.body else []
    lines: list[Any] = list(suite.body)
    return [_led_by(lines[0], leading_lines), *lines[1:]] if lines else []


def _led_by(statement: Any, lines: Sequence[cst.EmptyLine]) -> Any:
    return statement.with_changes(leading_lines=_joined(list(lines), list(statement.leading_lines)))


def _comments(nodes: Iterable[Node]) -> list[str]:
    return [each.value for node in nodes for each in syntax.walk(node, layout=True) if isinstance(each, cst.Comment)]


def _lost_lines(old: Any, new: list[Any], *, first: bool) -> list[cst.EmptyLine]:
    """Give the comments that an edit dropped, each on a line of its own, after a removed statement's blank lines."""
    lines = [] if new or first else [line for line in old.leading_lines if not line.comment]
    leading = [line.comment.value for line in old.leading_lines if line.comment]
    rest = _comments([old.with_changes(leading_lines=())])
    kept = collections.Counter(_comments(new) if leading or rest else ())
    for comment in (*leading, *rest):
        kept[comment] -= 1
        if kept[comment] < 0:
            lines.append(cst.EmptyLine(comment=cst.Comment(comment)))
    return lines


def _has_blank(lines: list[cst.EmptyLine]) -> bool:
    return any(not line.comment for line in lines)


def _joined(carried: list[cst.EmptyLine], own: list[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """Two runs of blank lines that a removal brings together become the longer of them."""
    blank = next((index for index, line in enumerate(own) if line.comment), len(own))
    trailing = next((index for index, line in enumerate(reversed(carried)) if line.comment), len(carried))
    return [*carried, *own[min(blank, trailing) :]]
