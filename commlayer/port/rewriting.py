"""Applies a file's edits to its tree, without losing any comment."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.edits import Edits
from commlayer.port.syntax import Node

_BLOCKS = (cst.IndentedBlock, cst.Module)


def rewritten(edits: Edits) -> cst.Module:
    return edits.source.module.visit(_Rewriter(edits)) if edits.changes else edits.source.module


class _Rewriter(cst.CSTTransformer):
    def __init__(self, edits: Edits) -> None:
        super().__init__()
        self._edits, self._source = edits, edits.source
        self._above: set[Node] = set()
        #: The statements that contain an edit directly, and not only in a nested block.
        self._edited: set[Node] = set()
        for node in edits.changes:
            path = [node, *self._source.ancestors(node)]
            self._above.update(path)
            self._edited.add(next(each for each in path if isinstance(self._source.parent[each], _BLOCKS)))
        #: The new form of each statement that has changed. It is empty for a removed one.
        self._results: dict[Node, list[Any]] = {}

    def on_visit(self, node: Node) -> bool:
        return node in self._above

    def on_leave(self, original: Any, updated: Any) -> Any:
        if original not in self._above:
            return updated
        if isinstance(original, _BLOCKS):
            return self._block(original, updated)
        if isinstance(original, cst.If):
            updated = _without_empty_branches(updated)
        if original in self._edits.changes:
            updated = self._edits.changes[original](updated)
        if isinstance(updated, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            updated = self._line(original, updated)
        if not isinstance(self._source.parent[original], _BLOCKS):
            return updated
        self._results[original] = [] if isinstance(updated, cst.RemovalSentinel) else [updated]
        return original  # `_block` substitutes the results, because it has to move comments between statements.

    def _line(self, original: Any, updated: Any) -> Any:
        body = list(updated.body)
        if not body and isinstance(original, cst.SimpleStatementLine):
            return cst.RemoveFromParent()
        if body and len(body) != len(original.body):
            body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        return updated.with_changes(body=body)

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


def _without_empty_branches(branch: cst.If) -> cst.If | cst.RemovalSentinel:
    if isinstance(branch.orelse, cst.Else) and not branch.orelse.body.body:
        branch = branch.with_changes(orelse=None)
    return (
        branch if branch.body.body or branch.orelse or syntax.has_side_effects(branch.test) else cst.RemoveFromParent()
    )


def _comments(nodes: Iterable[Node]) -> list[str]:
    return [each.value for node in nodes for each in syntax.walk(node, layout=True) if isinstance(each, cst.Comment)]


def _lost_lines(old: Any, new: list[Any], *, first: bool) -> list[cst.EmptyLine]:
    """Return the comments that an edit dropped, each on its own line, after a removed statement's blank lines."""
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
    """Join two runs of leading lines. If a removal brings blank lines together, only the longer run is kept."""
    blank = next((index for index, line in enumerate(own) if line.comment), len(own))
    trailing = next((index for index, line in enumerate(reversed(carried)) if line.comment), len(carried))
    return [*carried, *own[min(blank, trailing) :]]
