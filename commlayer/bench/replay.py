"""``commlayer bench --replay``: predicts what a profile's calls would spend in transfer on a backend.

The calls are timed as the profile timed them. They are mixed in the program's proportions, with computation between
them as in the program, since a call takes longer once the caches are cold and the library's threads are asleep.
"""

from __future__ import annotations

import collections
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from commlayer.backend import ReduceOp
from commlayer.bench import timing
from commlayer.bench.results import Replayed
from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError
from commlayer.profile.report import label
from commlayer.profile.results import LONGEST_GAP_SECONDS, Calls, Profile
from commlayer.profile.timings import Timings
from commlayer.tables import printable

_LEAST_ROUNDS, _ROUNDS_AIMED_AT, _MOST_CALLS_IN_A_ROUND = 3, 10, 500
#: A rank that has waited for this long is asleep, so a longer wait would change nothing.
_LONGEST_LEAD_SECONDS = 0.002


def _all_to_all(comm: Communicator, t: Tensor, _op: str, uneven: bool) -> object:
    return comm.all_to_all(t, recv_splits=None if uneven else [len(t) // comm.world_size] * comm.world_size)


def _objects(comm: Communicator, t: Tensor, _op: str, _uneven: bool) -> object:
    return comm.all_gather_object(bytes(t.nbytes))


#: Makes each kind of call, given the communicator, the input, the op, and whether the ranks exchange row counts.
_CALLS: dict[str, Callable[[Communicator, Any, str, bool], object]] = {
    "all_reduce": lambda comm, t, op, _: comm.all_reduce(t, op),
    "DistributedDataParallel.backward": lambda comm, t, *_: comm.all_reduce(t),
    "reduce": lambda comm, t, op, _: comm.reduce(t, 0, op),
    "broadcast": lambda comm, t, *_: comm.broadcast(t),
    "all_gather": lambda comm, t, _, uneven: comm.all_gather(t, uneven=uneven),
    "reduce_scatter": lambda comm, t, op, _: comm.reduce_scatter(t, op),
    "all_to_all": _all_to_all,
    "gather": lambda comm, t, *_: comm.gather(t),
    "scatter": lambda comm, t, *_: comm.scatter(t),
    "all_reduce_many": lambda comm, ts, op, _: comm.all_reduce_many(ts, op),
    "broadcast_many": lambda comm, ts, *_: comm.broadcast_many(ts),
    "send": lambda comm, t, *_: comm.recv(t, 0) if comm.rank else comm.send(t, 1),
    "barrier": lambda comm, *_: comm.barrier(),
    "broadcast_object": lambda comm, t, *_: comm.broadcast_object(bytes(t.nbytes)),
    **dict.fromkeys(("all_gather_object", "split", "check"), _objects),
}


def read(path: Path) -> Profile:
    profile = Profile.read(path)
    if not profile.calls or profile.world_size < 2:
        raise ConfigError(f"{path} holds no call between ranks. Profile the program on two ranks or more.")
    for calls in profile.calls:
        is_message_between_two = calls.name != "send" or calls.ranks == 2
        if calls.name not in _CALLS or not is_message_between_two or not isinstance(_dtype(calls), torch.dtype):
            raise ConfigError(printable(f"{path} has a call that cannot be replayed: {label(calls, calls.ranks)}."))
    return profile


def memory_of(profile: Profile) -> int:
    """Return the bytes of one input of each kind."""
    return sum(calls.bytes // calls.count for calls in profile.calls)


def measure_all(profile: Profile, seconds: float, comm: Communicator, _heartbeat: timing.Call) -> list[Replayed]:
    kinds = profile.calls
    sizes = [comm.world_size if k.ranks == profile.world_size and k.name != "send" else k.ranks for k in kinds]
    sizes = [min(size, comm.world_size) for size in sizes]
    timings = comm.context.executor.timings = Timings(comm.device)
    groups = {size: comm.split(0 if comm.rank < size else None) for size in sorted(set(sizes))}
    comm.context.executor.timings = None
    timings.take(sys.maxsize)
    compute = _computation()
    steps = [_step(groups[size], calls, compute) for size, calls in zip(sizes, kinds, strict=True)]

    def transfers(order: list[int]) -> npt.NDArray[np.float64]:
        """Make these kinds of call, and return the shortest time among the ranks for each."""
        own = [(place, step) for place, index in enumerate(order) if (step := steps[index]) is not None]
        for place, step in own:
            step(is_last=place % sizes[order[place]] == comm.rank)
        timing.synchronise(comm.device)
        records = [record for channel in timings.take(sys.maxsize).values() for record in channel]
        records.sort(key=lambda record: record[2])  # Sort by the start.
        times = np.full(len(order), math.inf)
        times[[place for place, _ in own]] = [seconds for _, _, _, seconds, *_ in records]
        return -timing.slowest(comm, -times)

    # The first call of a kind connects and allocates, in the program too.
    first, order = transfers(list(range(len(kinds)))), _mixed(kinds, seconds / _ROUNDS_AIMED_AT)
    later: list[Any] = []
    start = time.perf_counter()
    while len(later) < _LEAST_ROUNDS or timing.slowest(comm, time.perf_counter() - start) < seconds:
        later.append(np.bincount(order, transfers(order), len(kinds)) / np.bincount(order, minlength=len(kinds)))
    totals = first + np.mean(later, 0) * [calls.count - 1 for calls in kinds]
    job = comm.backend, comm.device.type, comm.world_size
    return [
        Replayed(*job, label(calls, profile.world_size), calls.count, calls.bytes // calls.count, total)
        for calls, total in zip(kinds, totals.tolist(), strict=True)
    ]


def _dtype(calls: Calls) -> Any:
    return getattr(torch, calls.dtype or "uint8", None)


def _step(comm: Communicator | None, calls: Calls, compute: Callable[..., None]) -> Callable[..., None] | None:
    """Return a mean call of this kind, with the computation around it. None is for a rank that takes no part."""
    if comm is None:
        return None
    length = max(calls.bytes // calls.count // _dtype(calls).itemsize, 1)
    if calls.name == "all_to_all":
        length = math.ceil(length / comm.world_size) * comm.world_size
    t: Any = torch.zeros(length, dtype=_dtype(calls), device=comm.device)
    if calls.name.endswith("_many"):
        t = [part.clone() for part in t.tensor_split(min(max(calls.tensors // calls.count, 1), length))]
    op = calls.op if calls.op in list(ReduceOp) and calls.dtype else "sum"
    call = functools.partial(_CALLS[calls.name], comm, t, op, calls.uneven)
    gap, overlap = min(calls.gap_seconds / calls.count, LONGEST_GAP_SECONDS), calls.overlap_seconds / calls.count
    # The other ranks come early by their mean wait. A wait below the transfer's time is the profiled library's jitter.
    lead = min(max(calls.wait_seconds - calls.transfer_seconds, 0) / calls.count, gap, _LONGEST_LEAD_SECONDS)

    def step(*, is_last: bool) -> None:
        compute(gap if is_last else gap - lead)
        if overlap:
            work = comm.context.executor.submit(calls.name, call, ())
            compute(overlap, work.is_completed)
            work.wait()
        else:
            call()

    return step


def _mixed(kinds: Sequence[Calls], seconds: float) -> list[int]:
    """Return a round of about ``seconds``: the indices of the kinds, evenly mixed, and each at least once."""
    whole = sum(calls.transfer_seconds + calls.gap_seconds for calls in kinds)
    share = min(seconds / max(whole, seconds), _MOST_CALLS_IN_A_ROUND / sum(calls.count for calls in kinds))
    counts = [math.ceil(calls.count * share) for calls in kinds]
    places = sorted(((number + 0.5) / count, index) for index, count in enumerate(counts) for number in range(count))
    return [index for _, index in places]


def _computation() -> Callable[..., None]:
    """Return a function that keeps the processor and its caches busy for some seconds."""
    pieces = collections.deque(torch.ones(128, 2**15, device="cpu"))

    def compute(seconds: float, is_done: Callable[[], bool] = lambda: False) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end - 1e-5 and not is_done():
            pieces[0].neg_()
            pieces.rotate()

    return compute
