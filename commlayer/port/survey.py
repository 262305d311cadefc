"""Facts about a whole program that the rules and the reports need."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.edits import Edits
from commlayer.port.kinds import Kind
from commlayer.port.origins import Origins
from commlayer.port.project import Project, module_path
from commlayer.port.script import Script
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Node, reachable
from commlayer.port.values import Values

_SHARED_WITH_CHILDREN = re.compile(r"multiprocessing\..*(Queue|Pipe|Manager|Lock|Event|Value|Array|Barrier|Semaphore)$")
_NEW_TENSOR = re.compile(r"(zeros|ones|empty|full)(_like)?")
_OUR_BACKENDS = ("nccl", "gloo", "mpi", "horovod", "bagua", "commlayer", "cpu", "cuda", "auto", "")
_ACCELERATOR = "xpu|npu|hpu|mlu|musa|xla"
#: Words and library names that show a path for hardware which commlayer does not drive.
_OTHER_HARDWARE = re.compile(rf"([xhm]?ccl|cncl|smddp|{_ACCELERATOR})(:.*)?|torch[._]({_ACCELERATOR})\b.*")
_ASKS_FOR_GPU = re.compile("cuda|gpu", re.IGNORECASE)
_DISTRIBUTED = (names.DIST, names.DDP, "commlayer.", "mpi4py.", *names.SPAWN)


class Target(Script):
    """A file that is being ported."""

    def __init__(self, source: Source, survey: Survey) -> None:
        super().__init__(source, survey.values)
        self.survey, self.edits = survey, Edits(source)

    @property
    def program(self) -> Program:
        return self.survey.programs[self.project.program[self.source]]

    def is_own(self, node: Node | None) -> bool:
        """Whether ``get_device()`` can replace an index. It cannot in a program that numbers its own ranks."""
        return not self.program.numbers_itself and self.survey.origins.is_own(node)

    @property
    def switches_gpu(self) -> bool:
        """Whether a bare "cuda" may be another GPU than the rank's. Then only the device's type may change."""
        return self.program.numbers_itself or self.survey.origins.switches_gpu(self.source.module)

    def runs_on_gpu_only(self, node: Node) -> bool:
        """Whether a test for a GPU guards this node. A test of a GPU index does not: CPU ranks have one too."""
        for test, _ in self.source.conditions(node):
            asks = self.kind(test) & Kind.HAS_GPU or _ASKS_FOR_GPU.search(syntax.code(test))
            if asks and not self.kind(getattr(test, "left", test)) & Kind.OWN_GPU:
                return True
        return False


class Program:
    """A set of files that imports connect."""

    def __init__(self, targets: Sequence[Target], values: Values) -> None:
        self.flags = [flag for target in targets for flag in target.flags]
        self.inits = [call for target in targets for call in target.calls(names.INIT, names.OUR_INIT)]
        self.spawns = [call for target in targets for call in target.calls(*names.SPAWN, names.RUN_RANKS)]
        #: The reason why the program's ``spawn`` calls have to stay, if they do.
        self.spawn_obstacle = next(filter(None, map(_spawn_obstacle, targets)), None)
        #: Whether the program starts or numbers its processes in a way that no launcher can take over.
        self.numbers_itself = bool(self.spawn_obstacle) or any(map(_numbers_itself, targets))
        #: Whether the program computes a global rank to join with. Then spawn's index is only the local rank.
        self.spans_hosts = any(values.of(syntax.argument(call, "rank", 4)) & Kind.RANK for call in self.inits)
        sizes = [syntax.argument(call, "world_size", 3) for call in self.inits]
        sizes += [syntax.argument(call, "nprocs", 2) for call in self.spawns]
        #: Whether the program uses the number of GPUs as the number of ranks.
        self.counts_gpus = not self.numbers_itself and any(values.of(size) & Kind.GPU_COUNT for size in sizes)
        backends = (values.of(syntax.argument(call, "backend", 0)) for call in self.inits)
        is_ported = any(flag.may_name_backend and flag.option("action") for flag in self.flags)
        self.backend_is_flag = is_ported or any(kind & Kind.BACKEND_FLAG for kind in backends)
        self.hooks_ddp = any(map(_hooks_ddp, targets))
        #: Whether one of the program's classes has a ``cuda`` method that ``to`` would bypass.
        self.defines_cuda = any(
            name == "cuda" and isinstance(scope, cst.ClassDef) and (scope, "to") not in target.source.variables
            for target in targets
            for scope, name in target.source.variables
        )


class Survey:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.project = project = Project(sources)
        self.values = Values(project)
        self.origins = Origins(self.values)
        self.targets = {source: Target(source, self) for source in sources}
        members = collections.defaultdict(list)
        for source in sorted(sources, key=lambda each: each.path):
            members[project.program[source]].append(self.targets[source])
        self.programs = {program: Program(targets, self.values) for program, targets in members.items()}
        #: The calls that run each function.
        self.callers: dict[Node, list[cst.Call]] = collections.defaultdict(list)
        for call in (call for source in sources for call in source.all(cst.Call)):
            if callee := project.callee(call.func):
                self.callers[callee[0]].append(call)
        for call in project.calls(*names.SPAWN, names.RUN_RANKS):
            for worker, _ in self.values.workers(call):
                self.callers[worker].append(call)
        #: The calls that start torch.distributed, directly or through a function, for each file that has any.
        self.starts = self.leading_to(names.INIT, names.OUR_INIT)
        running = project.with_imports(self.starts)
        other_hardware = {project.program[each] for each in running if _names_other_hardware(self.targets[each])}
        #: The calls of ``init_process_group`` that have to stay, each with the reason.
        self.obstacles: dict[Node, str] = {
            call: obstacle
            for call in project.calls(names.INIT)
            if (obstacle := _init_obstacle(self, call, project.program[project.home[call]] in other_hardware))
        }
        #: The files that run under Horovod's set-up. Only their imports change.
        self.on_horovod = project.with_imports(self.leading_to(names.HOROVOD_INIT))
        fixed = (*project.calls(names.BAGUA_INIT), *self.obstacles)
        #: The files that run under a set-up that cannot be ported. They stay, since half a port would break them.
        self.held = project.running_with(project.home[call] for call in fixed)
        started = project.running_with(self.starts) - self.held
        users = {source for source in started if source in self.starts or _is_distributed(self.targets[source])}
        #: The files in which "the GPU" means the rank's GPU.
        self.distributed = project.with_imports(users)
        #: The files that may change. The others have nothing distributed in them.
        self.ported = users | {each for each in self.distributed - self.held if _serves_ranks(self.targets[each])}
        #: The files that are not seen to run under any set-up.
        self.unconnected = set(sources) - self.distributed - self.held - self.on_horovod
        #: Those of them that the ranks may run all the same, as when they are imported under another name.
        self.suspected = project.with_imports(self._suspects()) & self.unconnected
        #: For each of torch's wrappers that commlayer's cannot replace, a use that would notice the change. The whole
        #: project counts, since models are often loaded by name.
        self.class_users = {
            project.name(node): node
            for target in self.targets.values()
            for node in target.references(names.DDP, names.SYNC_BATCH_NORM)
            if _depends_on_class(target, node)
        }

    def leading_to(self, *wanted: str) -> dict[Source, list[cst.Call]]:
        """Return, by file, the calls of these library functions and every call that runs one of them."""
        found: dict[Source, list[cst.Call]] = {}
        for call in reachable(self.project.calls(*wanted), lambda each: self.callers[self.project.scope(each)]):
            found.setdefault(self.project.home[call], []).append(call)
        return found

    def choices(self, node: Node | None) -> Iterator[Node]:
        """Yield the expressions whose value a node may have. A variable is followed only if all its values show."""
        seen, stack = set(), [node]
        while stack:
            for arm in syntax.arms(stack.pop()):
                if not isinstance(key := self.values.key(arm), Variable) or not self._shows_values(key):
                    yield arm
                elif key not in seen:
                    seen.add(key)
                    stack += self.values.assigned(key)

    def _shows_values(self, variable: Variable) -> bool:
        """Whether the code shows every value of a variable, so that no file or command line can give it another."""
        if any(isinstance(binding, cst.Param) for binding in variable.bindings):
            calls = self.callers[variable.scope]
            return bool(calls) and all(map(self._shows_arguments, calls))
        is_open = self.targets[variable.source].calls("globals", "exec")
        return not is_open and len(self.values.assigned(variable)) >= max(len(variable.bindings), 1)

    def _shows_arguments(self, call: cst.Call) -> bool:
        """Whether a call, or a spawn, writes out each argument that it passes to its function."""
        if any(arg.star for arg in call.args):
            return False
        if self.project.called(call) not in (*names.SPAWN, names.RUN_RANKS):
            return True
        worker, given = syntax.argument(call, "fn", 0), syntax.argument(call, "args", 1) or cst.Tuple([])
        if worker is None or not self.project.callee(worker) or not isinstance(given, cst.Tuple | cst.List):
            return False
        return not any(isinstance(element, cst.StarredElement) for element in given.elements)

    def _suspects(self) -> Iterator[Source]:
        """Yield the unconnected files that are distributed, or whose folder and name are part of a rank's import."""
        if not self.distributed:
            return
        imported = (module.split(".") for source in self.distributed for _, module in self.targets[source].imports())
        pairs = {pair for parts in imported for pair in itertools.pairwise(parts)}
        for source in self.unconnected:
            if module_path(source.path).parts[-2:] in pairs or _is_distributed(self.targets[source]):
                yield source


