"""Decorators that tell torch.compile how to treat commlayer's functions, at no cost to eager calls.

``torch.compiler.disable`` and ``is_compiling`` would each show in a small call's time, and the first imports the whole
compiler. So this module sets the marks that those functions rely on. It uses none of torch's private names, and defines
no op, until something has imported the compiler.
"""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

from commlayer import patches
from commlayer.patches import imports

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("commlayer", "DEF")
#: The steps that wait for the compiler's import, each with its arguments.
_waiting: list[tuple[Any, ...]] = []


def _with_the_compiler(step: Callable[..., None], *arguments: Any) -> None:
    """Run ``step`` once the compiler has been imported, which torch.compile does before it traces anything."""
    if "torch._dynamo" not in sys.modules:
        _waiting.append((step, *arguments))
        return
    try:
        step(*arguments)
    except (AttributeError, TypeError) as error:  # torch's optimizers import the compiler too, and must still work.
        _warn_once(str(error))


def _run_waiting_steps(_compiler: object) -> None:
    while _waiting:
        _with_the_compiler(*_waiting.pop())


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("commlayer").warning(
        f"commlayer does not know the compiler of torch {torch.__version__}: {reason}. Eager code is not affected. In "
        "a compiled function, make commlayer's calls under torch.compiler.disable."
    )


imports.when_imported("torch._dynamo", _run_waiting_steps)


def has_ops() -> bool:
    """Return whether torch keeps a custom op's calls in order. Otherwise every collective runs between two graphs."""
    has_effects = hasattr(torch.library, "EffectType") and hasattr(_library, "_register_effectful_op")
    return has_effects and torch.__version__ >= "2.13"


def untraced(function: F) -> F:
    """Mark ``function`` as a graph break, and keep everything that it calls from being compiled."""
    vars(function)["_torchdynamo_disable"] = True
    _with_the_compiler(_skip, function.__code__)
    return function


def _skip(code: CodeType) -> None:
    """Keep the compiler from starting a graph in this code, or in anything that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))


def untraced_methods(kind: F) -> F:
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method):
            setattr(kind, name, untraced(method))
    return kind


def inlined(function: F, substitute: Callable[..., Any] | None = None) -> F:
    """Trace ``function`` as part of its caller's graph. If that fails, run it eagerly, and compile nothing in it."""
    _with_the_compiler(_inline, function, substitute)
    return function


def _inline(function: Callable[..., Any], substitute: Callable[..., Any] | None) -> None:
    if not has_ops():
        reason = "A graph through commlayer's calls needs torch 2.13 or later."
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    elif substitute is not None:
        vars(function)["_torchdynamo_inline"] = substitute
    _skip(function.__code__)


def traced_as(substitute: Callable[..., Any]) -> Callable[[F], F]:
    """Like `inlined`, but trace ``substitute`` in place of the function.

    Call such a method only from an `inlined` function, because at a graph break the compiler loses its ``self``.
    """
    return lambda function: inlined(function, substitute)


def ordered_op(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], autograd: Any = None) -> None:
    """Define ``torch.ops.commlayer.<name>``, whose calls the compiler neither drops, repeats nor reorders.

    ``run`` must leave its inputs unchanged, and return new tensors. ``fake`` returns empty ones of the same shapes.
    ``autograd`` is the pair ``(backward, setup_context)`` of an op that has a gradient.
    """

    def traced(*arguments: Any) -> Any:
        patches.apply(patches.Trigger.COMPILE)
        return fake(*arguments)

    def define() -> None:
        if not has_ops():
            return
        _library.define(f"{name}{schema}", tags=(torch.Tag.cudagraph_unsafe,))
        # The order comes before the kernels, so that an op which lacks it cannot run.
        _library._register_effectful_op(f"commlayer::{name}", vars(torch.library)["EffectType"].ORDERED)
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"commlayer::{name}", traced, lib=_library)
        if autograd is not None:
            torch.library.register_autograd(f"commlayer::{name}", autograd[0], setup_context=autograd[1], lib=_library)

    untraced(run)
    _with_the_compiler(define)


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


@untraced
def _a_collective_in_a_checkpoint_is_not_compiled() -> None:
    """Break the graph. torch reports this function's name as the reason."""


def _yes() -> bool:
    return True


@traced_as(_yes)
def is_tracing() -> bool:
    """Return whether torch.compile is tracing. Use it only in calls that can afford one more function call."""
    return False
