"""Reports what still ties a file to one library, backend or launcher."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.rules.survey import Target

#: What to write for Bagua's and Apex's calls, by their last name.
_INSTEAD = {
    "init_process_group": "commlayer.init()",
    "DistributedDataParallel": "commlayer.nn.DistributedDataParallel(model)",
    "SyncBatchNorm|convert_syncbn_model": "commlayer.nn.SyncBatchNorm",
    "get_(rank|world_size)": r"commlayer.get_\1()",
    "get_local_rank": "commlayer.get_local_rank(), or commlayer.get_device() for a device",
    "get_local_size": "commlayer.get_local_world_size()",
    "broadcast_object": "comm.broadcast_object(obj)",
    "allreduce.*": "comm.all_reduce(t, op), which works in place",
    "allgather.*": "comm.all_gather(t)",
    "alltoall.*": "comm.all_to_all(t, splits)",
    "reduce_?scatter.*": "comm.reduce_scatter(t, op)",
    "(broadcast|reduce|gather|scatter|send|recv|barrier)(_inplace|_async|_)*": r"comm.\1",
}
#: Calls with which another library starts torch.distributed itself.
_FRAMEWORK = re.compile(
    r"deepspeed\.(initialize|init_distributed)|accelerate\.(Accelerator|PartialState)|.*lightning.*\.(Trainer|Fabric)"
    r"|transformers\.\w*Trainer|ignite\.distributed\.(Parallel|initialize)"
)
_REDIRECT = "To change its backend without a port, start it with commlayer run --redirect."


def report(target: Target) -> None:
    edits, survey = target.edits, target.survey
    _report_other_libraries(target)
    for node in target.references(names.INIT):
        parent = target.source.parent[node]
        if obstacle := survey.obstacles.get((target.source, parent)):
            edits.note(node, f"init_process_group and its program stay as they are, since {obstacle}. {_REDIRECT}")
        elif isinstance(parent, cst.Arg | cst.Element | cst.DictElement):
            edits.note(node, f"init_process_group is passed on, not called. Call commlayer.init(). {_REDIRECT}")
    if target.source in survey.on_horovod or target.source in survey.distributed:
        _report_mpi4py(target)
    if target.source in survey.distributed:
        _report_backend_tests(target)
        for call in target.live(target.calls(f"{names.DIST}monitored_barrier")):
            edits.note(call, "monitored_barrier runs on gloo only. Write barrier().")
    elif target.source not in survey.held and target.source not in survey.on_horovod:
        for call in target.calls(names.DDP, f"{names.DIST}destroy_process_group")[:1]:
            edits.note(
                call,
                "this file stays as it is, since its program is not seen to call init_process_group. Name the whole "
                f"project's folder. {_REDIRECT}",
            )


def _report_other_libraries(target: Target) -> None:
    """Report the first call of each of Bagua's, Apex's or a framework's functions in a file."""
    for name, calls in target.project.library_calls(target.source).items():
        library, function = name.partition(".")[0], syntax.code(calls[0].func)
        if _FRAMEWORK.fullmatch(name):
            target.edits.note(calls[0], f"{function} connects the ranks itself, and stays. {_REDIRECT}")
        elif name.startswith(("bagua.", "apex.parallel.")):
            matches = ((re.fullmatch(pattern, name.rpartition(".")[2]), ours) for pattern, ours in _INSTEAD.items())
            more = f", here and in {len(calls) - 1} more" * (len(calls) > 1)
            if instead := next((match.expand(ours) for match, ours in matches if match), None):
                target.edits.note(calls[0], f"{function} needs {library.title()}{more}. Write {instead}.")
    for call in target.source.all(cst.Call):
        if syntax.method(call) == "with_bagua":
            target.edits.note(call, "with_bagua needs Bagua. Write commlayer.nn.DistributedDataParallel(model).")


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
