"""Ports DistributedDataParallel and SyncBatchNorm, unless the project depends on torch's own class."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.names import DEVICE, ON_GPU
from commlayer.port.survey import Target


def port(target: Target) -> None:
    if names.SYNC_BATCH_NORM not in target.survey.class_users:
        for node in target.references(names.SYNC_BATCH_NORM):
            target.edits.replace(node, names.OUR_SYNC_BATCH_NORM)
    is_ours = names.DDP not in target.survey.class_users and not target.program.hooks_ddp
    for call in target.calls(names.DDP):
        if is_ours:
            target.edits.replace(call.func, names.OUR_DDP)
        _port_devices(target, call, is_ours=is_ours)


def _port_devices(target: Target, call: cst.Call, *, is_ours: bool) -> None:
    """Port DDP's devices. commlayer's DDP ignores ``device_ids`` on the CPU, but torch's refuses it and needs None."""
    ids, output = syntax.argument(call, "device_ids", 1), syntax.argument(call, "output_device", 2)
    for arm in syntax.arms(ids):
        devices = syntax.elements(arm) or []
        if len(devices) == 1 and target.is_own(devices[0]) and target.kind(devices[0]) & Kind.OWN_GPU:
            target.edits.replace(arm, f"[{DEVICE}]" if is_ours else f"[{DEVICE}] if {ON_GPU} else None")
    if target.is_own(output) and output in syntax.positional(call):
        target.edits.replace(output, "None")
    elif target.is_own(output):
        target.edits.drop_arguments(call, [output])
