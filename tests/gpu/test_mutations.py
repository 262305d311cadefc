"""The simulator finds every missing wait and reference: each is taken out in turn, and a program fails."""

import contextlib
import functools
import importlib
import inspect
import re
import textwrap

import pytest

from tests.gpu import stream_programs as programs
from tests.gpu.jobs import gpu_pool
from tests.support.programs import ROOT

pytestmark = pytest.mark.simulated

#: A function, the text to take out of it, what replaces that, and the backend and program that must then go wrong.
MUTATIONS = [
    ("core.streams:wait_on_host", "event.synchronize()", "pass", "gloo", programs.staged_in_chunks),
    (
        "core.streams:adopt",
        ".record_stream(",
        ".data_ptr() and (",
        "nccl",
        programs.result_read_on_a_slow_stream,
    ),
    ("core.streams:Lane.run_after", "self._stream(gpu).wait_event(event)", "pass", "gloo", programs.temporary_input),
    (
        "core.streams:Lane.run_after",
        "stack.callback(self._stream(gpu).synchronize)",
        "pass",
        "gloo",
        programs.temporary_input,
    ),
    ("core.streams:Lane.enqueue", "stream.wait_event(self._ready)", "pass", "nccl", programs.temporary_input),
    ("core.streams:Lane.enqueue", "on_gpus(arguments)", "()", "nccl", programs.temporary_input),
    ("core.streams:Lane.enqueue", "x.data if", "x if", "nccl", programs.replaced_data),
    ("core.streams:Lane.enqueue", "self.flights.append(", "(", "nccl", programs.dropped_handle),
    ("core.streams:Lane.join", "current.wait_event(flight.done)", "pass", "nccl", programs.temporary_input),
    (
        "core.streams:Lane.join",
        " and self.flights[0].origin == current",
        "",
        "nccl",
        programs.waited_for_on_another_stream,
    ),
    ("core.streams:Lane._drop_landed", "self.flights[0].done.query()", "True", "nccl", programs.temporary_input),
    ("core.streams:_release", "x.result()", "pass", "nccl", programs.cupy_overwrites_its_input),
    ("core.streams:Tracker.wait_on_host", "event.synchronize()", "pass", "nccl", programs.closing),
    ("core.gpu_executor:EnqueuingExecutor.run", "self._lane.join()", "pass", "nccl", programs.blocking_after_async),
    ("core.work:Enqueued.then", "self._lane.stream()", "contextlib.nullcontext()", "nccl", programs.through_the_bridge),
    ("core.messages:Messages.run", "direction.queue.lane.join()", "pass", "nccl", programs.messages),
    ("core.messages:Messages.run", "x.result()", "pass", "nccl", programs.cupy_overwrites_its_input),
    ("core.context:Context._call_with_operands", "t.result()", "pass", "nccl", programs.cupy_overwrites_its_input),
    ("core.operands:_CupyOperand.result", "!= self._stream", "is None", "nccl", programs.cupy_temporary),
    (
        "bridge.messages:Messages._read_one",
        "receive.ready if receive else []",
        "[]",
        "gloo",
        programs.through_the_bridge,
    ),
    ("horovod.matching:Matcher._run", ".ready", ".ready[:0]", "gloo", programs.as_horovod),
]
ORDERING = re.compile(r"\b(wait_event|wait_stream|record_stream|synchronize)\b")


@contextlib.contextmanager
def mutated(place, old, new):
    module, _, name = place.partition(":")
    module = importlib.import_module(f"commlayer.{module}")
    function = functools.reduce(getattr, name.split("."), module)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    # Within a class, so that super() finds its cell.
    wrapped = "from __future__ import annotations\nclass Mutant:\n" + textwrap.indent(source.replace(old, new), " ")
    exec(wrapped, dict(vars(module)), found := {})
    original, function.__code__ = function.__code__, getattr(found["Mutant"], function.__name__).__code__
    try:
        yield
    finally:
        function.__code__ = original


def run_mutated(comm, place, old, new, program):
    with mutated(place, old, new):
        return programs.on_a_side_stream(comm, program)


@pytest.mark.parametrize(
    ("place", "old", "new", "backend_name", "program"), MUTATIONS, ids=[f"{each[0]}: {each[1]}" for each in MUTATIONS]
)
def test_without_it_a_program_goes_wrong(place, old, new, backend_name, program):
    ranks = gpu_pool(backend_name)
    assert ranks.run(programs.on_a_side_stream, program) == [True, True]
    assert any(False in ranks.run(run_mutated, place, old, new, program) for _ in range(50))


def test_only_the_executors_streams_module_orders_gpu_work_and_each_of_its_waits_is_listed():
    package = ROOT / "commlayer"
    uses = re.compile(r"\.(wait_event|wait_stream|record_stream|record_event|current_stream)\(|cuda\.(Stream|Event)\b")
    users = {str(path.relative_to(package)) for path in package.rglob("*.py") if uses.search(path.read_text())}
    assert users == {"core/streams.py", "compat.py"}
    taken_out = [old for place, old, *_ in MUTATIONS if place.startswith("core.streams") and ORDERING.search(old)]
    assert len(ORDERING.findall((package / "core" / "streams.py").read_text())) == len(taken_out)
