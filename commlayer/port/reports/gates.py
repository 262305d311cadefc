"""Reports tests that could keep launched ranks from training together, while the script runs without an error."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Hashable, Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Finding, found
from commlayer.port.kinds import Kind
from commlayer.port.source import Source
from commlayer.port.survey import Survey, Target
from commlayer.port.syntax import Node

#: The steps that every rank has to reach, each with the consequence of a test that skips it.
_STEPS = {
    (names.OUR_INIT,): "whether the ranks connect, so CPU ranks may each train alone",
    (*names.SPAWN, names.RUN_RANKS): "whether ranks are started, so on the CPU one process may train alone",
    (names.DDP, names.OUR_DDP): "whether the model is wrapped, so CPU ranks would train apart",
    (names.SAMPLER,): "whether the data is divided, so CPU ranks may all take the same samples",
}
_BY_FLAG = "a flag decides whether the ranks connect. Pass it, or each will train alone."
#: How many assignments back a test's value is followed.
_DEPTH = 5


def findings(survey: Survey) -> Iterator[Finding]:
    gates = _Gates(survey)
    for calls, consequence in _STEPS.items():
        sites = [(source, call) for source, call in survey.leading_to(*calls) if source in survey.ported]
        tests = {(source, *gate) for source, call in sites for gate in gates.of(source, call)}
        for source, test, outcome in tests:
            if (source, test, not outcome) in tests:
                continue
            if gates.counts_gpus(source, test, _DEPTH):
                yield found(source, test, "", f"the GPUs decide {consequence}. Test commlayer.is_launched() instead.")
            elif names.OUR_INIT in calls and Kind.OWN in map(survey.targets[source].kind, syntax.walk(test)):
                yield found(source, test, "", _BY_FLAG)


def _is_failure(exit_call: cst.Call) -> bool:
    return any(isinstance(status, cst.BaseString) or syntax.number(status) for status in syntax.positional(exit_call))


def _needs_no_launcher(target: Target, tests: dict[cst.BaseExpression, bool]) -> bool:
    """Whether only a process without a launcher passes these tests."""
    return any(target.environ.asks_for(test, present=not holds) & names.TORCHRUN for test, holds in tests.items())


class _Gates:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._values = survey, survey.values
        self._from_gpus = functools.cache(self._follow)
        self._exits: dict[Node, list[Node]] = collections.defaultdict(list)
        for source in survey.ported:
            calls = survey.targets[source].calls("sys.exit", "exit", "quit")
            for node in (*source.all(cst.Return), *(call for call in calls if not _is_failure(call))):
                self._exits[source.scope[node]].append(node)

    def of(self, source: Source, call: Node) -> Iterator[tuple[Node, bool]]:
        """Yield the tests around a call, and those that exit before it, with the outcomes that lead to the call."""
        target, around = self._survey.targets[source], dict(source.conditions(call))
        if _needs_no_launcher(target, around):
            return
        yield from around.items()
        for early in self._exits[source.scope[call]]:
            tests = dict(source.conditions(early))
            is_apart = any(around.get(test, outcome) != outcome for test, outcome in tests.items())
            is_before = source.order[early] < source.order[call] and not source.within(call, early)
            if is_before and not is_apart and not _needs_no_launcher(target, tests):
                yield from ((test, not outcome) for test, outcome in tests.items() if test not in around)

    def counts_gpus(self, source: Source, node: Node, depth: int) -> bool:
        """Whether a value depends on the number of GPUs."""
        target = self._survey.targets[source]
        if isinstance(node, cst.Call) and target.name(node.func) in names.GPU_COUNT | names.HAS_GPU:
            return True
        if re.fullmatch(rf"cuda|cpu|{names.VISIBLE}", syntax.text(node) or syntax.last_name(node)):
            return True
        callee = target.project.callee(source, node.func) if isinstance(node, cst.Call) else None
        key = (callee[0], None) if callee else target.key(node)
        if key is not None and getattr(source.parent[node], "func", None) is not node:
            return depth > 0 and self._from_gpus(key, depth - 1)
        return any(self.counts_gpus(source, child, depth) for child in syntax.children(node))

    def _follow(self, key: Hashable, depth: int) -> bool:
        """Whether a variable depends on the GPUs, through its values or the tests under which they are assigned."""
        return any(
            self.counts_gpus(source, node, depth)
            for source, value in self._values.assigned(key)
            if value in source.parent
            for node in (value, *(test for test, _ in source.conditions(value)))
        )
