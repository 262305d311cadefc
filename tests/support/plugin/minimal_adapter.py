"""A plug-in with the required primitives alone, on bytes alone, so that the core has to fill every gap."""

import torch.distributed as dist

from commlayer.backend import Backend


class Minimal(Backend):
    def __init__(self, group):
        super().__init__(group)
        self.gloo = dist.ProcessGroupGloo(group.store, group.rank, group.world_size, group.timeout)

    @classmethod
    def probe(cls):
        return "three calls of gloo"

    def broadcast(self, t, src):
        self.gloo.broadcast(t, src).wait()

    def all_gather(self, out, t):
        self.gloo.allgather([list(out.chunk(self.group.world_size))], [t]).wait()

    def all_to_all(self, out, t, recv_counts, send_counts):
        self.gloo.alltoall_base(out, t, recv_counts, send_counts).wait()
