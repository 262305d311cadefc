"""The compiled core. Tensors are addresses, sizes are in bytes, and every call releases the GIL and blocks."""

from collections.abc import Callable

MAX_RANKS: int
EVERY_RANK: int

def kernels() -> list[str]:
    """Name the instruction sets that this processor can reduce with, the fastest first."""

def segment_bytes(size: int, slot_bytes: int, ring_bytes: int, /) -> int: ...

class Channel:
    """One rank's mapping of a file that starts as `segment_bytes` of zeros. ``fd`` may be closed afterwards.

    A call that is asleep calls ``check`` several times a second, and ends with its exception. No call may follow
    that one. A collective whose ``signature`` or sizes differ between ranks raises ``mismatch`` on all of them, writes
    to no tensor, and leaves the channel usable. A call in a forked child, or a collective during another, raises
    ``misuse``.
    """

    def __new__(
        cls,
        fd: int,
        rank: int,
        size: int,
        slot_bytes: int,
        ring_bytes: int,
        kernels: str,
        check: Callable[[], object],
        mismatch: type[Exception],
        misuse: type[Exception],
    ) -> Channel: ...
    def broadcast(self, signature: int, nbytes: int, src: int, t: int, /) -> None: ...
    def all_gather(self, signature: int, out: int, t: int, nbytes: list[int], /) -> None: ...
    def all_to_all(self, signature: int, out: int, t: int, received: list[int], sent: list[int], /) -> None:
        """Raise BufferError on all ranks, and write nothing, if one expects another count than it is sent."""

    def reduce(self, signature: int, dtype: int, op: int, nbytes: int, dst: int, t: int, /) -> None: ...
    def reduce_scatter(self, signature: int, dtype: int, op: int, out: int, t: int, nbytes: list[int], /) -> None: ...
    def write(self, peer: int, address: int, nbytes: int, /) -> None:
        """Append to the stream to ``peer``. One thread at a time may use a stream, beside any other call."""

    def read(self, peer: int, address: int, nbytes: int, /) -> None: ...
