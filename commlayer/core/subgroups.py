"""Subgroups and point-to-point links, on the device's default backend where an adapter has none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from commlayer.backend import Backend, Group
from commlayer.core import registry


def connect(parent: Backend, parent_name: str, ranks: Sequence[int], name: str) -> tuple[Backend, str]:
    """Connect some of a group's ranks, and return the adapter and its backend's name. Only those ranks call this."""
    if parent.defines("subgroup"):
        return parent.subgroup(ranks, name), parent_name
    return _on_default_backend(parent.group.subgroup(ranks, name))


def link(parent: Backend, parent_name: str, ranks: Sequence[int], name: str) -> tuple[Backend, str]:
    """Like `connect`, but the adapter has ``send`` and ``recv``."""
    if parent.defines("send"):
        return connect(parent, parent_name, ranks, name)
    return _on_default_backend(parent.group.subgroup(ranks, name))


def on_cpu(parent: Backend, name: str) -> tuple[Backend, str]:
    """Connect all of a group's ranks on the CPU's default backend."""
    group = parent.group.subgroup(range(parent.group.world_size), name)
    return _on_default_backend(dataclasses.replace(group, device=torch.device("cpu"), all_on_gpus=False))


def duplicate(parent: Backend, name: str) -> Backend:
    """Connect all of a group's ranks a second time, on the same backend."""
    everyone = range(parent.group.world_size)
    if parent.defines("subgroup"):
        return parent.subgroup(everyone, name)
    return type(parent)(parent.group.subgroup(everyone, name))


def _on_default_backend(group: Group) -> tuple[Backend, str]:
    default = registry.DEFAULTS[group.device.type]
    adapter = registry.load_usable(default)
    options = {key: option.default for key, option in adapter.options.items()}
    return adapter(dataclasses.replace(group, options=options)), default
