"""Backends such as ``shm+gloo``: one adapter works within each host, and another between hosts.

The ranks with the same index on their hosts form a rail. A collective combines a host's data locally, divides it among
the rails, and sends each rail's share between the hosts, so no byte enters a host twice. There are as many rails as the
smallest host has ranks. On a larger host, the rank with index ``i`` uses rail ``i % rails``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from commlayer.backend import DTYPES, Backend, Group, ReduceOp
from commlayer.core.arguments import even_splits
from commlayer.core.rows import counts_for_peer, primitive_for
from commlayer.core.transport import Transport
from commlayer.errors import BackendUnavailableError, CommError, MismatchError

#: An all-reduce or a broadcast uses one rail for each this many bytes, since a small tensor is faster as one message.
_BYTES_PER_RAIL = 64 * 1024
_PIECE_BYTES_PER_RAIL = 2**20


@functools.cache
def compose(inner: tuple[str, type[Backend]], outer: tuple[str, type[Backend]]) -> type[Backend]:
    """Make the adapter that uses ``inner`` within hosts and ``outer`` between them. Each is a name and an adapter."""
    for name, adapter in (inner, outer):
        if "cpu" not in adapter.runs_on or adapter.subgroup is Backend.subgroup or adapter.send is Backend.send:
            raise BackendUnavailableError(
                f"Each of its two parts must run on the CPU and have subgroups, send and recv of its own, and {name} "
                "does not.",
                f"use {name} by itself",
            )
    if inner[1].mpiexec_only:
        raise BackendUnavailableError(
            f"The first part works within a host, and {inner[0]} can only start on the whole job.", "name it second"
        )
    declared = {
        "inner": inner[1],
        "outer": outer[1],
        "names": (inner[0], outer[0]),
        "runs_on": tuple(device for device in inner[1].runs_on if device in outer[1].runs_on),
        "interruptible": inner[1].interruptible and outer[1].interruptible,
        "mpiexec_only": outer[1].mpiexec_only,
    }
    return type(f"{inner[1].__name__}And{outer[1].__name__}", (Hierarchy,), declared)


class _MismatchWithinHost(RuntimeError):
    """Calls differ within one host. This is no `MismatchError`, because the other hosts are still in the call."""


class Hierarchy(Backend):
    """The base of composed adapters. Their `Group.options` hold each part's options under the part's name."""

    inner: ClassVar[type[Backend]]
    outer: ClassVar[type[Backend]]
    names: ClassVar[tuple[str, str]]
    dtypes = DTYPES

    def __new__(cls, group: Group, network: Backend | None = None) -> Any:
        """Return the plain inner adapter for a group on one host, and the plain outer one for one rank on each host."""
        hosts = group.hosts()
        if len(hosts) == 1:
            return cls.inner(cls._for_inner(group))
        if len(hosts) == group.world_size:
            return network or cls.outer(cls._for_outer(group))
        return super().__new__(cls)

    def __init__(self, group: Group, network: Backend | None = None) -> None:
        """``network`` is the outer adapter over the whole group, if a parent group has connected it already."""
        self._parts: list[Transport] = []
        super().__init__(group)
        self._hosts = group.hosts()
        self._host_of = {rank: host for host, ranks in enumerate(self._hosts) for rank in ranks}
        self._host = self._host_of[group.rank]
        self._local_ranks = self._hosts[self._host]
        self._index = self._local_ranks.index(group.rank)
        self._rails = min(map(len, self._hosts))
        #: For each rail and host, the ranks whose data the rail carries. `_rail_order` flattens this.
        self._rail_ranks = [[ranks[rail :: self._rails] for ranks in self._hosts] for rail in range(self._rails)]
        self._rail_order = [rank for rail in self._rail_ranks for ranks in rail for rank in ranks]
        with contextlib.ExitStack() as undo:
            undo.callback(self.abort)
            self._network = self._add(network or self.outer(self._for_outer(group)))
            self._rail: Transport | None = None
            if self._index < self._rails:
                members = [ranks[self._index] for ranks in self._hosts]
                self._rail = self._add(self._network.adapter.subgroup(members, f"rail-{self._index}"))
            self._local = self._add(
                self.inner(self._for_inner(group.subgroup(self._local_ranks, f"host-{self._host}")))
            )
            undo.pop_all()

    @classmethod
    def _for_inner(cls, group: Group) -> Group:
        return dataclasses.replace(group, one_host=True, options=group.options[cls.names[0]])

    @classmethod
    def _for_outer(cls, group: Group) -> Group:
        return dataclasses.replace(group, options=group.options[cls.names[1]])

    def _add(self, part: Backend) -> Transport:
        self._parts.append(Transport(part))
        return self._parts[-1]

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass an interruption or a new timeout on to the parts, which do the waiting."""
        super().__setattr__(name, value)
        for part in self._parts if name in ("interruption", "group") else ():
            changed = dataclasses.replace(part.adapter.group, timeout=value.timeout) if name == "group" else value
            setattr(part.adapter, name, changed)

    @classmethod
    def probe(cls) -> str:
        return f"{cls.inner.probe()} within hosts; {cls.outer.probe()} between them"

    @classmethod
    def needs_mpiexec(cls, options: Mapping[str, Any]) -> bool:
        return cls.outer.needs_mpiexec(options[cls.names[1]])

    @classmethod
    def classify(cls, error: Exception) -> type[CommError]:
        return MismatchError if isinstance(error, _MismatchWithinHost) else cls.outer.classify(error)

    def reduces(self, primitive: str, dtype: torch.dtype, op: ReduceOp) -> bool:
        """Leave bool, complex numbers and most averages to `Routes`, which reduces them to the other cases."""
        # A half type's sum could overflow, so average the hosts' averages. That needs hosts of equal size.
        if op is ReduceOp.AVG:
            return dtype in (torch.float16, torch.bfloat16) and self._rails * len(self._hosts) == self.group.world_size
        return dtype is not torch.bool and not dtype.is_complex

    def broadcast(self, t: Tensor, src: int) -> None:
        self._set_signature("broadcast", t, src)
        counts, source = self._share_lengths(t), self._host_of[src]
        if source == self._host:
            self._within_host("broadcast", (t,), (self._local_ranks.index(src),))
            share = t.split(counts)[self._index]
        else:
            share = t.new_empty(counts[self._index])
        if self._rail is not None:
            self._rail.run("broadcast", (share,), (source,))
        if source != self._host:
            self._within_host(*_with_counts("all_gather", t, share, counts))

    def all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        """Pipeline the tensor in pieces, so that the host's steps overlap the network's."""
        self._set_signature("all_reduce", t, op)
        finish_previous = None
        for piece in t.split(self._rails * _PIECE_BYTES_PER_RAIL // t.element_size()):
            finish = self._start_all_reduce(piece, op)
            if finish_previous is not None:
                finish_previous()
            finish_previous = finish
        finish()

    def _start_all_reduce(self, t: Tensor, op: ReduceOp) -> Callable[[], None]:
        counts = self._share_lengths(t)
        share = t.new_empty(counts[self._index])
        self._within_host(*_with_counts("reduce_scatter", share, t, counts), op)
        pending = None if self._rail is None else self._rail.start("all_reduce", (share,), (), op)

        def finish() -> None:
            if pending is not None:
                pending.wait()
            self._within_host(*_with_counts("all_gather", t, share, counts))

        return finish

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self.all_gather_uneven(out, t, [len(t)] * self.group.world_size)

    def all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> None:
        self._set_signature("all_gather", out, counts)
        by_rail, by_host, by_local_rank = self._sums(counts)
        if len(self._local_ranks) > self._rails:  # The ranks without a rail hand their data to those with one.
            mine, t = t, t.new_empty(sum(by_local_rank))
            self._within_host("all_to_all", (t, mine), (by_local_rank, self._at_my_rail(len(mine))))
        share = t.new_empty(by_rail[self._index])
        if self._rail is not None:
            self._rail.run(*_with_counts("all_gather", share, t, by_host))
        gathered = torch.empty_like(out)
        self._within_host(*_with_counts("all_gather", gathered, share, by_rail))
        pieces = dict(zip(self._rail_order, gathered.split([counts[rank] for rank in self._rail_order]), strict=True))
        torch.cat([pieces[rank] for rank in range(len(counts))], out=out)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self.reduce_scatter_uneven(out, t, [len(out)] * self.group.world_size, op)

    def reduce_scatter_uneven(self, out: Tensor, t: Tensor, counts: list[int], op: ReduceOp) -> None:
        self._set_signature("reduce_scatter", t, counts, op)
        by_rail, by_host, by_local_rank = self._sums(counts)
        pieces, share = t.split(counts), t.new_empty(by_rail[self._index])
        ordered = torch.cat([pieces[rank] for rank in self._rail_order])
        self._within_host(*_with_counts("reduce_scatter", share, ordered, by_rail), op)
        has_spare_ranks = len(self._local_ranks) > self._rails
        reduced = t.new_empty(sum(by_local_rank)) if has_spare_ranks else out
        if self._rail is not None:
            self._rail.run(*_with_counts("reduce_scatter", reduced, share, by_host), op)
        if has_spare_ranks:
            self._within_host("all_to_all", (out, reduced), (self._at_my_rail(len(out)), by_local_rank))

    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> None:
        """Send straight over the network: each piece has one receiver, so combining pieces would save nothing."""
        self._network.run("all_to_all", (out, t), (tuple(recv_counts), tuple(send_counts)))

    def send(self, t: Tensor, dst: int) -> None:
        self._message("send", t, dst)

    def recv(self, t: Tensor, src: int) -> None:
        self._message("recv", t, src)

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        group = self.group.subgroup(ranks, name)
        network = None if len(group.hosts()) == 1 else self._network.adapter.subgroup(ranks, name)
        return type(self)(group, network)

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()

    def abort(self) -> None:
        while self._parts:
            self._parts.pop().close(abort=True)

    def _message(self, primitive: str, t: Tensor, peer: int) -> None:
        if self._host_of[peer] == self._host:
            self._local.run(primitive, (t,), (self._local_ranks.index(peer),))
        else:
            self._network.run(primitive, (t,), (peer,))

    def _share_lengths(self, t: Tensor) -> list[int]:
        """Return the length of each local rank's share of ``t``."""
        rails = max(1, min(self._rails, t.nbytes // _BYTES_PER_RAIL))
        return even_splits(len(t), rails) + [0] * (len(self._local_ranks) - rails)

    def _sums(self, counts: list[int]) -> tuple[list[int], list[int], tuple[int, ...]]:
        """Add up the ranks' counts in three ways.

        The results are the elements on each local rank's rail, this rail's elements for each host, and this rail's
        elements for each local rank. A rank without a rail carries nothing.
        """
        carried = [[sum(counts[rank] for rank in ranks) for ranks in rail] for rail in self._rail_ranks]
        carried += [[]] * (len(self._local_ranks) - self._rails)
        mine = tuple(counts[rank] if i % self._rails == self._index else 0 for i, rank in enumerate(self._local_ranks))
        return [sum(rail) for rail in carried], carried[self._index], mine

    def _at_my_rail(self, count: int) -> tuple[int, ...]:
        return counts_for_peer(self._index % self._rails, count, len(self._local_ranks))

    def _set_signature(self, primitive: str, t: Tensor, *arguments: object) -> None:
        """Set the inner adapter's signature, so that it refuses sizes that differ before it overruns a buffer."""
        self._local.adapter.signature = zlib.crc32(repr((primitive, t.dtype, len(t), arguments)).encode())

    def _within_host(
        self, primitive: str, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...], op: ReduceOp | None = None
    ) -> None:
        try:
            self._local.run(primitive, tensors, arguments, op)
        except MismatchError as error:
            if error is self.interruption:
                raise
            ranks = ", ".join(str(self.group.ranks[rank]) for rank in self._local_ranks)
            raise _MismatchWithinHost(f"the call differs between ranks {ranks}, which share a host") from error


def _with_counts(
    collective: str, out: Tensor, t: Tensor, counts: list[int]
) -> tuple[str, tuple[Tensor, Tensor], tuple[Any, ...]]:
    """Return the arguments of `Transport.run` for a collective's even or uneven form, whichever fits ``counts``."""
    primitive, arguments = primitive_for(collective, counts, ())
    return primitive, (out, t), arguments
