"""Bagua's data-parallel engine, running on a commlayer group."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from bagua.torch_api import bucket, communication
from bagua.torch_api.algorithms.bytegrad import ByteGradAlgorithm
from bagua.torch_api.algorithms.decentralized import DecentralizedAlgorithm
from bagua.torch_api.algorithms.gradient_allreduce import GradientAllReduceAlgorithm
from bagua.torch_api.algorithms.q_adam import QAdamAlgorithm
from bagua.torch_api.data_parallel.bagua_distributed import BaguaDistributedDataParallel

from commlayer.backend import ConfigError, Group, Replica, UnsupportedError, variables
from commlayer_bagua import algorithms, library


@contextlib.contextmanager
def _buckets_of_one_storage() -> Iterator[None]:
    """While Bagua makes buckets, let it skip the copy into one buffer only for tensors that share one already.

    Bagua takes any tensors that lie side by side for one buffer, but CUDA's allocator places separate ones so too.
    """
    are_adjacent = bucket.check_contiguous

    def fill_one_storage(tensors: Sequence[torch.Tensor]) -> bool:
        storages = {t.untyped_storage().data_ptr() for t in tensors}
        return storages == {tensors[0].data_ptr()} and bool(are_adjacent(tensors))

    bucket.check_contiguous = fill_one_storage
    try:
        yield
    finally:
        bucket.check_contiguous = are_adjacent


class _ProcessGroup:
    """The process group that Bagua's algorithms need. Bagua's own class infers hosts from GPU indices."""

    def __init__(self, group: Group) -> None:
        self.ranks = list(group.ranks)
        self.stream = torch.cuda.Stream(group.device, priority=-1)
        self.group = group
        self._communicators: dict[str, Any] = {}
        self._hosts = functools.cache(group.hosts)

    def _communicator(self, name: str, ranks: Sequence[int]) -> Any:
        if self.group.rank not in ranks:
            return communication.CommMember.NON_COMM_MEMBER
        if name not in self._communicators:
            self._communicators[name] = library.connect(self.group, ranks, f"{name}-{ranks[0]}", self.stream)
        return self._communicators[name]

    def get_global_communicator(self) -> Any:
        return self._communicator("global", range(self.group.world_size))

    def get_inter_node_communicator(self) -> Any:
        return self._communicator("inter", [members[0] for members in self._hosts()])

    def get_intra_node_communicator(self) -> Any:
        return self._communicator("intra", next(members for members in self._hosts() if self.group.rank in members))


class _Parameters(torch.nn.Module):
    """The module that Bagua sees. The parameters are in a submodule, since Bagua misnames those of a root module."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        super().__init__()
        self.replicated = torch.nn.ParameterList(parameters)

    def forward(self) -> None:
        """Do nothing. Bagua starts a step in this call's hooks."""


