"""Horovod's import, which becomes ``commlayer.horovod``. The script's calls stay, and what that lacks is reported."""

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
PROVIDED = re.compile(
    r"init|shutdown|is_initialized|(local_|cross_)?(rank|size)|((grouped_)?allreduce|broadcast)(_async)?_?"
    r"|(allgather|alltoall|reducescatter)(_async)?|synchronize|poll|barrier|broadcast_(parameters|optimizer_state)"
    r"|(broadcast|allgather)_object|DistributedOptimizer|Compression|SyncBatchNorm|Average|Sum|Min|Max|Product"
    r"|(mpi|gloo|nccl|ddl|ccl|cuda|rocm)_built"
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
    source = target.source
    for statement in source.all(cst.ImportFrom):
        if not statement.relative and module_name(statement) in _MODULES - {_PACKAGE} | _whole(statement):
            target.edits.replace(statement.module, names.OUR_HOROVOD)  # type: ignore[arg-type]
    for alias in source.all(cst.ImportAlias):
        statement = source.parent[alias]  # type: ignore[assignment]
        is_plain = isinstance(statement, cst.Import)
        dots, name = (0, alias.evaluated_name) if is_plain else source.imported(alias)
        if dots or name.partition(".")[0] != "horovod":
            continue
        if name in _MODULES and is_plain and alias.asname:
            target.edits.replace(alias.name, names.OUR_HOROVOD)
        elif name in _MODULES and is_plain:
            _port_full_names(target, alias)
        elif name in _MODULES and len(statement.names) == 1:  # type: ignore[arg-type]
            bound = alias.evaluated_alias or alias.evaluated_name
            new = syntax.statements(cst.parse_module(f"import {names.OUR_HOROVOD} as {bound}"))[0]
            target.edits.change(statement, lambda old, new=new: new.with_changes(semicolon=old.semicolon))  # type: ignore[misc]
        elif is_plain or name in _MODULES or module_name(statement) not in _MODULES:
            advice = f"Only {_PACKAGE} has a stand-in: write import {names.OUR_HOROVOD} as hvd, and use its names."
            target.edits.note(alias, f"{name} still needs Horovod. {advice}")
            continue
        attempts = (outer for outer in source.ancestors(alias) if isinstance(outer, cst.Try))
        if target.program.inits and any(attempt.handlers for attempt in attempts):
            target.edits.note(statement, "this import no longer fails. Check what is chosen by whether it succeeds.")


def _whole(statement: cst.ImportFrom) -> set[str]:
    """Give the package if an import takes names from it, and none of its modules."""
    taken = () if isinstance(statement.names, cst.ImportStar) else statement.names
    return set() if any(alias.evaluated_name in names.HOROVOD_MODULES for alias in taken) else {_PACKAGE}


def _port_full_names(target: Target, alias: cst.ImportAlias) -> None:
    """After a bare ``import horovod.torch``, each use spells the package out."""
    source, edits = target.source, target.edits
    uses = [source.parent[read] for read in source.variable[alias].reads]
    if any(target.name(use) != _PACKAGE for use in uses):
        edits.note(alias, f"other parts of Horovod are used too. Write import {names.OUR_HOROVOD} as hvd, and use hvd.")
        return
    for node in (alias.name, *uses):
        is_inner = node is not alias.name and target.name(source.parent[node]) in _MODULES
        edits.replace(source.parent[node] if is_inner else node, names.OUR_HOROVOD)


def port_set_up(target: Target) -> None:
    """Port a file that asks Horovod for its ranks only to start torch.distributed. Both would start commlayer."""
    source, edits = target.source, target.edits
    for call in target.calls(names.HOROVOD_INIT):
        conditions = set(source.conditions(call))
        if not any(
            source.scope[start] is source.scope[call] and set(source.conditions(start)) <= conditions
            for start in source.all(cst.Call)
            if (source, start) in target.survey.starts
        ):
            continue
        used = {each.name(use.func) for each in target.program.targets for use in each.calls_into(names.HOROVOD)}
        if used <= _SET_UP and target.statement(call):
            edits.remove(source.parent[call])
            for each in target.program.targets:
                for name, getter in names.HOROVOD_GETTERS.items():
                    for use in each.calls(name):
                        each.edits.replace(use, f"commlayer.{getter}()")
        else:
            edits.note(call, "this starts torch.distributed too. If commlayer.init() runs after it, remove that call.")


def report(target: Target) -> None:
    source = target.source
    uses: list[Node] = [*source.all(cst.Name), *source.all(cst.Attribute), *source.all(cst.ImportAlias)]
    for node in uses:
        owner, _, name = target.name(node).rpartition(".")
        is_module = name in names.HOROVOD_MODULES and not (
            isinstance(node, cst.Attribute) and target.edits.is_kept(node)
        )
        if owner == _PACKAGE and not (PROVIDED.fullmatch(name) or is_module or name.startswith("__")):
            _report_missing(target, node, name)
    for call in target.calls_into(names.HOROVOD):
        sets = syntax.argument(call, "process_set") or syntax.argument(call, "process_sets")
        if sets is not None or (target.name(call.func) == names.HOROVOD_INIT and call.args):
            _report_missing(target, sets or call, "process sets")
    for call in target.calls("importlib.import_module", "__import__"):
        if (syntax.text(syntax.argument(call, "name", 0)) or "").startswith("horovod"):
            advice = f'Name "{names.OUR_HOROVOD}", or start the script with commlayer run --redirect.'
            target.edits.note(call, f"{shown(call)} still needs Horovod. {advice}")


def _report_missing(target: Target, node: Node, name: str) -> None:
    cure = next(
        cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, name.replace(" ", "_"), re.IGNORECASE)
    )
    target.edits.note(node, f"{names.OUR_HOROVOD} has no {name}. {cure}")
