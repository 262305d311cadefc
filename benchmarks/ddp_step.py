"""Whole steps over the bridge, against the same steps on torch's own gloo: DDP, FSDP2 and tensor-parallel decoding.

    commlayer run -n 2 --backend mpi benchmarks/ddp_step.py

One job holds three copies of a model with 25M parameters, which take turns: on gloo, on gloo again, which shows the
noise, and over the bridge. A training step is the forward pass, the backward pass and SGD. A decoding step makes one
token. Each lasts until the slowest rank ends.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from rounds import measure
from torch.nn.parallel import DistributedDataParallel

import commlayer
from commlayer.backend import loopback_interface, variables

WIDTH, DECODER_WIDTH = 1024, 512


def layers(depth):
    return torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(depth))
    )


def trainer(model, batch_size):
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(batch_size, WIDTH)

    def step():
        optimizer.zero_grad()
        model(batch).abs().mean().backward()
        optimizer.step()

    return step


def ddp(group, batch_size, depth):
    return trainer(DistributedDataParallel(layers(depth), process_group=group), batch_size)


def fsdp2(group, batch_size, depth):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = layers(depth), DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return trainer(model, batch_size)


def decoding(group, batch_size, depth):
    """Megatron's MLP blocks: each rank holds a share of the hidden units, and each block ends in an all-reduce."""
    share, token = 2 * DECODER_WIDTH // group.size(), torch.randn(batch_size, DECODER_WIDTH)
    blocks = [
        torch.nn.Sequential(
            torch.nn.Linear(DECODER_WIDTH, share), torch.nn.GELU(), torch.nn.Linear(share, DECODER_WIDTH)
        )
        for _ in range(depth)
    ]

    @torch.inference_mode()
    def step():
        x = token
        for block in blocks:
            dist.all_reduce(partial := block(x), group=group)
            x = x + partial

    return step


STEPS = (("DDP", ddp, 8), ("DDP", ddp, 128), ("FSDP2", fsdp2, 8), ("decoding", decoding, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15, help="steps to time for each copy (%(default)s)")
    parser.add_argument("--layers", type=int, default=24, help="the depth of each model (%(default)s)")
    args = parser.parse_args()

    with commlayer.init(device="cpu") as comm, variables({"GLOO_SOCKET_IFNAME": loopback_interface()}):
        say = print if comm.rank == 0 else lambda *_: None
        groups = [dist.new_group(backend="gloo"), dist.new_group(backend="gloo"), dist.group.WORLD]
        say(f"{'':9}{'batch':>6}{'gloo, ms':>10}{comm.backend + ', ms':>14}{'ratio':>8}{'gloo to itself':>16}")
        for name, make, size in STEPS:
            steps = [make(group, size, args.layers) for group in groups]
            gloo, again, ours = np.median(measure(comm, steps, 0, at_least=args.rounds), axis=1)
            say(f"{name:9}{size:6}{gloo * 1e3:10.1f}{ours * 1e3:14.1f}{ours / gloo:8.2f}{again / gloo:16.2f}")


if __name__ == "__main__":
    main()
