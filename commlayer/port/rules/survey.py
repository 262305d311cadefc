"""Facts about a whole program that the rules need before any of its files is changed."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.edits import Edits
from commlayer.port.kinds import Kind
from commlayer.port.origins import Origins
from commlayer.port.project import reachable
from commlayer.port.script import Script
from commlayer.port.source import Source
from commlayer.port.syntax import Node
from commlayer.port.values import Values

_SHARED_WITH_CHILDREN = re.compile(r"multiprocessing\..*(Queue|Pipe|Manager|Lock|Event|Value|Array|Barrier|Semaphore)$")
_OUR_BACKENDS = ("nccl", "gloo", "mpi", "horovod", "bagua", "commlayer", "cpu", "cuda", "auto", "")
_ACCELERATOR = "xpu|npu|hpu|mlu|musa|xla"
#: Words and library names that show a path for hardware which commlayer does not drive.
_OTHER_HARDWARE = re.compile(
    rf"([xhm]?ccl|cncl|smddp|{_ACCELERATOR})(:.*)?|torch[._]({_ACCELERATOR}|accelerator)\b.*"
    r"|.*\.get_default_backend_for_device"
)
_DISTRIBUTED = (names.DIST, names.DDP, names.OUR_INIT, names.OUR_DDP, names.RUN_RANKS, "mpi4py.", *names.SPAWN)

Site = tuple[Source, Node]


class Target(Script):
    """A file that is being ported."""

    def __init__(self, source: Source, survey: Survey) -> None:
        super().__init__(source, survey.values)
        self.survey, self.edits = survey, Edits(source)

    @property
    def program(self) -> Program:
        return self.survey.programs[self.project.program[self.source][0]]

    def is_own(self, node: Node | None) -> bool:
        """Whether ``get_device()`` can replace an index. It cannot in a program that numbers its own ranks."""
        return not self.program.numbers_itself and self.survey.origins.is_own(self.source, node)

    def live(self, calls: list[cst.Call]) -> list[cst.Call]:
        return [call for call in calls if not self.edits.is_gone(call)]

    def live_reads(self, key: Hashable) -> list[tuple[Target, Node]]:
        reads = ((self.survey.targets[source], node) for source, node in self.values.reads(key))
        return [(target, node) for target, node in reads if not target.edits.is_gone(node)]


@dataclasses.dataclass
class Program:
    """A set of files that imports connect."""

    targets: list[Target]

    def __post_init__(self) -> None:
        self.inits = [(target, call) for target in self.targets for call in target.calls(names.INIT)]
        #: The reason why the program's ``spawn`` calls have to stay, if they do.
        self.spawn_obstacle = next(filter(None, map(_spawn_obstacle, self.targets)), None)
        #: Whether the program starts or numbers its processes in a way that no launcher can take over.
        self.numbers_itself = bool(self.spawn_obstacle) or any(map(_numbers_itself, self.targets))
        if self.numbers_itself and not self.spawn_obstacle:
            self.spawn_obstacle = "its index is not seen to be the rank"
        sizes = [target.kind(syntax.argument(call, "world_size", 3)) for target, call in self.inits]
        sizes += [
            each.kind(syntax.argument(call, "nprocs", 2)) for each in self.targets for call in each.calls(*names.SPAWN)
        ]
        #: Whether the program uses the number of GPUs as the number of ranks.
        self.counts_gpus = not self.numbers_itself and any(size & Kind.GPU_COUNT for size in sizes)
        self.backend_is_flag = any(
            target.kind(syntax.argument(call, "backend", 0)) & Kind.BACKEND_FLAG for target, call in self.inits
        )
        masks = any(map(_masks_gpus, self.targets))
        self.devices_is_flag = not masks and any(map(_takes_gpus_from_flag, self.targets))
        variables = {read.variable for target in self.targets for read in target.environ.reads.values()}
        passes_rank = all(syntax.argument(call, "rank", 4) for _, call in self.inits)
        #: Whether the program was written only for a launcher other than torchrun.
        self.lacks_torchrun = passes_rank and variables.isdisjoint(names.TORCHRUN)
        self.needs_torchs_ddp = any(map(_uses_ddp_internals, self.targets))
        #: Whether one of the program's classes has a ``cuda`` method that ``to`` would bypass.
        self.defines_cuda = any(
            name == "cuda" and isinstance(scope, cst.ClassDef) and (scope, "to") not in target.source.variables
            for target in self.targets
            for scope, name in target.source.variables
        )


class Survey:
    def __init__(self, values: Values) -> None:
        self.values, self.origins, project = values, Origins(values), values.project
        self.targets = {source: Target(source, self) for source in project.sources}
        self.programs = {
            source: Program([self.targets[member] for member in members])
            for source, members in project.program.items()
            if source is members[0]
        }
        #: The calls that run each function.
        self.callers: dict[Node, list[Site]] = collections.defaultdict(list)
        for source in project.sources:
            for call in source.all(cst.Call):
                if callee := project.callee(source, call.func):
                    self.callers[callee[0]].append((source, call))
            for call in project.calls(source, *names.SPAWN, names.RUN_RANKS):
                for worker, _ in values.workers(source, call):
                    self.callers[worker].append((source, call))
        #: The calls that start torch.distributed, directly or through a function.
        self.starts = self.leading_to(names.INIT, names.OUR_INIT)
        starters = {source for source, _ in self.starts}
        running = reachable(starters, project.imports)
        other_hardware = {project.program[each][0] for each in running if _names_other_hardware(self.targets[each])}
        #: The calls of ``init_process_group`` that have to stay, each with the reason.
        self.obstacles: dict[Site, str] = {
            (target.source, call): obstacle
            for first, program in self.programs.items()
            for target, call in program.inits
            if (obstacle := _init_obstacle(target, call, first in other_hardware))
        }
        #: The files that run under Horovod's set-up. Only their imports change.
        self.on_horovod = reachable((source for source, _ in self.leading_to(names.HOROVOD_INIT)), project.imports)
        on_bagua = (source for source in project.sources if project.calls(source, names.BAGUA_INIT))
        #: The files that run under a set-up that cannot be ported. They stay unchanged, since half a port would break
        #: them.
        self.held = self._running_with({*(source for source, _ in self.obstacles), *on_bagua})
        #: The files that run under a set-up that is ported.
        self.started = self._running_with(starters) - self.held
        users = {source for source in self.started if source in starters or _is_distributed(self.targets[source])}
        #: The files in which "the GPU" means the rank's GPU.
        self.distributed = reachable(users, project.imports)
        #: The files that may change. The others have nothing distributed in them.
        self.ported = users | {each for each in self.distributed - self.held if _serves_ranks(self.targets[each])}

    def leading_to(self, *wanted: str) -> set[Site]:
        """Return the calls of these library functions, and every call that runs one of them."""
        project = self.values.project
        stack: list[Site] = [(source, call) for source in project.sources for call in project.calls(source, *wanted)]
        found, scopes = set(), set()
        while stack:
            source, node = stack.pop()
            found.add((source, node))
            if (scope := source.scope[node]) not in scopes:
                scopes.add(scope)
                stack += self.callers.get(scope, ())
        return found

    def _running_with(self, sources: set[Source]) -> set[Source]:
        return reachable(reachable(sources, self.values.project.importers), self.values.project.imports)


def _is_distributed(target: Target) -> bool:
    reads_rank = any(read.variable in names.GETTER_FOR for read in target.environ.reads.values())
    flags = (target.values.attribute(target.source, flag.dest) for flag in target.flags if flag.is_local_rank)
    reads_rank = reads_rank or any(map(target.values.reads, flags))
    return reads_rank or any(name.startswith(_DISTRIBUTED) for name in target.project.library_calls(target.source))


def _serves_ranks(target: Target) -> bool:
    """Whether a file with no distributed call holds a flag, a layer or a device that another file's ranks use."""
    devices = [*placements.device_arguments(target.project, target.source)]
    devices += [index for _, index in placements.device_constructions(target.project, target.source)]
    return (
        any(flag.is_local_rank or (flag.may_name_backend and target.program.backend_is_flag) for flag in target.flags)
        or any(flag.may_list_devices and target.program.devices_is_flag for flag in target.flags)
        or any(name.startswith(names.SYNC_BATCH_NORM) for name in target.project.library_calls(target.source))
        or any(target.kind(node) & Kind.BY_RANK and target.is_own(node) for node in devices)
    )


