"""Horovod's init and shutdown, its rank queries and its constants."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from commlayer import dynamo
from commlayer.core import world
from commlayer.environment import mpi_launcher
from commlayer.errors import ConfigError, UnsupportedError
from commlayer.horovod.matching import Matcher
from commlayer.launch import place, script_gpu, startup

Average, Sum, Adasum, Min, Max, Product = range(6)

_matcher: Matcher | None = None


class NotInitializedError(ConfigError, ValueError):
    """A ValueError too, since programs detect Horovod by catching that from ``hvd.rank()``."""


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Start the configured backend, or use the communicator that is open. A second call does nothing.

    ``comm`` may name all ranks, as a list or as an mpi4py communicator.
    """
    global _matcher
    if not _is_everyone(comm) or process_sets:
        _no_process_sets()
    if is_initialized():
        return
    if owns_world := not world.is_open():
        with script_gpu.chosen() as gpu:
            opened = startup.open_world({}, gpu=gpu)
        script_gpu.check_at_first_step(opened, carries_its_calls=True)
    _matcher = Matcher(world.current(), owns_world=owns_world)


def _is_everyone(comm: Any) -> bool:
    if comm is None or isinstance(comm, Iterable):
        return list(comm or ()) in ([], list(range(place.get_world_size())))
    from mpi4py import MPI

    is_like_world = comm.Compare(MPI.COMM_WORLD) == MPI.CONGRUENT and comm.Get_size() == place.get_world_size()
    return bool(comm == MPI.COMM_WORLD or is_like_world)


def shutdown() -> None:
    if _matcher is not None:
        _matcher.owned.close()


def is_initialized() -> bool:
    return _matcher is not None and not _matcher.is_closed


def matcher(process_set: Any = None) -> Matcher:
    if process_set is not None and process_set is not global_process_set:
        _no_process_sets()
    if _matcher is None or _matcher.is_closed:
        raise NotInitializedError("Horovod is not initialized. Call hvd.init() first.")
    return _matcher


def rank() -> int:
    return matcher().comm.rank


def size() -> int:
    return matcher().comm.world_size


def local_rank() -> int:
    return matcher().comm.local_rank


def local_size() -> int:
    return matcher().comm.local_world_size


def cross_rank() -> int:
    """Return this rank's index among the ranks that have its local rank, one on each host."""
    return _across_hosts().index(rank())


def cross_size() -> int:
    return len(_across_hosts())


@dynamo.untraced
def _across_hosts() -> list[int]:
    hosts = matcher().comm.context.group.hosts()
    return [members[local_rank()] for members in hosts if local_rank() < len(members)]


def mpi_built() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def mpi_enabled() -> bool:
    """Return whether mpi4py reaches all ranks, for which mpiexec must have started them."""
    return mpi_built() and (mpi_launcher() == "direct" or size() == 1)


def mpi_threads_supported() -> bool:
    if not mpi_enabled():
        return False
    from mpi4py import MPI

    return MPI.Is_initialized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE


def gloo_enabled() -> bool:
    return not mpi_enabled()


def gloo_built() -> bool:
    return dist.is_gloo_available()


def nccl_built() -> bool:
    return dist.is_nccl_available()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


class _AllRanks:
    process_set_id = 0
    rank, size = staticmethod(rank), staticmethod(size)

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def included(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "global_process_set"


global_process_set = _AllRanks()


def _no_process_sets(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError("Process sets are not available. For some of the ranks, use commlayer.current().split().")


ProcessSet = add_process_set = remove_process_set = _no_process_sets


def join(device: int = -1) -> NoReturn:
    raise UnsupportedError(
        "hvd.join() is not available. Give every rank the same number of steps, as DistributedSampler does. Where it "
        "only waits for the others, use hvd.barrier()."
    )
