"""Ports a process group's set-up and tear-down, and ``spawn``."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import shown
from commlayer.port.kinds import Kind
from commlayer.port.rules.survey import Target

_INIT_PARAMETERS = ("backend", "init_method", "timeout", "world_size", "rank", "store", "group_name", "pg_options")
_OF_A_LAUNCHER = frozenset({*names.TORCHRUN, *names.ADDRESS, "GROUP_RANK", "NODE_RANK"})


def port(target: Target) -> None:
    edits, program = target.edits, target.program
    for call in target.live(target.calls(names.INIT)):
        _port_init(target, call)
    for call in target.calls(f"{names.DIST}destroy_process_group"):
        if not call.args:
            edits.replace(call, "commlayer.current().close()")
    for call in target.calls(f"{names.DIST}new_group"):
        backend = syntax.argument(call, "backend")
        if syntax.text(backend) == "nccl" or target.kind(backend) & Kind.BACKEND_FLAG:
            edits.drop_arguments(call, [backend])
    for call in target.calls(f"{names.DIST}barrier"):
        edits.drop_arguments(call, [syntax.argument(call, "device_ids")])
    for call in target.calls(*names.SPAWN):
        _port_spawn(target, call)
    for statement, written in target.environ.assignments.items():
        if written.keys() <= _OF_A_LAUNCHER and not program.numbers_itself:
            edits.remove(statement)


def _arguments(call: cst.Call) -> dict[str, cst.BaseExpression]:
    given = dict(zip(_INIT_PARAMETERS, syntax.positional(call), strict=False))
    return given | {arg.keyword.value: arg.value for arg in call.args if arg.keyword}


def _is_configured(target: Target, backend: cst.BaseExpression) -> bool:
    """Whether a backend's name comes from a source that the port cannot turn into the setting, such as a file."""
    values = [value for _, value in target.values.assigned(target.key(backend))] or [backend]
    is_literal = all(syntax.text(arm) for value in values for arm in syntax.arms(value))
    return not (is_literal or target.kind(backend) & Kind.BACKEND_FLAG)


def _port_init(target: Target, call: cst.Call) -> None:
    edits, given = target.edits, _arguments(call)
    if (backend := given.get("backend")) is not None and _is_configured(target, backend):
        edits.note(call, f"{shown(backend)} no longer chooses the backend. Use the backend setting or --backend.")
    kept = ["timeout"]
    if target.program.numbers_itself:
        kept += ["init_method", "world_size", "rank"]
        edits.note(
            call,
            "the script numbers its own ranks, so its rank, world size and address are kept. To use a launcher or "
            "the mpi backend, remove them, and take the rank from commlayer.get_rank().",
        )
    else:
        _follow_launcher(target, call, given)
    if "pg_options" in given or any(arg.star for arg in call.args):
        edits.note(call, "init_process_group's further options are dropped. A timeout is one of commlayer's settings.")
    arguments = ", ".join(f"{name}={syntax.code(value)}" for name, value in given.items() if name in kept)
    edits.replace(call, f"commlayer.init({arguments})")


def _follow_launcher(target: Target, call: cst.Call, given: dict[str, cst.BaseExpression]) -> None:
    """Reassign a rank or size that the script computed from its flags, since the launcher's may differ."""
    source, statement = target.source, target.statement(call)
    for name in ("rank", "world_size"):
        value = given.get(name)
        if statement is None or not isinstance(value, cst.Name | cst.Attribute):
            continue
        later = (
            node
            for each, node in target.live_reads(target.key(value))
            if isinstance(value, cst.Attribute) or (each is target and source.order[node] > source.order[call])
        )
        if all(node in source.parent and source.within(node, call) for node in later):
            continue
        update = f"{syntax.code(value)} = commlayer.get_{name}()"
        if target.kind(value) & Kind.OWN:
            target.edits.add_after(statement, update)
        elif name == "world_size" and isinstance(value, cst.Attribute) and not target.kind(value):
            # The attribute's origin is unknown and it may be read-only, so only give advice.
            target.edits.note(call, f"the launcher now decides the number of ranks. If that may differ, add {update}.")
    if target.kind(given.get("rank")) & Kind.OWN:
        target.edits.note(
            call,
            "ranks now come from the launcher, not from the script's flags. Across hosts, start one process for "
            "each GPU with torchrun, srun or mpiexec.",
        )


def _port_spawn(target: Target, call: cst.Call) -> None:
    edits = target.edits
    if obstacle := target.program.spawn_obstacle:
        edits.note(call, f"spawn stays, since {obstacle}. For the mpi backend, return results from commlayer.spawn.")
        return
    edits.replace(call.func, names.RUN_RANKS)
    options = (("join", 3), ("daemon", 4), ("start_method", 5))
    edits.drop_arguments(call, [syntax.argument(call, *option) for option in options])
