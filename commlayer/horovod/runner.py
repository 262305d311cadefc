"""``horovod.run`` under the redirect."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from commlayer.errors import UnsupportedError
from commlayer.jobs.spawning import spawn

#: The options that only choose or tune Horovod's own launcher.
_IGNORED = frozenset({"use_gloo", "use_mpi", "mpi_args", "verbose", "disable_cache", "start_timeout"})


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    **options: Any,
) -> list[Any]:
    """Run ``func`` on new ranks of this host, and return the results in rank order."""
    if given := [name for name, value in options.items() if value is not None and name not in _IGNORED]:
        raise UnsupportedError(
            f"horovod.run has no {given[0]} here: it starts ranks on this host only. Use commlayer run for more."
        )
    # As hex, the task does not mention __main__, which spawn would import again. Horovod's scripts need no guard.
    task = cloudpickle.dumps((func, args, kwargs)).hex()
    return [cloudpickle.loads(each) for each in spawn(_call, np or num_proc, [task])]


def _call(_comm: object, task: str) -> bytes:
    func, args, kwargs = cloudpickle.loads(bytes.fromhex(task))
    result: bytes = cloudpickle.dumps(func(*args, **kwargs or {}))
    return result
