"""Times the collectives, on every rank."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from commlayer.bench import checking
from commlayer.bench.cases import COLLECTIVES, Case
from commlayer.bench.results import Result
from commlayer.core.communicator import Communicator
from commlayer.core.operands import DTYPE_NAMES

_LEAST_ROUNDS, _ROUNDS_AIMED_AT = 5, 12
_LONGEST_ROUND_SECONDS = 0.05

Call = Callable[[], object]


def measure_all(
    cases: Iterable[Case], seconds: float, bare: bool, comm: Communicator, heartbeat: Call
) -> Iterator[Result]:
    return (_measure(comm, case, seconds, bare, heartbeat) for case in cases)


def _measure(comm: Communicator, case: Case, seconds: float, bare: bool, heartbeat: Call) -> Result:
    """Time the case for about ``seconds``, and as long again for the library's own call, in alternating rounds."""
    collective = COLLECTIVES[case.collective]
    out, t = buffers(comm, case)
    ours = functools.partial(collective.call, comm, out, t, case.op)
    theirs = bare_call(comm, case, out, t) if bare else None
    contenders: list[Call] = [ours] if theirs is None else [ours, theirs]

    def calls_in_a_round(call: Call) -> tuple[int, float]:
        """Find how many calls fill a round, which also warms up."""
        call()  # The first call is not timed, since it connects and allocates.
        heartbeat()
        calls, aim = 1, min(seconds / _ROUNDS_AIMED_AT, _LONGEST_ROUND_SECONDS)
        while (taken := slowest(comm, [time_calls(comm, call, calls)])[0]) < aim / 2:
            calls = math.ceil(calls * min(aim / max(taken, 1e-9), 100))
        heartbeat()
        return calls, taken

    counts, durations = zip(*map(calls_in_a_round, contenders), strict=True)
    times = np.empty((len(contenders), max(round(seconds / max(durations)), _LEAST_ROUNDS)))
    for number in range(times.shape[1]):
        for which in range(len(contenders))[:: -1 if number % 2 else 1]:
            times[which, number] = time_calls(comm, contenders[which], counts[which]) / counts[which]
            heartbeat()
    quartiles = np.quantile(slowest(comm, times) * 1e6, [0.25, 0.5, 0.75], axis=1).T.tolist()
    low, median, high = quartiles[0]

    out.zero_()
    checking.fill(t, comm.rank, comm.world_size, case.op)
    result, pieces = ours(), collective.pieces(comm.rank, comm.world_size)
    wrong = checking.count_wrong(result, pieces, comm.world_size, case.op) if result is not None else 0
    heartbeat()
    algbw = case.size_bytes / median / 1e3
    return Result(
        backend=comm.backend,
        collective=case.collective,
        dtype=case.dtype,
        op=str(case.op or "none"),
        world_size=comm.world_size,
        size_bytes=case.size_bytes,
        time_us=median,
        algbw_gbps=algbw,
        busbw_gbps=algbw * collective.bus_factor(comm.world_size),
        wrong=int(comm.all_gather(np.array([wrong])).sum()),
        device=comm.device.type,
        count=case.count,
        time_low_us=low,
        time_high_us=high,
        rounds=times.shape[1],
        calls_per_round=counts[0],
        bare_time_us=quartiles[1][1] if theirs is not None else None,
    )


def buffers(comm: Communicator, case: Case) -> tuple[Tensor, Tensor]:
    """Return the output and the input. They hold zeros, so that repeated in-place reductions cannot overflow."""
    collective, dtype = COLLECTIVES[case.collective], DTYPE_NAMES[case.dtype]
    lengths = {"whole": case.size_bytes // dtype.itemsize, "share": case.count}
    t = torch.zeros(lengths[collective.sends], dtype=dtype, device=comm.device)
    return t if collective.receives is None else t.new_zeros(lengths[collective.receives]), t


def bare_call(comm: Communicator, case: Case, out: Tensor, t: Tensor) -> Call | None:
    """Return the library's own call, or None if the library cannot make it or would get it wrong."""
    adapter = comm.context.adapter
    declared = adapter.dtypes if case.op is None else adapter.reductions.get(case.op, ())
    return adapter.bare(case.collective, out, t, case.op) if t.dtype in declared else None


def time_calls(comm: Communicator, call: Call, calls: int, *, lead_in: bool = False) -> float:
    """Return this rank's seconds for all the calls, from a common start until its device is idle.

    With ``lead_in``, one untimed call follows the barrier, to wake the library's threads and fill the cache.
    """
    synchronise(comm.device)
    comm.barrier()
    if lead_in:
        call()
        synchronise(comm.device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronise(comm.device)
    return time.perf_counter() - start


def slowest(comm: Communicator, seconds: npt.ArrayLike) -> npt.NDArray[np.float64]:
    """Return the maximum over ranks. A gather makes the ranks agree even if the backend's reductions are wrong."""
    highest: npt.NDArray[np.float64] = comm.all_gather(np.array([seconds], np.float64)).max(0)
    return highest


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
