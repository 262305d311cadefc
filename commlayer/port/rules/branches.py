"""Merges the branches that a script has for each launcher into one, which `ranks` then makes serve them all."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.rewriting import lines_of
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_SET_UP_CALLS = frozenset({names.INIT, names.HOROVOD_INIT, f"{names.DIST}barrier", *names.SET_DEVICE})
_OUTPUT = re.compile(r"print|debug|info|warn|warning")


class _Arm(NamedTuple):
    #: None for an ``else``, and for what follows an ``if`` that returns.
    branch: cst.If | None
    body: list[Node]


def merge(target: Target) -> None:
    if target.program.numbers_itself:
        return
    source = target.source
    #: The rank variables that are read in each node and below it.
    below: dict[Node, set[str]] = collections.defaultdict(set)
    sites = [(node, read.variable) for node, read in target.environ.reads.items() if read.variable in names.GETTER_FOR]
    for node, variable in (*sites, *((call, "HOROVOD_RANK") for call in target.calls(names.HOROVOD_INIT))):
        for ancestor in source.ancestors(node):
            below[ancestor].add(variable)
    merged: set[Node] = set()
    for branch in source.all(cst.If):
        if branch in below and branch not in merged and not target.edits.is_gone(branch):
            chain = list(_chain(target, branch))
            merged.update(arm.branch for arm in chain if arm.branch)
            _merge_chain(target, [arm for arm in chain if arm.branch not in target.edits.outcomes], below)
    for attempt in source.all(cst.Try):
        if attempt.body in below:
            _drop_fallback(target, attempt)


def _chain(target: Target, first: cst.If) -> Iterator[_Arm]:
    """Give the arms of an if, its elifs and its else, and of the ifs that follow one which returns."""
    arm: Node | None = first
    while isinstance(arm, cst.If):
        yield _Arm(arm, syntax.statements(arm.body))
        last, arm = arm, arm.orelse
        if arm is None and syntax.leaves(last.body) and not isinstance(block := target.source.parent[last], cst.If):
            rest = list(itertools.dropwhile(lambda each: each is not last, syntax.statements(block)))[1:]  # noqa: B023
            if rest and not isinstance(arm := rest[0], cst.If):
                yield _Arm(None, rest)
    if isinstance(arm, cst.Else):
        yield _Arm(None, syntax.statements(arm.body))


def _merge_chain(target: Target, arms: list[_Arm], below: dict[Node, set[str]]) -> None:
    edits = target.edits

    def variables(arm: _Arm) -> set[str]:
        return {variable for statement in arm.body for variable in below.get(statement, ())}

    reading = [arm for arm in arms if variables(arm)]
    general = [arm for arm in reading if arm.branch is None or target.environ.asks_for(arm.branch.test)]
    if not general:
        return
    keeper = min(general, key=lambda arm: (not variables(arm) & names.TORCHRUN, "HOROVOD_RANK" in variables(arm)))
    others = [arm for arm in reading if arm is not keeper]
    dropped = [arm for arm in others if _adds_nothing(target, arm, keeper, others)]
    for arm in dropped:
        if arm.branch is not None:
            edits.decide(arm.branch, False)
    if keeper.branch is None:
        return
    after = arms[arms.index(keeper) + 1 :]
    if after and after[-1].branch is None and all(arm in dropped for arm in after):
        edits.decide(keeper.branch, True)
    elif (
        others
        or syntax.leaves(keeper.branch.body)
        or _has_init(target, keeper)
        or _assigned(target, keeper) - _private(target, keeper)
    ):
        edits.replace(keeper.branch.test, "commlayer.is_launched()")
    for arm in after:
        if arm in others and arm not in dropped and arm.branch and target.environ.asks_for(arm.branch.test):
            edits.note(arm.branch, "the branch above now serves every launcher. Move what else this one does into it.")


def _nodes(arm: _Arm) -> Iterator[Node]:
    return (node for statement in arm.body for node in syntax.walk(statement))


def _assigned(target: Target, arm: _Arm) -> set[Hashable]:
    targets = (node for node in _nodes(arm) if syntax.last_name(node) and target.source.is_target(node))
    return {key for node in targets if (key := target.key(node)) is not None}


def _private(target: Target, *arms: _Arm) -> set[Hashable]:
    """Give what these arms assign that is at most printed outside them."""
    inside = {node for arm in arms for node in _nodes(arm)}

    def is_printed(each: Target, node: Node) -> bool:
        calls = (outer for outer in each.source.ancestors(node) if isinstance(outer, cst.Call))
        return any(_OUTPUT.fullmatch(syntax.last_name(call.func)) for call in calls)

    return {
        key
        for arm in arms
        for key in _assigned(target, arm)
        if all(node in inside or is_printed(each, node) for each, node in target.live_reads(key))
    }


def _has_init(target: Target, arm: _Arm) -> bool:
    return any(isinstance(node, cst.Call) and target.name(node.func) == names.INIT for node in _nodes(arm))


def _adds_nothing(target: Target, arm: _Arm, keeper: _Arm, others: list[_Arm]) -> bool:
    if arm.branch and syntax.may_act(arm.branch.test):
        return False
    if _has_init(target, arm) and not _has_init(target, keeper):
        return False
    if isinstance(arm.body[-1], cst.Return) != isinstance(keeper.body[-1], cst.Return) and keeper.branch:
        return False
    if not _assigned(target, arm) <= _assigned(target, keeper) | _private(target, *others):
        return False
    return all(_is_set_up(target, node) for node in _nodes(arm) if isinstance(node, cst.Expr))


def _is_set_up(target: Target, statement: cst.Expr) -> bool:
    call = statement.value
    if not isinstance(call, cst.Call) or statement in target.environ.assignments:
        return True
    return target.name(call.func) in _SET_UP_CALLS or bool(_OUTPUT.fullmatch(syntax.last_name(call.func)))


def _drop_fallback(target: Target, attempt: cst.Try) -> None:
    """Drop an ``except KeyError`` that only sets up one rank, since the getters give that without a launcher."""
    if len(attempt.handlers) != 1 or attempt.orelse or attempt.finalbody:
        return
    handler = attempt.handlers[0]
    tried, fallback = (_Arm(None, syntax.statements(block)) for block in (attempt.body, handler.body))
    lookups = [node for node in _nodes(tried) if isinstance(node, cst.Subscript) and not target.source.is_target(node)]
    only_ranks = all((read := target.environ.reads.get(node)) and read.variable in names.GETTER_FOR for node in lookups)
    if syntax.is_name(handler.type, "KeyError") and only_ranks and _adds_nothing(target, fallback, tried, [fallback]):
        target.edits.change(attempt, lambda new: lines_of(new.body, new.leading_lines), [handler])
