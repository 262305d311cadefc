"""Plug-ins that go wrong. tests/conftest.py gives them their entry points."""

import os
import signal
import time

import torch
from minimal_adapter import Minimal

from commlayer.backend import Backend, ReduceOp


class Incomplete(Backend):
    probe, broadcast, all_gather = Minimal.probe, Minimal.broadcast, Minimal.all_gather


class Forgetful(Minimal):
    def __init__(self, group):
        pass


class Wrong(Minimal):
    """Rank 1's last element is off by one."""

    dtypes = (torch.uint8, torch.float32)
    reductions = {ReduceOp.SUM: (torch.float32,)}  # noqa: RUF012

    def all_reduce(self, t, op):
        self.gloo.allreduce([t]).wait()
        t[-1] += self.group.rank


class Crashes(Wrong):
    def all_reduce(self, t, op):
        if t.nbytes > 1024 and self.group.rank == self.group.world_size - 1:
            self.give_up()
        self.gloo.allreduce([t]).wait()

    def give_up(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(Crashes):
    def give_up(self):
        time.sleep(200)