def _names_other_hardware(target: Target) -> bool:
    words = [syntax.text(node) or "" for node in target.source.all(cst.SimpleString)]
    words += [node.value for node in target.source.all(cst.FormattedStringText)]
    return any(map(_OTHER_HARDWARE.fullmatch, (*words, *target.project.library_calls(target.source))))


def _init_obstacle(target: Target, call: cst.Call, has_other_hardware: bool) -> str | None:
    if syntax.argument(call, "store", 5):
        return "it has store="
    has_ranks = any(read.variable in names.GETTER_FOR for read in target.environ.reads.values())
    if any(arg.star for arg in call.args) and not has_ranks:
        return "its arguments do not show"
    backend = syntax.argument(call, "backend", 0)
    if backend is not None:
        values = [value for _, value in target.values.assigned(target.key(backend))] or [backend]
        words = [syntax.text(arm) or "" for value in values for arm in syntax.arms(value)]
        if other := [word for word in words if not set(re.split("[:,]", word.lower())) <= set(_OUR_BACKENDS)]:
            return f"commlayer has no backend {other[0]!r}"
    may_use_it = has_other_hardware and syntax.text(backend) != "nccl"
    return "the program also runs on hardware that commlayer has no backend for" if may_use_it else None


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


def _masks_gpus(target: Target) -> bool:
    visible = [written.get(names.VISIBLE) for written in target.environ.assignments.values()]
    return any(target.kind(node) & Kind.DEVICES_FLAG for node in visible)


def _takes_gpus_from_flag(target: Target) -> bool:
    indexed = [node.value for node in target.source.all(cst.Subscript) if target.kind(node) & Kind.GPU]
    return any(target.kind(node) & Kind.DEVICES_FLAG for node in indexed)


def _uses_ddp_internals(target: Target) -> bool:
    """Whether the file uses comm hooks or join(), which a backend's own engine does not have."""
    for call in target.source.all(cst.Call):
        joins = syntax.method(call) == "join" and isinstance(target.source.parent[call], cst.WithItem)
        if joins or syntax.method(call).endswith("comm_hook") or target.name(call.func).endswith(".Join"):
            return True
    return False
