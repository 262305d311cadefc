"""Reports each DistributedDataParallel and SyncBatchNorm that stays torch's."""

from __future__ import annotations

from commlayer.port import names
from commlayer.port.finding import Advice
from commlayer.port.survey import Target

_PLAIN_DDP = "DDP stays torch's, and uses neither the algorithm setting nor a backend's own engine, such as Bagua's"


def report(target: Target) -> Advice:
    if target.source not in target.survey.distributed:
        return
    users, home = target.survey.class_users, target.project.home
    if user := users.get(names.SYNC_BATCH_NORM):
        cause = f"SyncBatchNorm stays torch's, which needs a GPU, since {home[user].path} may test for that class"
        for node in target.references(names.SYNC_BATCH_NORM):
            yield node, f"{cause}. For the CPU, make the layers with {names.OUR_SYNC_BATCH_NORM}, and test for both."
    calls = target.calls(names.DDP)
    if user := users.get(names.DDP):
        cure = f"Write {names.OUR_DDP}, and test types with isinstance."
        for node in [*calls, user] if home[user] is target.source else calls:
            yield node, f"{_PLAIN_DDP}, since {home[user].path} compares that class or passes it on. {cure}"
    elif target.program.hooks_ddp:
        cure = f"To use them, remove that call and write {names.OUR_DDP}."
        for call in calls:
            yield call, f"{_PLAIN_DDP}, since the program has a comm hook or join(). {cure}"