class _Inner(BaguaDistributedDataParallel):  # type: ignore[misc]
    """Bagua's engine, with no autotune server and no broadcast of its own."""

    def __init__(self, group: Group, replica: Replica, algorithm: Any) -> None:
        self._bucket_bytes = replica.bucket_bytes
        process_group = _ProcessGroup(group)
        communication._pg_group_ranks[process_group] = {rank: index for index, rank in enumerate(group.ranks)}  # noqa: SLF001
        name = f"{group.name}@{id(self)}"
        with variables({"LOCAL_RANK": group.device.index, "WORLD_SIZE": max(group.ranks) + 1, "BAGUA_AUTOTUNE": 0}):
            super().__init__(_Parameters(replica.parameters), list(replica.optimizers), algorithm, process_group, name)

    def _bagua_init_algorithm(self) -> None:
        # The async algorithm builds this group from Bagua's globals, so replace it.
        if hasattr(self.bagua_algorithm, "thread_group"):
            group = self.process_group.group
            if not isinstance(self.bagua_algorithm.thread_group, _ProcessGroup):
                self.bagua_algorithm.thread_group = _ProcessGroup(group.subgroup(range(group.world_size), "async"))
        with _buckets_of_one_storage(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Bagua's buckets use that class.
            super()._bagua_init_algorithm()

    def _bagua_broadcast_parameters(self) -> None:
        """Skip Bagua's broadcast, which would overwrite a sharded head's optimizer state. The wrapper has broadcast."""

    def _bagua_autotune_step(self) -> None: ...

    def _bagua_autotune_register_tensors(self) -> None: ...

    def _bagua_autotune_get_buckets(self) -> list[list[torch.Tensor]]:
        buckets: list[list[torch.Tensor]] = []
        room = 0
        for tensor in self._bagua_tensors:
            if room <= 0 or tensor.dtype is not buckets[-1][0].dtype:
                buckets.append([])
                room = self._bucket_bytes
            buckets[-1].append(tensor)
            room -= tensor.nbytes
        return buckets


def _needs_kernels(algorithm: Any) -> bool:
    if isinstance(algorithm, DecentralizedAlgorithm):
        return bool(algorithm.peer_selection_mode != "all")
    return not isinstance(algorithm, GradientAllReduceAlgorithm)


def _everyones_major_capability(group: Group) -> list[int]:
    """Exchange the GPUs' compute capabilities, so that ranks with different GPUs choose the same engine."""
    group.store.set(f"capability/{group.rank}", str(torch.cuda.get_device_properties(group.device).major))
    return [int(major) for major in group.store.multi_get([f"capability/{rank}" for rank in range(group.world_size)])]


def _obstacle(group: Group, replica: Replica, algorithm: Any) -> str | None:
    for parameter in replica.parameters:
        if parameter.dtype not in (torch.float32, torch.float16):
            return f"it has no {parameter.dtype}"
        if parameter.device != group.device:
            return f"a parameter is on {parameter.device}, not {group.device}"
    if getattr(algorithm, "peer_selection_mode", None) == "shift_one" and group.world_size % 2:
        return "it pairs an even number of ranks only"
    # The wheels have no PTX, only machine code up to sm_87. The sm_86 code also runs on 8.9.
    major = max(_everyones_major_capability(group))
    if major > 8 and _needs_kernels(algorithm):
        return f"{type(algorithm).__name__} needs Bagua's kernels, which do not run on compute capability {major}"
    # The algorithms that average weights put them all into one bucket.
    keeps_buckets = isinstance(algorithm, (GradientAllReduceAlgorithm, ByteGradAlgorithm, QAdamAlgorithm))
    if not keeps_buckets and len({parameter.dtype for parameter in replica.parameters}) > 1:
        return f"{type(algorithm).__name__} takes parameters of one dtype only"
    return None


def _has_a_substitute(group: Group, replica: Replica, algorithm: Any) -> bool:
    """Return whether commlayer's own algorithm may run instead. QAdam ignores gradients after its warm-up."""
    if isinstance(algorithm, DecentralizedAlgorithm) and replica.setting is not None:
        return not algorithm.hierarchical and (algorithm.peer_selection_mode == "shift_one" or group.world_size <= 2)
    return not isinstance(algorithm, QAdamAlgorithm) and getattr(algorithm, "average", True)


class BaguaEngine:
    def __init__(self, group: Group, replica: Replica) -> None:
        algorithm = algorithms.choose(replica, group)
        if obstacle := replica.obstacle or _obstacle(group, replica, algorithm):
            if not _has_a_substitute(group, replica, algorithm):
                raise ConfigError(
                    f"Bagua's engine cannot run this model: {obstacle}. torch's DDP could, but would give wrong "
                    f"results in place of this {type(algorithm).__name__}. Use gradient_allreduce, bytegrad or "
                    "decentralized, with none of the settings under [bagua]."
                )
            raise UnsupportedError(obstacle)
        for parameter in replica.parameters:
            # Otherwise the parameter keeps the name that an earlier wrapper gave it.
            vars(parameter).pop("_bagua_backend_tensor", None)
        #: Bagua's own wrapper calls its engine ``inner``, and ``bagua_algorithm.abort(model)`` looks for that name.
        self.inner = _Inner(group, replica, algorithm)
        self.bagua_algorithm = self.inner.bagua_algorithm
        self.listen(False)

    def listen(self, on: bool) -> None:
        self.inner.require_backward_grad_sync = on

    def start_step(self) -> None:
        self.inner.module()
        # Hold back Bagua's wait for its buckets until the last gradient. Bagua would queue it at the first gradient,
        # which under reentrant checkpointing belongs to an inner backward pass that ends too early.
        self.inner._is_post_backward_callback_queued = True  # noqa: SLF001

    def last_gradient_is_ready(self) -> None:
        self.inner._is_post_backward_callback_queued = False  # noqa: SLF001

    def close(self) -> None:
        self.inner._reset_algorithm_state()  # noqa: SLF001
        communication._pg_group_ranks.pop(self.inner.process_group, None)  # noqa: SLF001
