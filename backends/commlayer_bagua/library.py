"""Loads Bagua, and makes its communicators.

Bagua's ``init_process_group`` is never called. It works once per process, takes GPUs from ``LOCAL_RANK``, and forks an
unauthenticated autotune server that listens on every interface. Its collectives and its engine need none of that.
"""

from __future__ import annotations

import importlib.util
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from commlayer.backend import BackendUnavailableError, Group, hard_deadline

_INSTALL = "python -m commlayer_bagua.install"


def load() -> Any:
    """Return ``bagua.torch_api.communication``."""
    installed = importlib.util.find_spec("bagua") is not None
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            "Bagua runs on NVIDIA GPUs only, and torch sees none.",
            "use a machine with a GPU" + ("" if installed else f", and there: {_INSTALL}"),
        )
    if not installed:
        raise BackendUnavailableError("Bagua is not installed.", _INSTALL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Bagua's old dependencies print many deprecation warnings.
            from bagua.torch_api import communication
    except Exception as error:
        fix = "python -c 'import torch; print(torch.cuda.nccl.version())' and put that NCCL on LD_LIBRARY_PATH"
        raise BackendUnavailableError(
            f"Bagua does not load ({error}).", fix if "nccl" in str(error) else _INSTALL
        ) from error
    return communication


def connect(group: Group, ranks: Sequence[int], key: str, stream: Any = None) -> Any:
    """Connect some of a group's ranks. Only those call this, whereas Bagua's ``new_group`` needs all."""
    from bagua_core import BaguaSingleCommunicatorPy as Communicator

    seconds = group.timeout.total_seconds() + 5  # Expire after the watchdog's report, which names the missing ranks.
    report = (
        f"commlayer.CommTimeoutError: after {seconds:g} s, Bagua has not connected rank {group.ranks[group.rank]} to "
        "its peers. Set NCCL_DEBUG=INFO to see which network interface NCCL tries."
    )
    stream = stream or torch.cuda.Stream(group.device, priority=-1)
    with group.using_interface("NCCL_SOCKET_IFNAME"), hard_deadline(seconds, report):
        if group.rank == ranks[0]:
            group.store.set(f"bagua/{key}", Communicator.generate_nccl_unique_id_str())
        # Wait for late ranks here, since Bagua holds the GIL while it connects, which stops the watchdog.
        arrived = group.store.add(f"bagua/{key}/arrived", 1)
        while arrived < len(ranks):
            time.sleep(0.005)
            arrived = group.store.add(f"bagua/{key}/arrived", 0)
        communicator = Communicator(
            rank=ranks.index(group.rank),
            nranks=len(ranks),
            device_id=group.device.index,
            stream_ptr=stream.cuda_stream,
            nccl_unique_id_str=group.store.get(f"bagua/{key}").decode(),
        )
    communicator.cuda_stream = stream
    return communicator
