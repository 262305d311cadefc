"""Reports tests that could keep launched ranks from training together, while the script runs without an error."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Hashable, Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice
from commlayer.port.kinds import Kind
from commlayer.port.survey import Survey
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


def report(survey: Survey) -> Advice:
    gates = _Gates(survey)
    for calls, consequence in _STEPS.items():
        sites = [call for source, own in survey.leading_to(*calls).items() if source in survey.ported for call in own]
        tests = {gate for call in sites for gate in gates.of(call)}
        for test, outcome in tests:
            if (test, not outcome) in tests:
                continue
            if gates.counts_gpus(test, _DEPTH):
                yield test, f"the GPUs decide {consequence}. Test commlayer.is_launched() instead."
            elif names.OUR_INIT in calls and Kind.OWN in map(survey.values.of, syntax.walk(test)):
                yield test, _BY_FLAG


def _is_failure(exit_call: cst.Call) -> bool:
    return any(isinstance(status, cst.BaseString) or syntax.number(status) for status in syntax.positional(exit_call))


class _Gates:
    def __init__(self, survey: Survey) -> None:
        self._project, self._values = survey.project, survey.values
        self._from_gpus = functools.cache(self._follow)
        self._exits: dict[Node, list[Node]] = collections.defaultdict(list)
        for source in survey.ported:
            calls = survey.targets[source].calls("sys.exit", "exit", "quit")
            for node in (*source.all(cst.Return), *(call for call in calls if not _is_failure(call))):
                self._exits[source.scope[node]].append(node)

    def of(self, call: Node) -> Iterator[tuple[Node, bool]]:
        """Yield the tests around a call, and those that exit before it, with the outcomes that lead to the call."""
        source = self._project.home[call]
        around = dict(source.conditions(call))
        if self._needs_no_launcher(around):
            return
        yield from around.items()
        for early in self._exits[source.scope[call]]:
            tests = dict(source.conditions(early))
            is_apart = any(around.get(test, outcome) != outcome for test, outcome in tests.items())
            is_before = source.order[early] < source.order[call] and not source.within(call, early)
            if is_before and not is_apart and not self._needs_no_launcher(tests):
                yield from ((test, not outcome) for test, outcome in tests.items() if test not in around)

    def _needs_no_launcher(self, tests: dict[cst.BaseExpression, bool]) -> bool:
        """Whether only a process without a launcher passes these tests."""
        asks_for = self._values.environ.asks_for
        return any(asks_for(test, present=not holds) & names.TORCHRUN for test, holds in tests.items())

    def counts_gpus(self, node: Node, depth: int) -> bool:
        """Whether a value depends on the number of GPUs."""
        if self._project.called(node) in names.GPU_COUNT | names.HAS_GPU:
            return True
        if re.fullmatch(rf"cuda|cpu|{names.VISIBLE}", syntax.text(node) or syntax.last_name(node)):
            return True
        key = self._values.result(node) or self._values.key(node)
        if key is not None and getattr(self._project.home[node].parent[node], "func", None) is not node:
            return depth > 0 and self._from_gpus(key, depth - 1)
        return any(self.counts_gpus(child, depth) for child in syntax.children(node))

    def _follow(self, key: Hashable, depth: int) -> bool:
        """Whether a variable depends on the GPUs, through its values or the tests under which they are assigned."""
        return any(
            self.counts_gpus(node, depth)
            for value in self._values.assigned(key)
            if value in self._project.home[value].parent
            for node in (value, *(test for test, _ in self._project.home[value].conditions(value)))
        )