def _is_distributed(target: Target) -> bool:
    reads_rank = any(read.variable in names.GETTER_FOR for read in target.environ_reads.values())
    flags = (target.values.attribute(flag.call, flag.dest) for flag in target.flags if flag.is_local_rank)
    return reads_rank or any(map(target.values.reads, flags)) or bool(target.calls_into(*_DISTRIBUTED))


def _serves_ranks(target: Target) -> bool:
    """Whether a file with no distributed call holds a flag, a layer or a device that another file's ranks use."""
    devices = (*target.device_arguments(), *target.device_constructions().values())
    return (
        any(flag.is_local_rank or (flag.may_name_backend and target.program.backend_is_flag) for flag in target.flags)
        or bool(target.calls_into(names.SYNC_BATCH_NORM))
        or any(target.kind(node) & Kind.BY_RANK and target.is_own(node) for node in devices)
    )


def _names_other_hardware(target: Target) -> bool:
    words = [syntax.text(node) or "" for node in target.source.all(cst.SimpleString)]
    words += [node.value for node in target.source.all(cst.FormattedStringText)]
    return any(map(_OTHER_HARDWARE.fullmatch, (*words, *target.calls_by_name)))


def _init_obstacle(survey: Survey, call: cst.Call, has_other_hardware: bool) -> str | None:
    for option in ("store", "pg_options"):
        if syntax.argument(call, option, names.INIT_PARAMETERS.index(option)):
            return f"it has {option}="
    if any(arg.star == "*" for arg in call.args):
        return "its arguments do not show"
    backend = syntax.argument(call, "backend", 0)
    for choice in survey.choices(backend):
        word = syntax.text(choice) or ""
        if not set(re.split("[:,]", word.lower())) <= set(_OUR_BACKENDS):
            return f"commlayer has no backend {word!r}"
    may_use_it = has_other_hardware and syntax.text(backend) != "nccl"
    return "the program also runs on hardware that commlayer has no backend for" if may_use_it else None


