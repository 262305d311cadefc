"""Facts about a whole program that the rules and the reports need."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.edits import Edits
from commlayer.port.kinds import Kind
from commlayer.port.origins import Origins
from commlayer.port.project import module_path, reachable
from commlayer.port.script import Script
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Node
from commlayer.port.values import Values

_SHARED_WITH_CHILDREN = re.compile(r"multiprocessing\..*(Queue|Pipe|Manager|Lock|Event|Value|Array|Barrier|Semaphore)$")
_NEW_TENSOR = re.compile(r"(zeros|ones|empty|full)(_like)?")
_OUR_BACKENDS = ("nccl", "gloo", "mpi", "horovod", "bagua", "commlayer", "cpu", "cuda", "auto", "")
_ACCELERATOR = "xpu|npu|hpu|mlu|musa|xla"
#: Words and library names that show a path for hardware which commlayer does not drive.
_OTHER_HARDWARE = re.compile(rf"([xhm]?ccl|cncl|smddp|{_ACCELERATOR})(:.*)?|torch[._]({_ACCELERATOR})\b.*")
_ASKS_FOR_GPU = re.compile("cuda|gpu", re.IGNORECASE)
_DISTRIBUTED = (names.DIST, names.DDP, "commlayer.", "mpi4py.", *names.SPAWN)

Site = tuple[Source, cst.Call]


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

    def runs_on_gpu_only(self, node: Node) -> bool:
        """Whether a test for a GPU guards this node. A test of a GPU index does not: CPU ranks have one too."""
        for test, _ in self.source.conditions(node):
            asks = self.kind(test) & Kind.HAS_GPU or _ASKS_FOR_GPU.search(syntax.code(test))
            if asks and not self.kind(getattr(test, "left", test)) & Kind.OWN_GPU:
                return True
        return False

    def choices(self, node: Node) -> Iterator[tuple[Target, Node]]:
        """Yield the expressions whose value a node may have. A variable is followed only if all its values show."""
        seen, stack = set(), [(self, node)]
        while stack:
            target, node = stack.pop()
            for arm in syntax.arms(node):
                if not isinstance(key := target.key(arm), Variable) or not self.survey.shows_values(key):
                    yield target, arm
                elif key not in seen:
                    seen.add(key)
                    stack += [(self.survey.targets[source], value) for source, value in self.values.assigned(key)]


@dataclasses.dataclass
class Program:
    """A set of files that imports connect."""

    targets: list[Target]

    def __post_init__(self) -> None:
        self.inits = [(target, call) for target in self.targets for call in target.calls(names.INIT, names.OUR_INIT)]
        spawns = [(target, call) for target in self.targets for call in target.calls(*names.SPAWN, names.RUN_RANKS)]
        self.spawns = bool(spawns)
        #: The reason why the program's ``spawn`` calls have to stay, if they do.
        self.spawn_obstacle = next(filter(None, map(_spawn_obstacle, self.targets)), None)
        #: Whether the program starts or numbers its processes in a way that no launcher can take over.
        self.numbers_itself = bool(self.spawn_obstacle) or any(map(_numbers_itself, self.targets))
        sizes = [target.kind(syntax.argument(call, "world_size", 3)) for target, call in self.inits]
        sizes += [target.kind(syntax.argument(call, "nprocs", 2)) for target, call in spawns]
        #: Whether the program uses the number of GPUs as the number of ranks.
        self.counts_gpus = not self.numbers_itself and any(size & Kind.GPU_COUNT for size in sizes)
        backends = (target.kind(syntax.argument(call, "backend", 0)) for target, call in self.inits)
        flags = (flag for target in self.targets for flag in target.flags if flag.may_name_backend)
        is_ported = any(flag.option("action") for flag in flags)
        self.backend_is_flag = is_ported or any(kind & Kind.BACKEND_FLAG for kind in backends)
        self.hooks_ddp = any(map(_hooks_ddp, self.targets))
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
        #: Each file's calls that start torch.distributed, directly or through a function.
        self.starts: dict[Source, list[cst.Call]] = {source: [] for source in project.sources}
        for source, call in self.leading_to(names.INIT, names.OUR_INIT):
            self.starts[source].append(call)
        starters = {source for source in project.sources if self.starts[source]}
        running = reachable(starters, project.imports)
        other_hardware = {project.program[each][0] for each in running if _names_other_hardware(self.targets[each])}
        #: The calls of ``init_process_group`` that have to stay, each with the reason.
        self.obstacles: dict[Node, str] = {
            call: obstacle
            for source, target in self.targets.items()
            for call in target.calls(names.INIT)
            if (obstacle := _init_obstacle(target, call, project.program[source][0] in other_hardware))
        }
        #: The files that run under Horovod's set-up. Only their imports change.
        self.on_horovod = reachable((source for source, _ in self.leading_to(names.HOROVOD_INIT)), project.imports)
        fixed = {source for source in project.sources if project.calls(source, names.BAGUA_INIT)}
        fixed |= {source for source in starters if not self.obstacles.keys().isdisjoint(self.starts[source])}
        #: The files that run under a set-up that cannot be ported. They stay unchanged, since half a port would break
        #: them.
        self.held = self._running_with(fixed)
        started = self._running_with(starters) - self.held
        users = {source for source in started if source in starters or _is_distributed(self.targets[source])}
        #: The files in which "the GPU" means the rank's GPU.
        self.distributed = reachable(users, project.imports)
        #: The files that may change. The others have nothing distributed in them.
        self.ported = users | {each for each in self.distributed - self.held if _serves_ranks(self.targets[each])}
        #: The files that are not seen to run under any set-up.
        self.unconnected = set(project.sources) - self.distributed - self.held - self.on_horovod
        #: Those of them that the ranks may run all the same, as when they are imported under another name.
        self.suspected = reachable(self._suspects(), project.imports) & self.unconnected
        #: For each of torch's wrappers that commlayer's cannot replace, a use that would notice the change. The whole
        #: project counts, since models are often loaded by name.
        self.class_users: dict[str, tuple[Source, Node]] = {
            target.name(node): (source, node)
            for source, target in self.targets.items()
            for node in target.references(names.DDP, names.SYNC_BATCH_NORM)
            if _depends_on_class(target, node)
        }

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

    def shows_values(self, variable: Variable) -> bool:
        """Whether the code shows every value of a variable, so that no file or command line can give it another."""
        if any(isinstance(binding, cst.Param) for binding in variable.bindings):
            calls = [call for _, call in self.callers.get(variable.scope, ())]
            return bool(calls) and not any(arg.star for call in calls for arg in call.args)
        is_open = self.targets[variable.source].calls("globals", "exec")
        return not is_open and len(self.values.assigned(variable)) >= max(len(variable.bindings), 1)

    def _suspects(self) -> Iterator[Source]:
        """Yield the unconnected files that are distributed, or whose folder and name are part of a rank's import."""
        imported = (module.split(".") for source in self.distributed for _, module in self.targets[source].imports())
        pairs = {pair for parts in imported for pair in itertools.pairwise(parts)}
        for source in self.unconnected if self.distributed else ():
            if module_path(source.path).parts[-2:] in pairs or _is_distributed(self.targets[source]):
                yield source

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
        or any(name.startswith(names.SYNC_BATCH_NORM) for name in target.project.library_calls(target.source))
        or any(target.kind(node) & Kind.BY_RANK and target.is_own(node) for node in devices)
    )


