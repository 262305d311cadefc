"""Bagua's training algorithms as settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from commlayer.backend import ConfigError, Option, UnsupportedError, boolean, one_of, whole_number, word

#: The algorithms whose arguments are plain values, with the names of those arguments.
_ARGUMENTS = {
    "gradient_allreduce": ("hierarchical", "average"),
    "bytegrad": ("hierarchical", "average"),
    "decentralized": ("hierarchical", "peer_selection_mode", "communication_interval"),
}
_AS_OBJECTS = ("low_precision_decentralized", "qadam", "async")


def _algorithm(value: object) -> str:
    if word(value) in _AS_OBJECTS:
        raise ValueError("that one is no setting; pass it to DistributedDataParallel as algorithm=, with optimizers=")
    return one_of(*_ARGUMENTS)(value)


#: An argument that is left unset keeps Bagua's default.
OPTIONS = {
    "algorithm": Option("gradient_allreduce", _algorithm),
    "hierarchical": Option(None, boolean),
    "average": Option(None, boolean),
    "peer_selection_mode": Option(None, one_of("all", "shift_one")),
    "communication_interval": Option(None, whole_number(1)),
}


def check(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are set, and refuse one that the chosen algorithm would not use."""
    name = options["algorithm"]
    given = {key: value for key, value in options.items() if key != "algorithm" and value is not None}
    for key in given:
        if key not in _ARGUMENTS[name]:
            raise ConfigError(f"bagua.{key} is set, but algorithm {name!r} takes only {', '.join(_ARGUMENTS[name])}.")
    return given


def for_setting(name: str, interval: int | None, world_size: int) -> Any:
    """Return Bagua's algorithm object that matches commlayer's algorithm of that name."""
    from bagua.torch_api.algorithms import Algorithm

    if name != "decentralized":
        return Algorithm.init(name)
    if world_size % 2:
        raise UnsupportedError("it pairs an even number of ranks only")
    # For two ranks both modes are the same, and "all" needs no CUDA kernel.
    mode = "all" if world_size == 2 else "shift_one"
    return Algorithm.init(name, hierarchical=False, peer_selection_mode=mode, communication_interval=interval or 1)


def choose(argument: Any, options: Mapping[str, Any]) -> Any:
    """Return Bagua's object for DistributedDataParallel's ``algorithm``, or for the settings if that is None."""
    from bagua.torch_api.algorithms import Algorithm, GlobalAlgorithmRegistry

    if argument is None:
        return Algorithm.init(options["algorithm"], **check(options))
    if isinstance(argument, Algorithm):
        return argument
    names = [name for name in GlobalAlgorithmRegistry.available_algorithms() if name != "qadam"]
    if argument not in names:
        raise ValueError(
            f"DistributedDataParallel: algorithm is {argument!r}. Pass an object from bagua.torch_api.algorithms, "
            f"or one of {', '.join(names)}."
        )
    return Algorithm.init(argument)
