"""Data parallelism."""

from __future__ import annotations

from typing import Any

import torch

from commlayer import bridge, compat
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.nn.partial_fc import PartialFC


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """torch's DDP, with its arguments, on the ranks and backend of ``comm``.

    ``device_ids`` and ``output_device`` are ignored for a module on the CPU, so one script serves both. The shard of
    a `PartialFC` inside ``module`` is neither broadcast nor averaged.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        comm: Communicator | None = None,
        **kwargs: Any,
    ) -> None:
        own_group = len(args) > 2 or kwargs.get("process_group") is not None or kwargs.get("device_mesh") is not None
        if own_group and comm is not None:
            raise TypeError("DistributedDataParallel: pass comm or torch's process_group, not both.")
        if not own_group:
            kwargs["process_group"] = bridge.process_group(comm or current())
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            device_ids = output_device = None
        if isinstance(module, PartialFC):
            raise TypeError("DistributedDataParallel: a PartialFC is sharded, not replicated. Wrap the backbone only.")
        heads = [name for name, part in module.named_modules(remove_duplicate=False) if isinstance(part, PartialFC)]
        if heads:
            compat.exclude_from_ddp(module, [f"{name}.weight" for name in heads])
        super().__init__(module, device_ids, output_device, *args, **kwargs)
