"""Lists what a program may rely on: public names, their arguments, and the command's flags.

``python -m tests.released.surface > tests/released/surface.json`` records a new release.
"""

import dataclasses
import enum
import importlib
import inspect
import json

import typer

MODULES = ("", ".backend", ".checkpoint", ".data", ".horovod", ".launch", ".nn", ".nn.functional", ".optim", ".testing")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("commlayer")


def parameters(function):
    """Give each parameter's name, kind and default. A required one has None, where a default of None has "None"."""
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


def members(cls):
    """Give what commlayer's own classes define, since what they inherit from torch changes with its version."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found |= (
            dict.fromkeys(field.name for field in dataclasses.fields(base)) if dataclasses.is_dataclass(base) else {}
        )
        found |= {name: getattr(cls, name, None) for name in vars(base)}
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    if getattr(cls, "_is_protocol", False) or cls.__name__ == "Work":  # Only commlayer makes a Work.
        found.pop("__init__", None)
    special = ("__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__")
    return {name: value for name, value in found.items() if not name.startswith("_") or name in special}


def names():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"commlayer{suffix}")
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = value
            if inspect.isclass(value):
                found |= {f"{path}.{member}": each for member, each in members(value).items()}
                found |= {f"{path}({base.__name__})": None for base in value.__mro__ if is_public_base(base)}
    is_function = (inspect.isfunction, inspect.ismethod)
    return {path: parameters(v) if any(test(v) for test in is_function) else None for path, v in found.items()}


def is_public_base(base):
    return not base.__name__.startswith("_") and (is_ours(base) or base.__module__ == "builtins")


def flags(command=None, words="commlayer"):
    """Give each flag's default and whether it takes a value, and each command's positional arguments."""
    command = command or typer.main.get_command(importlib.import_module("commlayer.cli").app)
    found = {words: [each.name for each in command.params if each.param_type_name == "argument"]}
    for each in command.params:
        if each.param_type_name == "option":
            for flag in (*each.opts, *each.secondary_opts):
                found[f"{words} {flag}"] = [str(each.default), not each.is_flag]
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{words} {name}")
    return found


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(found[key])}" for key in sorted(found))
        + "\n}"
        for title, found in (("names", names()), ("flags", flags()))
    )
    print("{" + ",\n".join(sections) + "}")
