"""The ``redirect`` setting: a program's own ``init_process_group`` and ``horovod.torch`` start the configured backend.

torch's DDP then follows the ``algorithm`` setting. The ``profile`` setting implies ``redirect``.

`install` runs before the program does, so this module imports nothing heavy until one of its hooks is reached.
``commlayer run`` installs the hooks without the setting too, to learn whether its ranks have met.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commlayer import imports
from commlayer.launch import one_world

_HOROVOD = {
    **dict.fromkeys(("", ".mpi_ops", ".functions", ".sync_batch_norm"), ""),
    **{name: name for name in (".compression", ".optimizer", ".elastic")},
}
#: The backends to redirect. A program that asks for another, such as "fake" or a vendor's, keeps it.
_TORCH_BACKENDS = {"nccl", "gloo", "mpi", "undefined"}


def variables() -> dict[str, str]:
    """Return the variables that `install` the hooks in a Python process, and in those that it starts."""
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def is_mentioned() -> bool:
    """Return whether the setting might be on. Every ``import torch`` calls this, so it only searches for the word."""
    if "COMMLAYER_REDIRECT" in os.environ or "COMMLAYER_PROFILE" in os.environ:
        return True
    named, folders = os.environ.get("COMMLAYER_CONFIG", "").strip(), (Path.cwd(), *Path.cwd().parents)
    nearby = [folder / name for folder in folders for name in ("commlayer.toml", "pyproject.toml")]
    for file in filter(os.path.isfile, [Path(named).expanduser()] if named else nearby):
        with file.open("rb") as stream:
            text = stream.read(1 << 20).replace(b"\0", b"").lower()
        if (b"redirect" in text or b"profile" in text) and (file.name != "pyproject.toml" or b"commlayer" in text):
            return True
    return False


@functools.cache
def install() -> None:
    """Set the hooks. They read the settings when they are reached, and redirect nothing if ``redirect`` is off."""
    if "horovod.torch" in sys.modules and _is_on():
        warnings.warn(
            "redirect comes too late for horovod.torch. Import torch first, or use commlayer run.", stacklevel=1
        )
    targets = {f"horovod.torch{name}": f"commlayer.horovod{ours}" for name, ours in _HOROVOD.items()}
    imports.alias(targets | {"horovod.common.exceptions": "commlayer.horovod.exceptions"}, _is_on)
    imports.when_imported("horovod", _complete_horovod)
    imports.when_imported("torch.distributed", _replace_functions)
    imports.when_imported("torch.nn.parallel.distributed", _replace_constructor)
    one_world.watch_mpi4py()


@functools.cache
def _is_on() -> bool:
    from commlayer.core.settings import load_settings

    settings = load_settings({})
    return bool(settings["redirect"] or settings["profile"])


def _complete_horovod(package: Any) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("commlayer.horovod.runner").run(*args, **kwargs)

    if _is_on():
        package.run, package.__version__ = run, "0.28.1"


def _replace_functions(dist: Any) -> None:
    for name, redirected in (("init_process_group", _init_process_group), ("new_group", _new_group)):
        original = getattr(dist, name)
        imports.replace(original, _redirecting(original, redirected), within=("torch.distributed",))


def _replace_constructor(module: Any) -> None:
    original = module.DistributedDataParallel.__init__

    @functools.wraps(original)
    def constructor(*args: Any, **kwargs: Any) -> None:
        if _is_on():
            importlib.import_module("commlayer.nn.redirected").initialise(original, *args, **kwargs)
        else:
            original(*args, **kwargs)

    module.DistributedDataParallel.__init__ = constructor


def _redirecting(original: Callable[..., Any], redirected: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        asked = str(arguments.get("backend") or "undefined").lower()
        if {pair.rpartition(":")[2] for pair in asked.split(",")} <= _TORCH_BACKENDS and _is_on():
            return redirected(original, asked, arguments)
        result = original(*args, **kwargs)
        one_world.note_world(sys.modules["torch.distributed"].get_world_size())
        return result

    return wrapper


def _init_process_group(original: Callable[..., Any], asked: str, arguments: dict[str, Any]) -> None:
    from commlayer.core import world
    from commlayer.core.settings import ALGORITHMS
    from commlayer.launch import startup

    startup.init_for_torch(original, asked, arguments)
    if world.belongs_to_torch() and world.current().context.settings["algorithm"] != ALGORITHMS[0]:
        importlib.import_module("commlayer.nn.redirected").require_a_wrapper(world.current())


def _new_group(original: Callable[..., Any], asked: str, arguments: dict[str, Any]) -> Any:
    import torch.distributed as dist

    # Keep a gloo subgroup beside a default group on NCCL, since the program needs it for CPU tensors.
    is_kept = dist.is_initialized() and asked == "gloo" and dist.get_backend() != "commlayer"
    return original(**arguments if is_kept else arguments | {"backend": None, "pg_options": None})
