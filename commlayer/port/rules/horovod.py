"""Ports Horovod's import to ``commlayer.horovod``. The script's calls stay, and unsupported ones are reported."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import shown
from commlayer.port.rules.survey import Target
from commlayer.port.source import module_name
from commlayer.port.syntax import Node

_PACKAGE = names.HOROVOD.rstrip(".")
_MODULES = frozenset({_PACKAGE, *(names.HOROVOD + module for module in names.HOROVOD_MODULES)})
_SET_UP = frozenset({names.HOROVOD_INIT, *names.HOROVOD_GETTERS})
#: The names that work in commlayer.horovod.
_PROVIDED = re.compile(
    r"init|shutdown|is_initialized|(local_|cross_)?(rank|size)|((grouped_)?allreduce|broadcast)(_async)?_?"
    r"|(allgather|alltoall|reducescatter)(_async)?|synchronize|poll|barrier|broadcast_(parameters|optimizer_state)"
    r"|(broadcast|allgather)_object|DistributedOptimizer|Compression|SyncBatchNorm|Average|Sum|Min|Max|Product"
    r"|(mpi|gloo|nccl|ddl|ccl|cuda|rocm)_built|sparse_allreduce_async|HorovodInternalError"
    r"|(mpi|gloo)_enabled|mpi_threads_supported"
)
_CURES = {
    "Adasum": "Use op=hvd.Average, and scale the learning rate by the number of ranks.",
    "join": "Give every rank the same number of batches, and call hvd.barrier() where ranks only have to wait.",
    ".*process_?set.*": "Make a group with commlayer.current().split(color), and call its collectives.",
    "elastic": "Save checkpoints, and start the job again from the last one.",
    "mpi_threads_supported": "Take it as False.",
    ".*": "Remove this use, or write it with the calls in the porting guide's table.",
}


def port_imports(target: Target) -> None:
    for alias in target.source.all(cst.ImportAlias):
        statement = target.source.parent[alias]
        dots, name = (
            target.source.imported(alias) if isinstance(statement, cst.ImportFrom) else (0, alias.evaluated_name)
        )
        if dots or name.partition(".")[0] != "horovod":
            continue
        attempts = (outer for outer in target.source.ancestors(alias) if isinstance(outer, cst.Try))
        if not _port_alias(target, alias, name):
            advice = f"Only {_PACKAGE} has a stand-in: write import {names.OUR_HOROVOD} as hvd, and use its names."
            target.edits.note(alias, f"{name} still needs Horovod. {advice}")
        elif target.program.inits and any(attempt.handlers for attempt in attempts):
            target.edits.note(statement, "this import no longer fails. Check what is chosen by whether it succeeds.")
    for statement in target.source.all(cst.ImportFrom):
        if statement.module is not None and _takes_names(statement):
            target.edits.replace(statement.module, names.OUR_HOROVOD)


def _takes_names(statement: cst.ImportFrom) -> bool:
    """Whether an import takes only functions and classes from ``horovod.torch``, and none of its modules."""
    taken = () if isinstance(statement.names, cst.ImportStar) else [alias.evaluated_name for alias in statement.names]
    return (
        not statement.relative and module_name(statement) in _MODULES and set(taken).isdisjoint(names.HOROVOD_MODULES)
    )


def _port_alias(target: Target, alias: cst.ImportAlias, name: str) -> bool:
    """Port an import of the package or one of its modules. Return whether the name no longer needs Horovod."""
    statement = target.source.parent[alias]
    if name not in _MODULES:
        return isinstance(statement, cst.ImportFrom) and _takes_names(statement)
    if isinstance(statement, cst.Import) and alias.asname is None:
        return _port_full_names(target, alias)
    if isinstance(statement, cst.Import):
        target.edits.replace(alias.name, names.OUR_HOROVOD)
        return True
    if sum(isinstance(child, cst.ImportAlias) for child in syntax.children(statement)) > 1:
        return False
    code = f"import {names.OUR_HOROVOD} as {alias.evaluated_alias or alias.evaluated_name}"
    new = syntax.statements(cst.parse_module(code))[0]
    target.edits.change(statement, lambda old: new.with_changes(semicolon=old.semicolon))
    return True


def _port_full_names(target: Target, alias: cst.ImportAlias) -> bool:
    """Port a bare ``import horovod.torch``, after which every use spells out the package's name."""
    uses = [target.source.parent[read] for read in target.source.variable[alias].reads]
    if any(target.name(use) != _PACKAGE for use in uses):
        return False
    for node in (alias.name, *uses):
        target.edits.replace(node, names.OUR_HOROVOD)
    return True


def port_set_up(target: Target) -> None:
    """Port a file that uses Horovod only to get ranks for torch.distributed. Otherwise both would start commlayer."""
    source, edits = target.source, target.edits
    for call in target.calls(names.HOROVOD_INIT):
        scope, tests = source.scope[call], set(source.conditions(call))
        starts = (each for home, each in target.survey.starts if home is source)
        if not any(source.scope[each] is scope and set(source.conditions(each)) <= tests for each in starts):
            continue
        used = {each.name(use.func) for each in target.program.targets for use in each.calls_into(names.HOROVOD)}
        if used <= _SET_UP and target.statement(call):
            edits.remove(source.parent[call])
            for each in target.program.targets:
                for name, getter in names.HOROVOD_GETTERS.items():
                    for use in each.calls(name):
                        each.edits.replace(use, f"commlayer.{getter}()")
        else:
            edits.note(call, "this starts commlayer, so a later commlayer.init() raises. Move that call above it.")


def report(target: Target) -> None:
    source = target.source
    uses: list[Node] = [*source.all(cst.Name), *source.all(cst.Attribute), *source.all(cst.ImportAlias)]
    for node in uses:
        owner, _, name = target.name(node).rpartition(".")
        is_ported_module = name in names.HOROVOD_MODULES and not isinstance(node, cst.Attribute)
        if owner == _PACKAGE and not (_PROVIDED.fullmatch(name) or is_ported_module or name.startswith("__")):
            _report_missing(target, node, name)
    for call in target.calls_into(names.HOROVOD):
        sets = syntax.argument(call, "process_set") or syntax.argument(call, "process_sets")
        if sets is not None or (target.name(call.func) == names.HOROVOD_INIT and call.args):
            _report_missing(target, sets or call, "process_set")
    for call in target.calls("importlib.import_module", "__import__"):
        if (syntax.text(syntax.argument(call, "name", 0)) or "").startswith("horovod"):
            advice = f'Name "{names.OUR_HOROVOD}", or start the script with commlayer run --redirect.'
            target.edits.note(call, f"{shown(call)} still needs Horovod. {advice}")


def _report_missing(target: Target, node: Node, name: str) -> None:
    cure = next(cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    target.edits.note(node, f"{names.OUR_HOROVOD} has no {name}. {cure}")
