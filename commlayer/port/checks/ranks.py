"""Checks for a rank, local rank or GPU index that is used in place of another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.finding import Finding, found, shown
from commlayer.port.kinds import Kind
from commlayer.port.script import Script
from commlayer.port.source import Source
from commlayer.port.syntax import Node


def check(scripts: Sequence[Script]) -> Iterator[Finding]:
    # Programs that compute a global rank to join with. In these, spawn's index is only the local rank.
    several_hosts = {
        script.project.program[script.source][0]
        for script in scripts
        for call in script.calls(names.INIT, names.OUR_INIT)
        if script.kind(syntax.argument(call, "rank", 4)) & Kind.RANK
    }
    for script in scripts:
        devices = _devices(script)
        yield from _local_rank_flag(script)
        yield from _rank_as_device(script, devices)
        yield from _gpu_as_sampler_rank(script, several_hosts)
        yield from _context_as_device(script, devices)


def _devices(script: Script) -> list[Node]:
    project, source = script.project, script.source
    devices: list[Node] = list(placements.device_arguments(project, source))
    devices += [index for _, index in placements.device_constructions(project, source)]
    for call in script.calls(names.DDP, names.BAGUA_DDP, names.OUR_DDP):
        devices += placements.wrapped_devices(call)
    devices += [written[names.VISIBLE] for written in script.environ.assignments.values() if names.VISIBLE in written]
    return devices


def _local_rank_flag(script: Script) -> Iterator[Finding]:
    values = script.values
    for flag in script.flags:
        key = values.attribute(script.source, flag.dest)
        if not flag.is_local_rank or script.kind(flag.option("default")) & Kind.LOCAL_RANK:
            continue
        reads = [(source, node) for source, node in values.reads(key) if not _is_fallback(script, source, node)]
        replaced = any(_asks_launcher(script, source, value) for source, value in values.assigned(key))
        if (reads and not replaced) or syntax.is_name(flag.option("required"), "True"):
            yield found(
                script.source,
                flag.call,
                "CL101",
                f"{flag.spelling} is read, but only torch.distributed.launch passes it: under Bagua's launcher or "
                "torchrun every rank takes the same GPU. Use commlayer.get_device() and commlayer.get_local_rank().",
            )


def _asks_launcher(script: Script, source: Source, value: Node) -> bool:
    """Return whether a value comes from the launcher, and not only from the flag, following assignments."""
    seen, stack = set(), [(source, value)]
    while stack:
        source, value = stack.pop()
        for node in syntax.walk(value):
            kind = script.values.of(source, node)
            if kind & (Kind.INDEX | Kind.RANK) or (kind & Kind.LOCAL_RANK and _is_launchers(script, source, node)):
                return True
            if kind & Kind.LOCAL_RANK and (key := script.values.key(source, node)) and key not in seen:
                seen.add(key)
                stack += script.values.assigned(key)
    return False


def _is_launchers(script: Script, source: Source, node: Node) -> bool:
    if isinstance(node, cst.Attribute):
        return bool(script.values.of(source, node.value) & Kind.COMMUNICATOR)
    is_call = isinstance(node, cst.Call) and script.project.name(source, node.func) not in ("int", "getattr")
    return is_call or script.values.environ[source].read(node) is not None


def _is_fallback(script: Script, source: Source, node: Node) -> bool:
    """Return whether the flag is only a fallback, as in ``os.environ.get("LOCAL_RANK", args.local_rank)``."""
    environ = script.values.environ[source]
    tested = any(environ.asks_for(test, present=not outcome) for test, outcome in source.conditions(node))
    return tested or any(outer in environ.reads for outer in source.ancestors(node))


def _rank_as_device(script: Script, devices: list[Node]) -> Iterator[Finding]:
    for node in devices:
        kind = script.kind(node)
        if kind & Kind.BY_RANK == Kind.RANK or (kind & Kind.SHIFTED_RANK and not kind & Kind.ANY_RANK):
            yield found(
                script.source,
                node,
                "CL105",
                f"{shown(node)} follows the rank in the whole job, and on a second host there is no such GPU. "
                "Use commlayer.get_device().",
            )


def _gpu_as_sampler_rank(script: Script, several_hosts: set[Source]) -> Iterator[Finding]:
    local = Kind.LOCAL_RANK | Kind.GPU | Kind.DEVICE
    if script.project.program[script.source][0] in several_hosts:
        local |= Kind.INDEX
    for call in script.source.all(cst.Call):
        if not _makes_sampler(script, call) or script.kind(syntax.argument(call, "num_replicas", 1)) == Kind.GPU_COUNT:
            # A sampler with one replica for each local GPU divides a host's own data, so the local rank is right.
            continue
        rank = syntax.argument(call, "rank", 2)
        if rank is not None and script.kind(rank) & local and not script.kind(rank) & (Kind.RANK | Kind.JOINED_AS):
            yield found(
                script.source,
                rank,
                "CL106",
                f"{shown(rank)} is a GPU index or local rank, so some samples are used twice and others never. "
                "Leave rank= out, and the sampler takes the right one.",
            )


def _makes_sampler(script: Script, call: cst.Call) -> bool:
    meaning = script.project.meaning(script.source, call.func)
    if not isinstance(meaning, cst.ClassDef):
        return meaning == names.SAMPLER
    return any(script.project.name(script.project.home[meaning], base.value) == names.SAMPLER for base in meaning.bases)


def _context_as_device(script: Script, devices: list[Node]) -> Iterator[Finding]:
    source, used = script.source, set(devices)
    for call in script.calls("torch.cuda.device"):
        node: Node = call
        while isinstance(source.parent[node], cst.IfExp):
            node = source.parent[node]
        parent = source.parent[node]
        key = script.key(parent.targets[0].target) if isinstance(parent, cst.Assign) else None
        reads = [] if key is None else script.values.reads(key)
        entered = any(isinstance(other.parent[read], cst.WithItem) for other, read in reads)
        passed_on = any(read in used or isinstance(other.parent[read], cst.Arg) for other, read in reads)
        if node in used or isinstance(parent, cst.Expr) or (passed_on and not entered):
            yield found(
                source,
                call,
                "CL107",
                "torch.cuda.device(...) is a context manager, not a device. Use commlayer.get_device().",
            )
