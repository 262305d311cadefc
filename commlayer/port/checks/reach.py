"""Checks for collectives that only some ranks reach."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import kinds, names, syntax
from commlayer.port.finding import Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.project import Project
from commlayer.port.script import Script
from commlayer.port.survey import Survey
from commlayer.port.syntax import Node

_COLLECTIVE = (
    r"(grouped_)?(all_?(reduce|gather|to_?all)|reduce(_?scatter)?|broadcast|bcast|gather|scatter|(monitored_)?barrier)"
    r"(_(inplace|object|object_list|tensor|into_tensor|single|coalesced|async|many|v|parameters|optimizer_state))?_?"
)
_OF_A_LIBRARY = re.compile(
    rf"(torch\.distributed(\.nn(\.functional)?)?|bagua\.torch_api|horovod\.torch|commlayer\.nn(\.functional)?)\."
    rf"(?P<name>{_COLLECTIVE}|new_group|average_gradients)"
)
_OF_A_COMMUNICATOR = re.compile(_COLLECTIVE, re.IGNORECASE)
_ASKS_IF_DISTRIBUTED = re.compile(r"is_initialized|is_available|is_dist|world_size|distributed\b(?!\.)|ddp|-1")
#: The position of the ``group`` argument in each of torch's calls.
_GROUP_AT = {"barrier": 0, "all_reduce": 2, "broadcast": 2, "all_gather": 2, "reduce": 3, "all_gather_object": 2}


class Reach:
    def __init__(self, survey: Survey) -> None:
        #: Each block's ``if`` statements that end in a return or a continue.
        self._exits: dict[Node, list[cst.If]] = collections.defaultdict(list)
        #: The collective that each call makes, directly or within one of the project's functions.
        self._made: dict[cst.Call, str] = {}
        for source, script in survey.targets.items():
            for branch in source.all(cst.If):
                if isinstance(syntax.statements(branch.body)[-1], cst.Return | cst.Continue):
                    self._exits[source.parent[branch]].append(branch)
            self._made |= {call: name for call in source.all(cst.Call) if (name := _collective(script, call))}
        stack, callers = list(self._made), dict(survey.callers)
        while stack:
            call = stack.pop()
            script, function = survey.targets[survey.project.home[call]], survey.project.scope(call)
            if callers.get(function) and self._always_runs(script, call):
                for caller in callers.pop(function):
                    if caller not in self._made and _is_certain(survey.project, caller):
                        self._made[caller] = self._made[call]
                        stack.append(caller)

    def guarded_collective(self, script: Script) -> Advice:
        calls = (call for call in script.source.all(cst.Call) if call in self._made)
        guards = {call: guard for call in calls if (guard := self._guard(script, call))}
        # The other ranks may make the same call elsewhere in the function, as in the "rank 0 goes first" idiom.
        reached: dict[tuple[Node, str], Kind] = collections.defaultdict(lambda: Kind.NONE)
        for call, (_, ranks) in guards.items():
            reached[_unit(script, call), self._made[call]] |= ranks
        for call, (test, _) in guards.items():
            if reached[_unit(script, call), self._made[call]] != Kind.RANK_TEST:
                yield call, self._message(script, call, test)

    def _message(self, script: Script, call: cst.Call, test: Node) -> str:
        what = self._made[call] if _collective(script, call) else f"{shown(call.func)}, with its {self._made[call]},"
        remedy = "Make the call on every rank."
        if any(map(_of_gradient, syntax.walk(test))):
            remedy = "commlayer.nn.average_gradients allows for missing gradients."
        return f"only some ranks reach {what} past the test {shown(test)}, and they wait for the rest. {remedy}"

    def _guard(self, script: Script, call: Node) -> tuple[Node, Kind] | None:
        """Return the first test that lets only some ranks reach a call, with those ranks."""
        for test, outcome in self._conditions(script, call):
            if ranks := _passing(script, test, outcome):
                return test, ranks
        return None

    def _conditions(self, script: Script, node: Node) -> Iterator[tuple[Node, bool]]:
        """Yield the tests around a node, and the earlier tests that skip it with a return or a continue."""
        source = script.source
        yield from source.conditions(node)
        for block in source.ancestors(node):
            if block is source.scope[node]:
                return
            if isinstance(block, cst.For):  # The loop may iterate only over the parameters that have a gradient.
                lists = [block.iter, *script.values.held_by(block.iter)]
                filters = (each.test for made in lists if isinstance(made, cst.ListComp) for each in made.for_in.ifs)
                yield from ((test, True) for test in filters if _of_gradient(test))
            if isinstance(block, cst.IndentedBlock):
                for branch in self._exits.get(block, ()):
                    if source.order[branch] < source.order[node] and not source.within(node, branch):
                        yield branch.test, False

    def _always_runs(self, script: Script, call: cst.Call) -> bool:
        """Whether a function makes this call whatever its arguments. A test for a distributed run counts as true."""
        if self._guard(script, call):
            return False
        tests = [test for test, _ in self._conditions(script, call)]
        switches = (script.source.variable.get(syntax.negated(test) or test) for test in tests)
        if any(switch and switch.scope is script.source.scope[call] for switch in switches):
            return False
        return all(_ASKS_IF_DISTRIBUTED.search(syntax.code(test)) for test in tests)


def _unit(script: Script, call: cst.Call) -> Node:
    """Return the function that a call is in. ``__enter__`` and ``__exit__`` count as one."""
    scope = script.source.scope[call]
    is_half = isinstance(scope, cst.FunctionDef) and scope.name.value in ("__enter__", "__exit__")
    return script.source.scope[scope] if is_half else scope


def _collective(script: Script, call: cst.Call) -> str | None:
    """Return the name of a collective over all ranks. A subgroup's collective is rightly made by only some."""
    if match := _OF_A_LIBRARY.fullmatch(script.called(call)):
        name = match["name"]
        position = _GROUP_AT.get(name) if match[1] == "torch.distributed" else None
        groups = [syntax.argument(call, "group", position)]
        groups += [syntax.argument(call, keyword) for keyword in ("comm", "process_set")]
        of_some = any(group and not re.search(r"^None$|WORLD$", syntax.code(group)) for group in groups)
        return None if of_some or syntax.argument(call, "use_local_synchronization") else name
    if script.called(call) in (names.DDP, names.OUR_DDP):
        return None if syntax.argument(call, "process_group") or syntax.argument(call, "comm") else "DDP's broadcast"
    if isinstance(call.func, cst.Attribute) and _OF_A_COMMUNICATOR.fullmatch(call.func.attr.value):
        is_ours = script.kind(call.func.value) & (Kind.COMMUNICATOR | Kind.MPI_COMMUNICATOR)
        return call.func.attr.value if is_ours else None
    return None


