"""Reports what still needs another library of collectives, or a framework that connects the ranks."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import REDIRECT, Advice
from commlayer.port.kinds import Kind
from commlayer.port.survey import Target

#: Calls with which another library starts torch.distributed itself.
_FRAMEWORK = re.compile(
    r"deepspeed\.(initialize|init_distributed)|accelerate\.(Accelerator|PartialState)|.*lightning.*\.(Trainer|Fabric)"
    r"|transformers\.\w*Trainer|ignite\.distributed\.(Parallel|initialize)"
)
_BY_HAND = "The porting guide's table gives the matching calls."
#: The packages that a finished port does not import, each with its cure.
_PACKAGES = {
    "bagua": f"Replace its uses by hand. {_BY_HAND}",
    "horovod": f"Only horovod.torch has a stand-in: write import {names.OUR_HOROVOD} as hvd, and use its names.",
}


def report(target: Target) -> Advice:
    source, survey = target.source, target.survey
    for node, module in target.imports():
        package = module.partition(".")[0].removesuffix("_core")
        if package in _PACKAGES:
            yield node, f"{module} still needs {package.title()}. {_PACKAGES[package]}"
    for name, calls in target.calls_by_name.items():
        if _FRAMEWORK.fullmatch(name):
            yield calls[0], f"{syntax.code(calls[0].func)} connects the ranks itself, and stays. {REDIRECT}"
        elif name.startswith("apex.parallel."):
            ours = names.OUR_DDP if name.endswith("Parallel") else names.OUR_SYNC_BATCH_NORM
            yield calls[0], f"{syntax.code(calls[0].func)} needs Apex. Write {ours}."
    for call in target.method_calls("with_bagua"):
        yield call, f"with_bagua needs Bagua. Write {names.OUR_DDP}(model)."
    if source in survey.on_horovod or source in survey.distributed:
        for node in source.all(cst.Attribute):
            if target.kind(node.value) & Kind.MPI_COMMUNICATOR:
                yield node, f"{syntax.code(node)} needs mpiexec. {_BY_HAND}"
