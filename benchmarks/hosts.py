"""A composed backend beside bare gloo, on two network namespaces whose link is held to 1 Gbit/s. It needs root.

    python benchmarks/hosts.py

It prints the bytes that cross the link, the times of an all-reduce, and what the model in docs/performance.md gives.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
import torch.distributed as dist
from rounds import measure

import commlayer
from tests.support import clusters
from tests.support.programs import finished

MIB = 2**20
LINK_BYTES_PER_SECOND = 125e6 * 1448 / 1514  # What is left of 1 Gbit/s after the Ethernet, IP and TCP headers.


def link_bytes(comm, gloo):
    whole = torch.ones(comm.world_size * MIB // 4)
    part = whole.chunk(comm.world_size)[0].clone()
    calls = {
        "all_reduce": (lambda: dist.all_reduce(whole, group=gloo), lambda: comm.all_reduce(whole)),
        "all_gather": (
            lambda: dist.all_gather(list(whole.chunk(comm.world_size)), part, group=gloo),
            lambda: comm.all_gather(part, out=whole),
        ),
        "reduce_scatter": (
            lambda: dist.reduce_scatter(part, list(whole.chunk(comm.world_size)), group=gloo),
            lambda: comm.reduce_scatter(whole, out=part),
        ),
        "broadcast": (lambda: dist.broadcast(whole, 0, group=gloo), lambda: comm.broadcast(whole)),
    }
    yield f"| sent by a host, over the whole tensor | bare gloo | {comm.backend} |\n|---|---:|---:|"
    for name, pair in calls.items():
        shares = [max(comm.all_gather_object(clusters.bytes_sent(comm, call))) / whole.nbytes for call in pair]
        yield f"| `{name}` | {shares[0]:.2f} | {shares[1]:.2f} |"


def modelled(size, hosts, ranks_on_each, step_seconds, local_seconds_per_byte):
    """Return the seconds of an all-reduce of ``size`` bytes, as one ring of all ranks and on a composed backend."""

    def ring(members):
        return 2 * (members - 1) * (step_seconds + size / members / LINK_BYTES_PER_SECOND)

    # The host's steps overlap the network's, apart from one piece of 1 MiB a rank.
    return ring(hosts * ranks_on_each), ring(hosts) + min(size, ranks_on_each * MIB) * local_seconds_per_byte


def times(comm, gloo, args):
    def median(*calls):
        return np.median(measure(comm, calls, args.seconds, args.rounds), axis=1)

    # The model's two parameters are measured apart from the calls that it has to explain.
    tiny, large = torch.zeros(1), torch.zeros(4 * MIB)
    step_seconds = median(lambda: dist.all_reduce(tiny, group=gloo))[0] / (2 * (comm.world_size - 1))
    with comm.split(comm.rank // args.ranks) as host:
        local_seconds_per_byte = median(lambda: host.all_reduce(large))[0] / large.nbytes
    model = functools.partial(
        modelled, ranks_on_each=args.ranks, step_seconds=step_seconds, local_seconds_per_byte=local_seconds_per_byte
    )
    yield f"\nA ring's step takes {step_seconds * 1e3:.2f} ms. A host reduces {1e-9 / local_seconds_per_byte:.1f} GB/s."
    yield f"\n| all_reduce | bare gloo, ms | modelled | {comm.backend}, ms | modelled | speed-up |\n|---:{'|---:' * 5}|"
    for size in args.mebibytes:
        t = torch.zeros(int(size * MIB) // 4)
        bare, ours = median(functools.partial(dist.all_reduce, t, group=gloo), functools.partial(comm.all_reduce, t))
        flat, composed = model(t.nbytes, hosts=2)
        cells = " | ".join(f"{seconds * 1e3:.1f}" for seconds in (bare, flat, ours, composed))
        yield f"| {size:g} MiB | {cells} | {bare / ours:.2f} |"
    yield f"\n| predicted for 16 MiB | one ring, ms | {comm.backend}, ms | speed-up |\n|---:|---:|---:|---:|"
    for hosts in (8, 64):
        flat, composed = model(16 * MIB, hosts=hosts)
        yield f"| {hosts} hosts | {flat * 1e3:.0f} | {composed * 1e3:.0f} | {flat / composed:.2f} |"


def run_rank(args):
    with commlayer.init() as comm:
        with comm.context.group.using_interface("GLOO_SOCKET_IFNAME"):
            gloo = dist.new_group(backend="gloo")
        for line in (*link_bytes(comm, gloo), *times(comm, gloo, args)):
            if comm.rank == 0:
                print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="shm+gloo")
    parser.add_argument("--ranks", type=int, default=3, help="on each host")
    parser.add_argument("--mebibytes", type=float, nargs="+", default=[0.25, 1, 4, 16, 64])
    parser.add_argument("--seconds", type=float, default=3, help="for each size")
    parser.add_argument("--rounds", type=int, default=9, help="at least")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return run_rank(args)
    with tempfile.TemporaryDirectory() as folder, clusters.two_hosts(Path(folder)) as hosts:
        hosts.limit_to_a_gigabit()
        command = (Path(__file__).resolve(), *sys.argv[1:], "--as-rank")
        with hosts.launchers(args.backend, *command, ranks_on_each=args.ranks) as launchers:
            results = [finished(process, 1200) for process in launchers]
    print(*(done.stdout + done.stderr if done.returncode else done.stdout for done in results), sep="", end="")
    return any(done.returncode for done in results)


if __name__ == "__main__":
    sys.exit(main())
