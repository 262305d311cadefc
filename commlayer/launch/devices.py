"""Chooses a rank's GPU."""

from collections.abc import Sequence

from commlayer.errors import LaunchError


def device_index(local_rank: int, gpu_count: int, devices: Sequence[int] | None = None) -> int:
    """Return the index of a rank's GPU among the ``gpu_count`` that its process sees.

    ``devices`` lists an index for each local rank, and may repeat one. Without it a rank takes the GPU with its local
    rank's index, or the only one that it sees, as when the scheduler gives each task its own.
    """
    if gpu_count < 1:
        raise LaunchError(f'Local rank {local_rank} sees no GPU. Check CUDA_VISIBLE_DEVICES, or set device = "cpu".')
    if devices is None:
        if gpu_count == 1:
            return 0
        if local_rank >= gpu_count:
            raise LaunchError(
                f"Local rank {local_rank} has no GPU of its own: there are {gpu_count}. Start fewer ranks on this "
                f"host, or say how to share them, as with devices = {[r % gpu_count for r in range(local_rank + 1)]}."
            )
        return local_rank
    if local_rank >= len(devices):
        raise LaunchError(
            f"devices = {list(devices)} has no entry for local rank {local_rank}. List one GPU for each rank on a host."
        )
    if not 0 <= devices[local_rank] < gpu_count:
        raise LaunchError(
            f"devices gives local rank {local_rank} GPU {devices[local_rank]}, but it sees {gpu_count}, numbered "
            "from 0. The indices count within CUDA_VISIBLE_DEVICES."
        )
    return devices[local_rank]