def _is_certain(project: Project, call: cst.Call) -> bool:
    """Return whether the callee is certain. A method is found by name only, which is safe only on ``self``."""
    on_self = isinstance(call.func, cst.Attribute) and syntax.is_name(call.func.value, "self")
    is_direct = project.callee(call.func) is not None  # A spawn also counts among a function's callers.
    return is_direct and (on_self or project.meaning(call.func) is not None)


def _passing(script: Script, test: Node, outcome: bool) -> Kind:
    """Return the ranks on which a test has this outcome, or `Kind.NONE` if that may be all of them."""
    if (inner := syntax.negated(test)) is not None:
        return _passing(script, inner, not outcome)
    if not isinstance(test, cst.BooleanOperation):
        ranks = _of_gradient(test) or kinds.as_test(script.kind(test))
        return kinds.as_test(Kind.ON_FIRST if ranks == Kind.RANK_TEST else ranks, outcome)
    sides = {side: _passing(script, side, outcome) for side in (test.left, test.right)}
    one_is_enough = isinstance(test.operator, cst.Or) == outcome
    if one_is_enough and not all(
        ranks or _ASKS_IF_DISTRIBUTED.search(syntax.code(side)) for side, ranks in sides.items()
    ):
        return Kind.NONE
    return sides[test.left] or sides[test.right]


def _of_gradient(test: Node) -> Kind:
    """Classify a test of ``p.grad`` against None. ON_FIRST stands for the ranks that have a gradient."""
    match syntax.comparison(test):
        case cst.Attribute(attr=cst.Name(value="grad")), operator, cst.Name(value="None"):
            return Kind.ON_FIRST if isinstance(operator, cst.IsNot | cst.NotEqual) else Kind.ON_OTHERS
    return Kind.NONE
