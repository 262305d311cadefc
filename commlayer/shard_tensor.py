"""State-dict entries that tell torch.distributed.checkpoint which rows of a larger matrix they hold.

That package treats a plain tensor as a replica, and stores only one rank's. It asks a tensor that has
`ShardTensor`'s last three methods for its place in the whole, and can then load it on another number of ranks.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from commlayer import compat, shards

# The operations that copy a state dict, and so keep the mark. All others return plain tensors.
_COPIES = frozenset({"to", "cpu", "clone", "detach", "contiguous", "new_empty"})


class ShardTensor(Tensor):
    """A tensor that knows its rows' place in the whole matrix. It behaves, and is pickled, as a plain tensor."""

    #: The first row, and the number of rows in the whole matrix. None for a value that a load must not overwrite.
    place: tuple[int, int] | None

    @classmethod
    def mark(cls, value: Any, module: shards.Sharded) -> Any:
        """Mark a tensor that has the shape of the module's weight. Any other value is returned unchanged."""
        if type(value) is not Tensor or value.is_sparse or value.shape != module.weight.shape:
            return value
        return cls.at(value, module.place)

    @classmethod
    def at(cls, t: Tensor, place: tuple[int, int] | None) -> ShardTensor:
        marked = t.as_subclass(cls)
        marked.place = place
        return marked

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_copy = name in _COPIES and isinstance(args[0], cls)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            if not is_copy:
                return function(*args, **kwargs or {})
            return cls.at(function(args[0].as_subclass(Tensor), *args[1:], **kwargs or {}), args[0].place)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardTensor:
        # The memo keeps the plain view alive. If it were freed, the next view could reuse its id, and get its copy.
        return self.at(copy.deepcopy(self.as_subclass(Tensor), memo), self.place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def whole_shape(self) -> torch.Size:
        return self.shape if self.place is None else torch.Size([self.place[1], *self.shape[1:]])

    def _chunk(self) -> Any:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        start = 0 if self.place is None else self.place[0]
        return ChunkStorageMetadata(torch.Size([start, *[0] * (self.dim() - 1)]), self.shape)

    def __create_write_items__(self, name: str, _value: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        chunk = self._chunk()
        data = TensorWriteData(chunk, TensorProperties.create_from_tensor(self), self.whole_shape())
        item = WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        return [item] if len(self) else []

    def __create_chunk_list__(self) -> list[Any]:
        return [] if self.place is None or not len(self) else [self._chunk()]

    def __get_tensor_shard__(self, _index: object) -> Tensor:
        return self.as_subclass(Tensor)


def mark_state_dicts(optimizer: torch.optim.Optimizer) -> None:
    """Make an optimizer mark its shards' state in its state dict. Call this when a step or a load creates state."""
    with contextlib.suppress(AttributeError):  # A framework's wrapper around an optimizer may have no hooks.
        if not compat.has_state_dict_hook(optimizer, _mark_rows):
            optimizer.register_state_dict_post_hook(_mark_rows)


def _mark_rows(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Mark the optimizer's state for a shard, such as its momentum, as divided like the shard itself."""
    owners, state = shards.owners(), saved["state"]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for key, parameter in zip(keys, shards.parameters_of(optimizer), strict=False):
        if parameter in owners and key in state:
            state[key] = {name: ShardTensor.mark(value, owners[parameter]) for name, value in state[key].items()}