def _spawn_obstacle(target: Target) -> str | None:
    for call in target.calls(*names.SPAWN):
        join = syntax.argument(call, "join", 3)
        if not target.source.is_statement(call) or not (join is None or syntax.is_name(join, "True")):
            return "the script goes on while its processes run"
        if any(arg.star for arg in call.args) or syntax.text(syntax.argument(call, "start_method", 5)) == "fork":
            return "its arguments do not show, or it forks"
        for given in syntax.elements(syntax.argument(call, "args", 1)) or ():
            made = (value for value in target.values.held_by(given) if isinstance(value, cst.Call))
            if any(_NEW_TENSOR.fullmatch(syntax.last_name(value.func)) for value in made):
                return "its processes may write to a tensor that they share with it"
        for other in target.source.all(cst.Call):
            shares = syntax.method(other) in ("share_memory", "share_memory_", "SimpleQueue")
            if shares or _SHARED_WITH_CHILDREN.search(target.called(other)):
                return "its processes share a queue or memory with it"
    return None


def _numbers_itself(target: Target) -> bool:
    given = [written.get("RANK") for written in target.environ_writes.values()]
    for call in target.calls(names.INIT, names.OUR_INIT):
        given.append(syntax.argument(call, "rank", 4))
        if syntax.literal(given[-1]) is not None and (syntax.literal(syntax.argument(call, "world_size", 3)) or 1) > 1:
            return True
    return not all(_is_launchers(target, rank) for rank in given if rank and syntax.literal(rank) is None)


def _is_launchers(target: Target, rank: Node) -> bool:
    """Whether a rank always comes from the launcher or from ``spawn``, and never from a flag or a calculation."""
    kind = target.kind(rank)
    return bool(kind & Kind.ANY_RANK) and not kind & Kind.OWN and target.survey.origins.is_own(rank)


def _hooks_ddp(target: Target) -> bool:
    """Whether the file uses comm hooks or join(), which a backend's own engine does not have."""
    for call in target.source.all(cst.Call):
        joins = syntax.method(call) == "join" and isinstance(target.source.parent[call], cst.WithItem)
        if joins or syntax.method(call).endswith("comm_hook") or target.called(call).endswith(".Join"):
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
        or (isinstance(outer, cst.Call) and target.called(outer) in ("isinstance", "issubclass"))
        for outer in target.source.ancestors(node)
    )
