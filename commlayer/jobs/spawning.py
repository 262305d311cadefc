"""``spawn()`` and ``run_ranks()`` run a function on several ranks from one Python process. Each rank runs `serve`."""

from __future__ import annotations

import multiprocessing.spawn
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from commlayer import errors
from commlayer.core import pickles
from commlayer.core.settings import load_settings
from commlayer.errors import CommError, LaunchError
from commlayer.jobs.job import Failure, Job
from commlayer.launch import place, rendezvous
from commlayer.launch.launchers import detect
from commlayer.launch.startup import init

T = TypeVar("T")

# Freezing the objects of torch's import keeps the garbage collector from scanning them, which takes about a second.
_RANK = f"import gc; gc.disable(); import {__name__} as rank; gc.freeze(); gc.enable(); rank.serve()"

_loading_task = False


def spawn(fn: Callable[..., T], nprocs: int, args: Iterable[Any] = (), **settings: Any) -> list[T]:
    """Run ``fn(comm, *args)`` on ``nprocs`` new processes, and return the results in rank order.

    ``settings`` are those of `init`. The function, its arguments and its results must be picklable, or defined in a
    notebook. If a rank fails, the others are ended, and a `CommError` carries that rank's traceback.
    """
    with start(fn, nprocs, args, settings) as job:
        failure = job.wait()
        if failure is not None:
            raise error_of(job, failure)
        results = [job.folder / f"{rank}.result" for rank in range(nprocs)]
        for rank, result in enumerate(results):
            if not result.exists():
                raise CommError(f"spawn: rank {rank} exited before its function returned.")
        return [pickle.loads(result.read_bytes()) for result in results]


def run_ranks(fn: Callable[..., object], args: Iterable[Any] = (), nprocs: int = 1) -> None:
    """Replace ``torch.multiprocessing.spawn``: run ``fn(local_rank, *args)`` as ``nprocs`` ranks of this host.

    ``fn`` calls `init` itself. Under a launcher this process is already one of the ranks, so ``fn`` runs in it. Local
    rank 0 then acts as the parent: all ranks use its ``args``, and only it returns, once the others are done.
    """
    if not _loading_task and place.is_launched():
        if nprocs != (started := place.get_local_world_size()):
            raise LaunchError(
                f"The script asks for {nprocs} ranks on this host, but its launcher started {started}. "
                "Make the two equal, or run the script with plain python."
            )
        _as_launched_rank(fn, tuple(args))
        return
    with start(fn, nprocs, args, None) as job:
        if (failure := job.wait()) is not None:
            raise error_of(job, failure)


def _as_launched_rank(fn: Callable[..., object], args: tuple[Any, ...]) -> None:
    meeting = rendezvous.meet(rendezvous.place(None, None, None), None, load_settings({}))
    store, is_parent = meeting.store, meeting.local_rank == 0
    host = "one" if meeting.members is None else meeting.members.address
    if meeting.members is not None:
        meeting.members.directory.listener.close()
    parent = meeting.rank - meeting.local_rank
    if is_parent:
        store.set(f"args/{host}", bytes(pickles.dumps(args, meeting.key)))  # type: ignore[arg-type]
    try:
        fn(meeting.local_rank, *(args if is_parent else pickles.loads(store.get(f"args/{host}"), meeting.key, parent)))
    finally:
        store.add(f"done/{host}", 1)
    while is_parent and store.add(f"done/{host}", 0) < meeting.local_world_size:
        time.sleep(0.05)
    meeting.release_host()
    if not is_parent:
        sys.exit(0)


def start(fn: Callable[..., object], nprocs: int, args: Iterable[Any], settings: Mapping[str, Any] | None) -> Job:
    """Start the ranks without waiting for them. Without ``settings``, ``fn`` gets its rank and no communicator."""
    if _loading_task:
        raise LaunchError('spawn ran again while a rank imported your script. Call it under if __name__ == "__main__".')
    if not callable(fn):
        raise TypeError(f"spawn: fn is {fn!r}, not a function.")
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"spawn: nprocs is {nprocs!r}. Pass the number of ranks, 1 or more.")
    main = _way_to_main()  # A notebook's has none, so its functions and classes travel with their code.
    try:
        task = (pickle if main else cloudpickle).dumps((fn, tuple(args), None if settings is None else dict(settings)))
    except Exception as error:
        raise TypeError(
            f"spawn: fn and args must be picklable ({error}). Define fn at a module's top level."
        ) from error
    preparation = {"sys_path": sys.path, "sys_argv": sys.argv, **(main if b"__main__" in task else {})}
    arguments = dict(settings or {})
    config = arguments.pop("config", None)
    job = Job(nprocs, load_settings(arguments, config))
    try:
        (job.folder / "task").write_bytes(pickle.dumps((preparation, task, bool(main))))
        job.start(["-c", _RANK, str(job.folder)])
    except BaseException:
        job.close()
        raise
    return job


def error_of(job: Job, failure: Failure) -> CommError:
    """Turn a job's first failure into an error. A commlayer error keeps its type."""
    reports = sorted(job.folder.glob(f"{'*' if failure.rank is None else failure.rank}.error"), key=_written_at)
    if not reports:
        return CommError(f"spawn: {failure}.")
    kind, text = pickle.loads(reports[0].read_bytes())
    error: CommError = getattr(errors, kind, CommError)("")
    error.args = (f"spawn: rank {reports[0].stem} failed.\n\n{text}",)  # The constructor would shorten the traceback.
    return error


def _written_at(path: Path) -> int:
    return path.stat().st_mtime_ns


def _way_to_main() -> dict[str, Any]:
    """Return how ``multiprocessing.spawn.prepare`` can import the main module, if it can."""
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) is not None:
        return {"init_main_from_name": spec.name}
    file = Path(getattr(main, "__file__", None) or "")
    return {"init_main_from_path": str(file.absolute())} if file.is_file() else {}


def serve() -> None:
    """Run one rank's part of the task in the folder that the command line names."""
    global _loading_task
    folder, rank = Path(sys.argv[1]), detect().rank

    def record(suffix: str, value: object) -> None:
        scratch = folder / f"{rank}.partial"
        scratch.write_bytes(pickler.dumps(value))
        scratch.rename(scratch.with_suffix(suffix))

    comm, pickler = None, pickle
    try:
        preparation, task, has_main = pickle.loads((folder / "task").read_bytes())
        pickler, _loading_task = pickle if has_main else cloudpickle, True
        multiprocessing.spawn.prepare(preparation)
        try:
            fn, args, settings = pickle.loads(task)
        except AttributeError as error:
            raise LaunchError(
                f"A rank cannot import fn or args ({error}). Define them in a file, at its top."
            ) from None
        _loading_task = False
        if settings is None:
            fn(rank, *args)
            return
        comm = init(**settings)
        record(".result", fn(comm, *args))
        comm.close()
    except Exception as error:
        record(".error", (type(error).__name__, traceback.format_exc()))
        if comm is not None:
            comm.context.close(wait=False)
        sys.exit(1)
