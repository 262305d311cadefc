"""Reports the uses of Horovod that ``commlayer.horovod`` does not serve."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice
from commlayer.port.survey import Target

#: The names that work in commlayer.horovod.
_PROVIDED = re.compile(
    r"init|shutdown|is_initialized|(local_|cross_)?(rank|size)|((grouped_)?allreduce|broadcast)(_async)?_?"
    r"|(allgather|alltoall|reducescatter)(_async)?|synchronize|poll|barrier|broadcast_(parameters|optimizer_state)"
    r"|(broadcast|allgather)_object|DistributedOptimizer|Compression|SyncBatchNorm|Average|Sum|Min|Max|Product"
    r"|(mpi|gloo|nccl|ddl|ccl|cuda|rocm)_built|sparse_allreduce_async|HorovodInternalError"
    r"|(mpi|gloo)_enabled|mpi_threads_supported|__\w+"
)
_CURES = {
    "Adasum": "Use op=hvd.Average, and scale the learning rate by the number of ranks.",
    "join": "Give every rank the same number of batches, and call hvd.barrier() where ranks only have to wait.",
    ".*process_?set.*": "Make a group with commlayer.current().split(color), and call its collectives.",
    "elastic": "Save checkpoints, and start the job again from the last one.",
    ".*": "Remove this use, or write it with the calls in the porting guide's table.",
}


def report(target: Target) -> Advice:
    source = target.source
    for node in source.all_of(cst.Name, cst.Attribute, cst.ImportAlias):
        owner, dot, name = target.name(node).rpartition(".")
        if owner + dot == names.HOROVOD and not _PROVIDED.fullmatch(name):
            yield node, _missing(name)
    for call in target.calls_into(names.HOROVOD):
        sets = syntax.argument(call, "process_set") or syntax.argument(call, "process_sets")
        if sets is not None or (target.called(call) == names.HOROVOD_INIT and call.args):
            yield sets or call, _missing("process_set")
    for call in target.calls(names.HOROVOD_INIT):
        scope, tests = source.scope[call], set(source.conditions(call))
        later = (each for each in target.survey.starts.get(source, ()) if source.order[each] > source.order[call])
        if any(source.scope[each] is scope and set(source.conditions(each)) <= tests for each in later):
            yield call, "this starts commlayer, so a later commlayer.init() raises. Move that call above it."
    for node, module in target.imports():
        if module.startswith(names.OUR_HOROVOD) and source.is_tried(node) and target.program.inits:
            yield node, "this import no longer fails. Check what is chosen by whether it succeeds, and remove the try."


def _missing(name: str) -> str:
    cure = next(cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    return f"{names.OUR_HOROVOD} has no {name}. {cure}"
