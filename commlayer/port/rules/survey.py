"""What has to be known about a whole program before any of its files is changed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.edits import Edits
from commlayer.port.kinds import Kind
from commlayer.port.project import reachable
from commlayer.port.script import Script
from commlayer.port.source import Source
from commlayer.port.syntax import Node
from commlayer.port.values import Values

_HOROVOD_SET_UP = frozenset({names.HOROVOD_INIT, f"{names.HOROVOD}shutdown", *names.HOROVOD_GETTERS})
_SHARED_WITH_CHILDREN = re.compile(r"multiprocessing\..*(Queue|Pipe|Manager|Lock|Event|Value|Array|Barrier|Semaphore)$")


class Target(Script):
    """A file that is being ported."""

    def __init__(self, source: Source, survey: Survey) -> None:
        super().__init__(source, survey.values)
        self.survey, self.edits = survey, Edits(source)

    @property
    def program(self) -> Program:
        return self.survey.programs[self.project.program[self.source][0]]

    def live(self, calls: list[cst.Call]) -> list[cst.Call]:
        return [call for call in calls if not self.edits.is_gone(call)]

    def live_reads(self, key: Hashable) -> list[tuple[Target, Node]]:
        reads = ((self.survey.targets[source], node) for source, node in self.values.reads(key))
        return [(target, node) for target, node in reads if not target.edits.is_gone(node)]


@dataclasses.dataclass
class Program:
    """Files that imports connect."""

    targets: list[Target]

    def __post_init__(self) -> None:
        self.inits = [(target, call) for target in self.targets for call in target.calls(names.INIT)]
        self.uses_torch_init = self._any_call(names.INIT, names.OUR_INIT)
        self.uses_horovod = self._any_call(names.HOROVOD_INIT)
        self.uses_bagua = self._any_call(names.BAGUA_INIT)
        #: Why its ``spawn`` calls have to stay, if they do.
        self.spawn_obstacle = next(filter(None, map(_spawn_obstacle, self.targets)), None)
        #: Whether it starts or numbers its processes in a way that no launcher takes over.
        self.numbers_itself = bool(self.spawn_obstacle) or any(map(_numbers_itself, self.targets))
        if self.numbers_itself and not self.spawn_obstacle:
            self.spawn_obstacle = "its index is not seen to be the rank"
        sizes = [target.kind(syntax.argument(call, "world_size", 3)) for target, call in self.inits]
        sizes += [
            each.kind(syntax.argument(call, "nprocs", 2)) for each in self.targets for call in each.calls(*names.SPAWN)
        ]
        #: Whether it takes the number of GPUs for the number of ranks.
        self.counts_gpus = not self.numbers_itself and any(size & Kind.GPU_COUNT for size in sizes)
        self.backend_is_flag = any(
            target.kind(syntax.argument(call, "backend", 0)) & Kind.BACKEND_FLAG for target, call in self.inits
        )
        self.devices_is_flag = any(map(_takes_gpus_from_flag, self.targets))
        self.needs_torchs_ddp = any(map(_uses_ddp_internals, self.targets))

    def _any_call(self, *wanted: str) -> bool:
        return any(target.calls(*wanted) for target in self.targets)


class Survey:
    def __init__(self, values: Values) -> None:
        self.values, project = values, values.project
        self.targets = {source: Target(source, self) for source in project.sources}
        self.programs = {
            source: Program([self.targets[member] for member in members])
            for source, members in project.program.items()
            if source is members[0]
        }
        self.has_set_up = any(program.uses_torch_init for program in self.programs.values())
        #: The files that start torch.distributed, or call a function that does.
        self.starters = self._starters()
        #: The files that run in one process with a starter.
        self.started = reachable(reachable(self.starters, project.importers), project.imports)
        users = (target.source for target in self.targets.values() if target.calls(names.DDP, *names.SPAWN))
        #: In these, "the GPU" means the rank's.
        self.distributed = reachable([*self.starters, *users], project.imports)

    def is_portable(self, target: Target) -> bool:
        return self.has_set_up and not self.is_native(target)

    def is_native(self, target: Target) -> bool:
        """Whether a file is written for Horovod or Bagua, and would break if only its set-up changed."""
        program = target.program
        if not program.uses_torch_init or target.calls(names.BAGUA_INIT):
            return program.uses_horovod or program.uses_bagua
        beyond_set_up = any(target.name(call.func) not in _HOROVOD_SET_UP for call in target.calls_into(names.HOROVOD))
        return beyond_set_up and bool(target.calls(names.HOROVOD_INIT)) and not target.calls(names.INIT, names.OUR_INIT)

    def _starters(self) -> set[Source]:
        project = self.values.project
        callers: dict[Node, list[tuple[Source, Node]]] = {}
        for source in project.sources:
            for call in source.all(cst.Call):
                if callee := project.callee(source, call.func):
                    callers.setdefault(callee[0], []).append((source, call))
        stack: list[tuple[Source, Node]]
        stack = [
            (source, call) for source in project.sources for call in project.calls(source, names.INIT, names.OUR_INIT)
        ]
        found = set()
        while stack:
            source, node = stack.pop()
            found.add(source)
            stack += callers.pop(source.scope[node], [])
        return found


def _spawn_obstacle(target: Target) -> str | None:
    for call in target.calls(*names.SPAWN):
        join = syntax.argument(call, "join", 3)
        if target.statement(call) is None or not (join is None or syntax.is_name(join, "True")):
            return "the script goes on while its processes run"
        if any(arg.star for arg in call.args) or syntax.text(syntax.argument(call, "start_method", 5)) == "fork":
            return "its arguments do not show, or it forks"
        for given in syntax.elements(syntax.argument(call, "args", 1)) or ():
            made = (getattr(value, "func", value) for _, value in target.values.assigned(target.key(given)))
            if any(
                re.fullmatch(r"torch\.(zeros|ones|empty|full)(_like)?", target.name(each))
                for each in made
                if each in target.source.parent
            ):
                return "its processes may write to a tensor that they share with it"
        for other in target.source.all(cst.Call):
            shares = syntax.method(other) in ("share_memory", "share_memory_", "SimpleQueue")
            if shares or _SHARED_WITH_CHILDREN.search(target.name(other.func)):
                return "its processes share a queue or memory with it"
    return None


def _numbers_itself(target: Target) -> bool:
    given = [written.get("RANK") for written in target.environ.assignments.values()]
    for call in target.calls(names.INIT, names.OUR_INIT):
        given.append(syntax.argument(call, "rank", 4))
        if syntax.literal(given[-1]) is not None and (syntax.literal(syntax.argument(call, "world_size", 3)) or 1) > 1:
            return True
    return any(rank and syntax.literal(rank) is None and not target.kind(rank) & Kind.BY_RANK for rank in given)


def _takes_gpus_from_flag(target: Target) -> bool:
    visible = [written.get("CUDA_VISIBLE_DEVICES") for written in target.environ.assignments.values()]
    indexed = [node.value for node in target.source.all(cst.Subscript) if target.kind(node) & Kind.GPU]
    return any(target.kind(node) & Kind.DEVICES_FLAG for node in (*visible, *indexed))


def _uses_ddp_internals(target: Target) -> bool:
    """A backend's own engine has no comm hooks and no join()."""
    for call in target.source.all(cst.Call):
        joins = syntax.method(call) == "join" and isinstance(target.source.parent[call], cst.WithItem)
        if joins or syntax.method(call).endswith("comm_hook") or target.name(call.func).endswith(".Join"):
            return True
    return False
