"""``all_reduce_many`` on 160 small tensors, against a loop of the library's own calls.

    commlayer run -n 2 --backend gloo benchmarks/many_tensors.py

The tensors are float32, of 64 to 2,048 elements, like a network's biases. The two take turns, and each time is the
slower rank's.
"""

import numpy as np
import torch

import commlayer
from commlayer.bench.cases import Case
from commlayer.bench.timing import bare_call, slowest, time_calls

TENSORS, ROUNDS = 160, 21


def main():
    with commlayer.init() as comm:
        tensors = [torch.zeros(64 << number % 6, device=comm.device) for number in range(TENSORS)]
        cases = [Case("all_reduce", "float32", commlayer.ReduceOp.SUM, t.nbytes, len(t)) for t in tensors]
        calls = [bare_call(comm, case, t, t) for case, t in zip(cases, tensors, strict=True)]
        if None in calls:
            raise SystemExit(f"The adapter for {comm.backend} offers no bare all_reduce.")
        contenders = [lambda: [call() for call in calls], lambda: comm.all_reduce_many(tensors)]
        times = [[time_calls(comm, contender, 1) for contender in contenders] for _ in range(1 + ROUNDS)]
        loop, many = np.median(slowest(comm, times)[1:], axis=0) * 1e3
        if comm.rank == 0:
            print(f"{comm.backend}: a loop {loop:.1f} ms, all_reduce_many {many:.1f} ms, speed-up {loop / many:.1f}")


if __name__ == "__main__":
    main()
