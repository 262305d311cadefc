"""Decorators that tell torch.compile how to treat commlayer's functions, at no cost to eager calls.

``torch.compiler.disable`` and ``is_compiling`` would each show in a small call's time, and the first imports the whole
compiler. So this module sets the private marks that those functions rely on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from commlayer import patches

F = TypeVar("F", bound=Callable[..., Any])

# A later torch may lack the private names. Eager calls must then still work, and collectives run between graphs.
try:
    _frames: Any = torch._C._dynamo.eval_frame
    _set_strategy = _frames.set_code_exec_strategy
    _SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
except (AttributeError, TypeError):
    _SKIP = None
try:
    from torch._library.effects import EffectType

    _register_effect, _ORDERED = torch.library.Library._register_effectful_op, EffectType.ORDERED
    #: Whether torch keeps a custom op's calls in order. Otherwise every collective runs between two graphs.
    HAS_OPS = _SKIP is not None and torch.__version__ >= "2.13"
except (ImportError, AttributeError):
    HAS_OPS = False

_library = torch.library.Library("commlayer", "DEF")


def untraced(function: F) -> F:
    """Mark ``function`` as a graph break, and keep everything that it calls from being compiled."""
    if _SKIP is None:
        return cast(F, torch.compiler.disable(function))
    vars(_skipped(function))["_torchdynamo_disable"] = True
    return function


def untraced_methods(kind: F) -> F:
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method):
            setattr(kind, name, untraced(method))
    return kind


def inlined(function: F) -> F:
    """Trace ``function`` as part of its caller's graph. If that fails, run it eagerly, and compile nothing in it."""
    if HAS_OPS:
        return _skipped(function)
    vars(function)["_torchdynamo_disable_msg"] = "A graph through commlayer's calls needs torch 2.13 or later."
    return untraced(function)


def traced_as(substitute: Callable[..., Any]) -> Callable[[F], F]:
    """Like `inlined`, but trace ``substitute`` in place of the function.

    Call such a method only from an `inlined` function, because at a graph break the compiler loses its ``self``.
    """

    def mark(function: F) -> F:
        if HAS_OPS:
            vars(function)["_torchdynamo_inline"] = substitute
        return inlined(function)

    return mark


def ordered_op(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define ``torch.ops.commlayer.<name>``, whose calls the compiler neither drops, repeats nor reorders.

    ``run`` must leave its inputs unchanged, and return new tensors. ``fake`` returns empty ones of the same shapes.
    """
    if not HAS_OPS:
        return None

    def traced(*arguments: Any) -> Any:
        patches.apply(patches.Trigger.COMPILE)
        return fake(*arguments)

    _library.define(f"{name}{schema}", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, untraced(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"commlayer::{name}", traced, lib=_library)
    _register_effect(_library, f"commlayer::{name}", _ORDERED)
    return getattr(torch.ops.commlayer, name).default


def give_up_on_checkpoint() -> None:
    """Make a surrounding ``checkpoint`` run eagerly, since the compiler cannot recompute an ordered op."""
    if _is_tracing_a_checkpoint():
        _a_collective_in_a_checkpoint_is_not_compiled()


def _is_tracing_a_checkpoint() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracers = InstructionTranslator.current_tx().output.tracers
    return any(getattr(each.source_target, "__name__", "") == "tag_activation_checkpoint" for each in tracers)


# The compiler calls it while tracing, and treats the result as a constant.
vars(_is_tracing_a_checkpoint)["_dynamo_marked_constant"] = True


def _skipped(function: F) -> F:
    _set_strategy(function.__code__, _SKIP)
    return function


@untraced
def _a_collective_in_a_checkpoint_is_not_compiled() -> None:
    """Break the graph. torch reports this function's name as the reason."""


def _yes() -> bool:
    return True


@traced_as(_yes)
def is_tracing() -> bool:
    """Return whether torch.compile is tracing. Use it only in calls that can afford one more function call."""
    return False
