"""Bagua's training algorithms as settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from commlayer.backend import ConfigError, Group, Option, Replica, boolean, one_of, whole_number, word

_PLAIN = "gradient_allreduce"
#: The algorithms whose arguments are plain values, with the names of those arguments.
_ARGUMENTS = {
    _PLAIN: ("hierarchical", "average"),
    "bytegrad": ("hierarchical", "average"),
    "decentralized": ("hierarchical", "peer_selection_mode", "communication_interval"),
}
_AS_OBJECTS = ("low_precision_decentralized", "qadam", "async")


def _algorithm(value: object) -> str:
    if word(value) in _AS_OBJECTS:
        raise ValueError("that one is no setting; pass it to DistributedDataParallel as algorithm=, with optimizers=")
    return one_of(*_ARGUMENTS)(value)


#: commlayer takes ``algorithm`` and ``communication_interval`` as other names for its own settings.
OPTIONS = {
    "algorithm": Option(_PLAIN, _algorithm),
    "hierarchical": Option(None, boolean),
    "average": Option(None, boolean),
    "peer_selection_mode": Option(None, one_of("all", "shift_one")),
    "communication_interval": Option(None, whole_number(1)),
}


def check(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are set, and refuse one that the algorithm would not use."""
    given = {key: value for key, value in options.items() if key != "algorithm" and value is not None}
    for key in given:
        if key not in _ARGUMENTS[name]:
            raise ConfigError(f"bagua.{key} is set, but algorithm {name!r} takes only {', '.join(_ARGUMENTS[name])}.")
    return given


def choose(replica: Replica, group: Group) -> Any:
    """Return Bagua's algorithm object. A name means what it does on every backend, wherever it comes from."""
    from bagua.torch_api.algorithms import Algorithm, GlobalAlgorithmRegistry

    if isinstance(argument := replica.algorithm, Algorithm):
        return argument
    if argument is not None and argument not in _ARGUMENTS:
        names = [name for name in GlobalAlgorithmRegistry.available_algorithms() if name != "qadam"]
        if argument not in names:
            raise ValueError(
                f"DistributedDataParallel: algorithm is {argument!r}. Pass an object from bagua.torch_api.algorithms, "
                f"or one of {', '.join(names)}."
            )
        return Algorithm.init(argument)
    name, interval = replica.setting or (_PLAIN, None)
    defaults = {}
    if name == "decentralized":
        # For two ranks both modes are the same, and "all" needs no CUDA kernel.
        mode = "all" if group.world_size == 2 else "shift_one"
        defaults = {"hierarchical": False, "peer_selection_mode": mode, "communication_interval": interval or 1}
    return Algorithm.init(name, **defaults | check(name, group.options))
