"""Checks for a rank, local rank or GPU index that is used in place of another."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.script import Script
from commlayer.port.survey import Target
from commlayer.port.syntax import Node
from commlayer.port.values import Values


def _devices(script: Script) -> list[Node]:
    wrapped = script.wrapped_devices(names.DDP, names.BAGUA_DDP, names.OUR_DDP)
    masks = (written[names.VISIBLE] for written in script.environ_writes.values() if names.VISIBLE in written)
    return [*script.device_arguments(), *script.device_constructions().values(), *wrapped, *masks]


def local_rank_flag(script: Script) -> Advice:
    values = script.values
    for flag in script.flags:
        if not flag.is_local_rank or script.kind(flag.option("default")) & Kind.LOCAL_RANK:
            continue
        key = values.attribute(flag.call, flag.dest)
        is_read = not all(_is_fallback(values, node) for node in values.reads(key))
        is_replaced = _asks_launcher(values, values.assigned(key))
        if (is_read and not is_replaced) or syntax.is_name(flag.option("required"), "True"):
            cause = f"{flag.spelling} is read, but only torch.distributed.launch passes it"
            cure = "Use commlayer.get_device() and commlayer.get_local_rank()."
            yield flag.call, f"{cause}: under Bagua's launcher or torchrun every rank takes the same GPU. {cure}"


def _asks_launcher(values: Values, expressions: list[Node]) -> bool:
    """Whether a value comes from the launcher, and not only from the flag, following assignments."""

    def sources(node: Node) -> list[Node]:
        return [*syntax.children(node), *(values.held_by(node) if values.of(node) & Kind.LOCAL_RANK else ())]

    return any(_is_launchers(values, node) for node in syntax.reachable(expressions, sources))


def _is_launchers(values: Values, node: Node) -> bool:
    kind = values.of(node)
    if kind & (Kind.RANK | Kind.INDEX):
        return True
    if not kind & Kind.LOCAL_RANK:
        return False
    if isinstance(node, cst.Attribute):
        return bool(values.of(node.value) & Kind.COMMUNICATOR)
    is_call = isinstance(node, cst.Call) and values.project.called(node) not in ("int", "getattr")
    return is_call or values.environ.read(node) is not None


def _is_fallback(values: Values, node: Node) -> bool:
    """Whether the flag is only a fallback, as in ``os.environ.get("LOCAL_RANK", args.local_rank)``."""
    source = values.project.home[node]
    tested = any(values.environ.asks_for(test, present=not outcome) for test, outcome in source.conditions(node))
    return tested or any(map(values.environ.read, source.ancestors(node)))


def rank_as_device(script: Script) -> Advice:
    for node in _devices(script):
        kind = script.kind(node)
        if kind & Kind.BY_RANK == Kind.RANK or (kind & Kind.SHIFTED_RANK and not kind & Kind.ANY_RANK):
            cause = f"{shown(node)} follows the rank in the whole job, and on a second host there is no such GPU"
            yield node, f"{cause}. Use {names.DEVICE}."


def gpu_as_sampler_rank(script: Target) -> Advice:
    local = Kind.LOCAL_RANK | Kind.GPU | Kind.DEVICE
    if script.program.spans_hosts:
        local |= Kind.INDEX
    for call in script.source.all(cst.Call):
        if not _makes_sampler(script, call) or script.kind(syntax.argument(call, "num_replicas", 1)) == Kind.GPU_COUNT:
            # A sampler with one replica for each local GPU divides a host's own data, so the local rank is right.
            continue
        rank = syntax.argument(call, "rank", 2)
        if rank is not None and script.kind(rank) & local and not script.kind(rank) & (Kind.RANK | Kind.JOINED_AS):
            cause = f"{shown(rank)} is a GPU index or local rank, so some samples are used twice and others never"
            yield rank, f"{cause}. Leave rank= out, and the sampler takes the right one."


def _makes_sampler(script: Script, call: cst.Call) -> bool:
    meaning = script.project.meaning(call.func)
    if isinstance(meaning, cst.ClassDef):
        return any(script.name(base.value) == names.SAMPLER for base in meaning.bases)
    return meaning == names.SAMPLER


def context_as_device(script: Script) -> Advice:
    source, calls = script.source, script.calls("torch.cuda.device")
    used = set(_devices(script) if calls else ())
    for call in calls:
        node: Node = call
        while isinstance(parent := source.parent[node], cst.IfExp):
            node = parent
        key = script.values.key(parent.targets[0].target) if isinstance(parent, cst.Assign) else None
        users = {read: script.project.home[read].parent[read] for read in script.values.reads(key)}
        entered = any(isinstance(user, cst.WithItem) for user in users.values())
        passed_on = any(read in used or isinstance(user, cst.Arg) for read, user in users.items())
        if node in used or isinstance(parent, cst.Expr) or (passed_on and not entered):
            yield call, f"torch.cuda.device(...) is a context manager, not a device. Use {names.DEVICE}."
