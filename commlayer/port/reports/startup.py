"""Reports what still ties a program's set-up to one backend or launcher."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import REDIRECT, Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.survey import Target

_NOT_ALWAYS_SET = "not every launcher sets {}. init() needs none of this: remove it, or give a default."


def report(target: Target) -> Advice:
    survey, source = target.survey, target.source
    for node in target.references(names.INIT):
        parent = source.parent[node]
        if obstacle := survey.obstacles.get(parent):
            yield node, f"init_process_group and its program stay as they are, since {obstacle}. {REDIRECT}"
        elif isinstance(parent, cst.Arg | cst.Element | cst.DictElement):
            yield node, f"init_process_group is passed on, not called. Call commlayer.init(). {REDIRECT}"
        elif isinstance(parent, cst.Call) and source in survey.held:
            yield node, "init_process_group stays, since its file also runs with a set-up that cannot be ported."
    if source in survey.distributed or source in survey.on_horovod:
        yield from _variables(target)
    if source in survey.ported:
        yield from _arguments(target)
        yield from _settings(target)
        yield from _launcher_tests(target)
    if source in survey.unconnected:
        for call in target.calls(names.DDP, f"{names.DIST}destroy_process_group")[:1]:
            cure = f"Name the whole project's folder. {REDIRECT}"
            yield call, f"this file stays as it is, since its program is not seen to call init_process_group. {cure}"


def _arguments(target: Target) -> Advice:
    for call in target.calls(names.OUR_INIT):
        if backend := syntax.argument(call, "backend", 0):
            cure = "To follow the backend setting and --backend, remove this argument."
            yield call, f"{shown(backend)} still chooses the backend. {cure}"
        if target.program.numbers_itself or syntax.argument(call, "world_size"):
            cure = "To follow a launcher, give init() neither, and use commlayer.get_rank() and get_world_size()."
            yield call, f"the script numbers its own ranks, so its rank and world size still count. {cure}"
        if any(arg.star for arg in call.args):
            cure = "Check that they hold no more than init_method, rank, world_size and timeout."
            yield call, f"commlayer.init() gets options that do not show here. {cure}"
    for call in target.calls(*names.SPAWN):
        obstacle = target.program.spawn_obstacle or "its index is not seen to be the rank"
        yield call, f"spawn stays, since {obstacle}. For the mpi backend, return results from commlayer.spawn."


def _settings(target: Target) -> Advice:
    for statement, written in target.environ_writes.items():
        is_first = target.source.scope[statement] is target.source.module and syntax.text(written.get(names.VISIBLE))
        if names.VISIBLE in written and not is_first:
            cure = "Set it before the script starts, or use the devices setting."
            yield statement, f"{names.VISIBLE} has no effect once commlayer has looked for GPUs. {cure}"
    for node in target.source.all(cst.Comparison):
        asks_torch = target.called(node.left) == f"{names.DIST}get_backend"
        if asks_torch or (target.program.backend_is_flag and target.kind(node.left) & Kind.BACKEND_FLAG):
            cure = "commlayer.current().backend names that, and commlayer.get_device().type tells the GPU from the CPU."
            yield node, f"this need not be the backend that runs. {cure}"
    for call in target.calls(f"{names.DIST}monitored_barrier"):
        yield call, "monitored_barrier runs on gloo only. Write barrier()."


def _launcher_tests(target: Target) -> Advice:
    """Yield each test for one launcher that guards the set-up or a rank, if no other branch serves the others."""
    source = target.source
    served = {source.scope[call] for call in target.calls(names.IS_LAUNCHED)}
    calls = (*target.calls_into("commlayer.get_"), *target.survey.starts.get(source, ()))
    tests = {test for call in calls if source.scope[call] not in served for test in source.conditions(call)}
    for test, outcome in tests:
        if (test, not outcome) not in tests and (variables := target.environ.asks_for(test, present=outcome)):
            cure = "Test commlayer.is_launched() instead, or under any other each rank may train alone."
            yield test, f"this branch runs only under the launcher that sets {min(variables)}. {cure}"


def _variables(target: Target) -> Advice:
    source = target.source
    for node, read in target.environ_reads.items():
        if not read.optional and (names.FOREIGN.fullmatch(read.variable) or read.variable in names.ADDRESS):
            tests = (syntax.code(test) for test, _ in source.conditions(node))
            if not any(map(names.FOREIGN.search, tests)):
                yield node, _NOT_ALWAYS_SET.format(read.variable)
    for string in source.all(cst.SimpleString):
        variable, parent = syntax.text(string) or "", source.parent[string]
        if variable in names.ADDRESS and isinstance(branch := source.parent[parent], cst.If | cst.Assert):
            if any(isinstance(node, cst.Raise | cst.Assert) for node in syntax.walk(branch)):
                yield string, _NOT_ALWAYS_SET.format(variable)
        elif variable in names.GETTER_FOR and not isinstance(parent, cst.Comparison):
            cure = f"Use commlayer.{names.GETTER_FOR[variable]}() in its place."
            if not any(outer in target.environ_writes for outer in source.ancestors(string)):
                yield string, f"{variable} is one launcher's only. {cure}"
