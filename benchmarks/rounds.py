"""Times several ways of making a call in one job, in turns, so that the machine's drift hits all of them alike."""

import math

import numpy as np

from commlayer.bench.timing import slowest, time_calls


def measure(comm, contenders, budget, at_least=12, batch_seconds=0.002):
    """Return the seconds for one call, as an array of contenders by rounds.

    Each round times a batch of calls of each contender, in a new order. A batch takes as long as its slowest rank.
    """
    once = slowest(comm, [min(time_calls(comm, call, 2, lead_in=True) for _ in range(2)) / 2 for call in contenders])
    repeats = [math.ceil(batch_seconds / seconds) for seconds in once]
    times = np.empty((max(at_least, int(budget / (once @ np.add(repeats, 1)))), len(contenders)))
    orders = np.random.default_rng(0)
    for row in times:
        for column in orders.permutation(len(contenders)):
            row[column] = time_calls(comm, contenders[column], repeats[column], lead_in=True) / repeats[column]
    return slowest(comm, times).T
