"""Reports what still ties a file to one backend, launcher or kind of device."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.rules.devices import runs_on_gpu_only
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

#: What to write for Horovod's, Bagua's and Apex's calls, by their last name.
_INSTEAD = {
    "init|init_process_group": "commlayer.init()",
    "shutdown": "commlayer.current().close()",
    "DistributedOptimizer|DistributedDataParallel": "commlayer.nn.DistributedDataParallel(model)",
    "SyncBatchNorm|convert_syncbn_model": "commlayer.nn.SyncBatchNorm",
    "(get_)?rank": "commlayer.get_rank()",
    "size|get_world_size": "commlayer.get_world_size()",
    "(get_)?local_rank": "commlayer.get_local_rank(), or commlayer.get_device() for a device",
    "(get_)?local_size": "commlayer.get_local_world_size()",
    "broadcast_parameters": "commlayer.nn.broadcast_parameters(model)",
    "broadcast_(object|optimizer_state)": "comm.broadcast_object(obj)",
    "allgather_object": "comm.all_gather_object(obj)",
    "(grouped_)?allreduce.*": 'comm.all_reduce(t, op), which works in place; Horovod\'s default op is "avg"',
    "allgather.*": "comm.all_gather(t)",
    "alltoall.*": "comm.all_to_all(t, splits)",
    "reduce_?scatter.*": "comm.reduce_scatter(t, op)",
    "(broadcast|reduce|gather|scatter|send|recv|barrier)(_inplace|_async|_)*": r"comm.\1",
}
_FINE_WITHOUT_GPU = re.compile(
    r"is_\w+|device(_count)?|manual_seed(_all)?|empty_cache|synchronize|(max_)?memory_(allocated|reserved)|amp|nvtx"
)


def report(target: Target) -> None:
    edits, survey = target.edits, target.survey
    _report_other_libraries(target)
    if survey.is_native(target):
        return
    if not survey.has_set_up:
        for call in target.calls(names.DDP, *names.SET_DEVICE)[:1]:
            edits.note(call, "none of the given files calls init_process_group. Name the whole project's folder.")
        return
    for call in target.live(target.calls(f"{names.DIST}monitored_barrier")):
        edits.note(call, "monitored_barrier runs on gloo only. Write barrier().")
    for node in target.references(names.INIT):
        if isinstance(target.source.parent[node], cst.Arg | cst.Element | cst.DictElement):
            edits.note(node, "init_process_group is passed on, not called. Call commlayer.init() in its place.")
    if target.source in survey.distributed:
        _report_start_behind_flag(target)
        _report_gpu_calls(target)
        _report_wrappers_for_gpu_only(target)
        _report_mpi4py(target)
        _report_backend_tests(target)


def _report_other_libraries(target: Target) -> None:
    """Name each of their functions once in a file."""
    for name, calls in target.project.library_calls(target.source).items():
        if not name.startswith(("horovod.", "bagua.", "apex.parallel.")) or not (live := target.live(calls)):
            continue
        matches = ((re.fullmatch(pattern, name.rpartition(".")[2]), ours) for pattern, ours in _INSTEAD.items())
        instead = next((match.expand(ours) for match, ours in matches if match), None)
        if instead is not None:
            more = (
                f", here and in {len(live) - 1} more places"
                if len(live) > 2
                else ", here and once more" * (len(live) - 1)
            )
            library = name.partition(".")[0].title()
            target.edits.note(live[0], f"{syntax.code(live[0].func)} needs {library}{more}. Write {instead}.")
    for call in target.source.all(cst.Call):
        if syntax.method(call) == "with_bagua":
            target.edits.note(call, "with_bagua needs Bagua. Write commlayer.nn.DistributedDataParallel(model).")


def _report_start_behind_flag(target: Target) -> None:
    if len(target.program.inits) != 1:
        return
    for call in target.calls(names.INIT):
        for test, _ in target.source.conditions(call):
            if not target.edits.is_gone(test) and any(target.kind(node) == Kind.OWN for node in syntax.walk(test)):
                target.edits.note(test, "a flag decides whether the ranks connect. Pass it, or each will train alone.")


def _report_gpu_calls(target: Target) -> None:
    """Name each of torch.cuda's functions once in a file."""
    first: dict[str, Node] = {}
    for node in target.source.all(cst.Attribute):
        owner, _, name = target.name(node).rpartition(".")
        is_asserted = name == "is_available" and any(isinstance(n, cst.Assert) for n in target.source.ancestors(node))
        needs_gpu = owner == "torch.cuda" and (is_asserted or not _FINE_WITHOUT_GPU.fullmatch(name))
        if needs_gpu and not target.edits.is_gone(node) and not runs_on_gpu_only(target, node):
            first.setdefault(name, node)
    for name, use in first.items():
        advice = 'To run on the CPU too, test commlayer.get_device().type == "cuda".'
        target.edits.note(use, f"torch.cuda.{name} needs a GPU here. {advice}")


def _report_wrappers_for_gpu_only(target: Target) -> None:
    """The script may never have had several CPU ranks. Now it can, and they would train apart."""
    shared: dict[Node, tuple[cst.Call, set[tuple[Node, bool]]]] = {}
    for call in target.calls(names.DDP):
        tests: set[tuple[Node, bool]] = {
            each for each in target.source.conditions(call) if target.values.asks_for_gpu(target.source, each[0])
        }
        first, common = shared.setdefault(target.source.scope[call], (call, tests))
        shared[target.source.scope[call]] = first, common & tests
    for call, common in shared.values():
        if common:
            target.edits.note(
                call, "the model is wrapped only where there is a GPU, so CPU ranks would train apart. Wrap it always."
            )


def _report_mpi4py(target: Target) -> None:
    for call in target.live(target.source.all(cst.Call)):
        if isinstance(call.func, cst.Attribute) and target.kind(call.func.value) & Kind.MPI_COMMUNICATOR:
            advice = "under any other launcher it sees a world of one. The porting guide's table gives comm's call."
            target.edits.note(call, f"{syntax.code(call.func)} needs mpiexec: {advice}")


def _report_backend_tests(target: Target) -> None:
    for node in target.source.all(cst.Comparison):
        left = node.left
        asks_torch = isinstance(left, cst.Call) and target.name(left.func) == f"{names.DIST}get_backend"
        asks_flag = target.program.backend_is_flag and target.kind(left) & Kind.BACKEND_FLAG
        if (asks_torch or asks_flag) and not target.edits.is_gone(node):
            target.edits.note(node, "this need not be the backend that runs. commlayer.current().backend names that.")
