"""Makes a gradient that is being reduced wait for its result when the program first uses it.

In Horovod, code that reads, clips or unscales a gradient between ``backward()`` and ``step()`` races with the
reduction. Here it gets the reduced gradient, as under DDP.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from commlayer import compat, dynamo


class InFlight(Tensor):
    """The class that a gradient has from `hold` until `land`. torch calls it for every use of the tensor."""

    @classmethod
    @dynamo.untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _land_all([*args, *(kwargs or {}).values()])
        return function(*args, **kwargs or {})


def hold(grad: Tensor, finish: Callable[[], object]) -> None:
    """Call ``finish`` before the next use of ``grad``. It stays the same object, so earlier references wait too."""
    if (buffer := compat.base_of(grad)) is not None:  # The program may keep its gradients in one flat buffer.
        _mark(buffer, id(grad), functools.partial(land, grad))
    _mark(grad, None, finish)


def land(t: object) -> None:
    if type(t) is InFlight:
        t.__class__, steps = vars(t).pop("_in_flight")
        for step in steps.values():
            step()


def _mark(t: Tensor, key: object, step: Callable[[], object]) -> None:
    vars(t).setdefault("_in_flight", (type(t), {}))[1][key] = step
    t.__class__ = InFlight


def _land_all(values: Any) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _land_all(value)
        else:
            land(value)