def _names_other_hardware(target: Target) -> bool:
    words = [syntax.text(node) or "" for node in target.source.all(cst.SimpleString)]
    words += [node.value for node in target.source.all(cst.FormattedStringText)]
    return any(map(_OTHER_HARDWARE.fullmatch, (*words, *target.project.library_calls(target.source))))


def _init_obstacle(target: Target, call: cst.Call, has_other_hardware: bool) -> str | None:
    for option in ("store", "pg_options"):
        if syntax.argument(call, option, names.INIT_PARAMETERS.index(option)):
            return f"it has {option}="
    if any(arg.star == "*" for arg in call.args):
        return "its arguments do not show"
    backend = syntax.argument(call, "backend", 0)
    for _, choice in target.choices(backend) if backend else ():
        word = syntax.text(choice) or ""
        if not set(re.split("[:,]", word.lower())) <= set(_OUR_BACKENDS):
            return f"commlayer has no backend {word!r}"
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
            made = (value for _, value in target.values.assigned(target.key(given)) if isinstance(value, cst.Call))
            if any(_NEW_TENSOR.fullmatch(syntax.last_name(value.func)) for value in made):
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
    return not all(_is_launchers(target, rank) for rank in given if rank and syntax.literal(rank) is None)


def _is_launchers(target: Target, rank: Node) -> bool:
    """Whether a rank always comes from the launcher or from ``spawn``, and never from a flag or a calculation."""
    kind = target.kind(rank)
    return bool(kind & Kind.ANY_RANK) and not kind & Kind.OWN and target.survey.origins.is_own(target.source, rank)


def _hooks_ddp(target: Target) -> bool:
    """Whether the file uses comm hooks or join(), which a backend's own engine does not have."""
    for call in target.source.all(cst.Call):
        joins = syntax.method(call) == "join" and isinstance(target.source.parent[call], cst.WithItem)
        if joins or syntax.method(call).endswith("comm_hook") or target.name(call.func).endswith(".Join"):
            return True
    return False


def _depends_on_class(target: Target, node: Node) -> bool:
    """Whether a use of a wrapper's class may be a type test that commlayer's class would fail.

    commlayer's DDP is a subclass of torch's, so it passes ``isinstance``. Its SyncBatchNorm is not.
    """
    parent = target.source.parent[node]
    is_alias = isinstance(parent, cst.Assign) and target.name(parent.targets[0].target)
    is_base = isinstance(target.source.parent[parent], cst.ClassDef) and target.name(node) == names.DDP
    if is_alias or is_base or isinstance(parent, cst.Call | cst.Attribute | cst.Annotation):
        return False
    return target.name(node) != names.DDP or not any(
        isinstance(outer, cst.Annotation | cst.Subscript)
        or (isinstance(outer, cst.Call) and target.name(outer.func) in ("isinstance", "issubclass"))
        for outer in target.source.ancestors(node)
    )
