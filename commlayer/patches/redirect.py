"""The ``redirect`` setting: a program's own ``init_process_group`` and ``horovod.torch`` start the configured backend.

torch's DDP then follows the ``algorithm`` setting.

These patches are made before the program runs, so this module imports nothing heavy until one of them is reached.
They read the settings only then, and redirect nothing if ``redirect`` is off.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commlayer.launch import one_world
from commlayer.patches import imports

_HOROVOD = {
    **dict.fromkeys(("", ".mpi_ops", ".functions", ".sync_batch_norm"), ""),
    **{name: name for name in (".compression", ".optimizer", ".elastic")},
}
#: The backends to redirect. A program that asks for another, such as "fake" or a vendor's, keeps it.
_TORCH_BACKENDS = {"nccl", "gloo", "mpi", "undefined"}


def variables() -> dict[str, str]:
    """Return the variables that make these patches in a Python process, and in those that it starts."""
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def alias_horovod(_sys: object) -> None:
    if "horovod.torch" in sys.modules and _is_on():
        warnings.warn(
            "redirect comes too late for horovod.torch. Import torch first, or use commlayer run.", stacklevel=1
        )
    targets = {f"horovod.torch{name}": f"commlayer.horovod{ours}" for name, ours in _HOROVOD.items()}
    imports.alias(targets | {"horovod.common.exceptions": "commlayer.horovod.exceptions"}, _is_on)
    imports.when_imported("horovod", _complete_horovod)


@functools.cache
def _settings() -> Any:
    from commlayer.core.settings import load_settings

    return load_settings({})


def _is_on() -> bool:
    return bool(_settings().redirects)


def _complete_horovod(package: Any) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        from commlayer.horovod import runner

        return runner.run(*args, **kwargs)

    if _is_on():
        package.run, package.__version__ = run, "0.28.1"


def start_the_backend(dist: Any) -> None:
    for name, redirected in (("init_process_group", _init_process_group), ("new_group", _new_group)):
        original = getattr(dist, name)
        imports.replace(original, _redirecting(original, redirected), within=("torch.distributed",))


def follow_the_algorithm(module: Any) -> None:
    original = module.DistributedDataParallel.__init__

    @functools.wraps(original)
    def constructor(*args: Any, **kwargs: Any) -> None:
        if _is_on():
            from commlayer.patches import ddp

            ddp.initialise(original, *args, **kwargs)
        else:
            original(*args, **kwargs)
            if (algorithm := _settings()["algorithm"]) != "gradient_allreduce":
                from commlayer.patches import ddp

                ddp.remark_on(args[0], algorithm)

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
        from commlayer.patches import ddp

        ddp.require_a_wrapper(world.current())


def _new_group(original: Callable[..., Any], asked: str, arguments: dict[str, Any]) -> Any:
    import torch.distributed as dist

    # Keep a gloo subgroup beside a default group on NCCL, since the program needs it for CPU tensors.
    is_kept = dist.is_initialized() and asked == "gloo" and dist.get_backend() != "commlayer"
    return original(**arguments if is_kept else arguments | {"backend": None, "pg_options": None})
