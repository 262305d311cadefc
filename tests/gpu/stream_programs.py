"""Programs that give a wrong value if a call is not ordered with the streams around it, or lets go of its memory.

Each runs on two ranks, and returns whether its values were right. On a real GPU, `late` holds a stream back.
"""

import torch
import torch.distributed as dist

import commlayer.horovod as hvd
from commlayer.core import staging

N = 1 << 12


def late(comm, value, count=N, dtype=torch.float32):
    """Return a temporary whose values the current stream is yet to write."""
    t = torch.zeros(count, dtype=dtype, device=comm.device)
    torch.cuda._sleep(5_000_000 * (1 + comm.rank))
    return t.add_(value)


def litter(comm, count=N):
    return [torch.full((count,), -7.0, device=comm.device) for _ in range(4)]


def holds(t, *values):
    return torch.equal(
        t.cpu().view(len(values), -1), torch.tensor(values).to(t.dtype)[:, None].expand(-1, t.numel() // len(values))
    )


def temporary_input(comm):
    work = comm.all_gather(late(comm, comm.rank + 1), async_op=True)
    others = [
        comm.all_reduce(late(comm, 1), "max", async_op=True),
        comm.all_reduce_many([late(comm, 1)], async_op=True),
    ]
    litter(comm)
    return holds(work.wait(), 1, 2) & holds(others[0].wait(), 1) & holds(others[1].wait()[0], 2)


def dropped_handle(comm):
    out = torch.zeros(2 * N, device=comm.device)
    comm.all_gather(late(comm, comm.rank + 1), out=out, async_op=True)
    last = comm.all_reduce(late(comm, 1), async_op=True)
    litter(comm)
    last.wait()
    return holds(out, 1, 2)


def replaced_data(comm):
    p = torch.nn.Parameter(late(comm, comm.rank + 1))
    work = comm.all_gather(p, async_op=True)
    p.data = torch.zeros(1, device=comm.device)
    litter(comm)
    return holds(work.wait(), 1, 2)


def waited_for_on_another_stream(comm):
    work = comm.all_gather(late(comm, comm.rank + 1), async_op=True)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        result = work.wait()
    litter(comm)
    torch.cuda.current_stream().wait_stream(other)
    return holds(result, 1, 2)


def result_read_on_a_slow_stream(comm):
    work = comm.all_gather(late(comm, comm.rank + 1), uneven=True, async_op=True)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        result = work.wait()
        torch.cuda._sleep(20_000_000)
        copy = result.clone()
    del work, result
    comm.all_gather(late(comm, -7), uneven=True, async_op=True).wait()
    torch.cuda.current_stream().wait_stream(other)
    return holds(copy, 1, 2)


def blocking_after_async(comm):
    t = late(comm, 2 * comm.rank + 1, dtype=torch.bfloat16)  # Its average ends with a kernel of commlayer's.
    work = comm.all_reduce(t, "avg", async_op=True)
    is_right = holds(comm.all_reduce(t), 4)
    work.wait()
    return is_right


def staged_in_chunks(comm):
    count = staging.CHUNK_BYTES // 4 + 6
    total, shares = comm.all_reduce(late(comm, comm.rank + 1, count)), late(comm, comm.rank + 1, count)
    gathered = comm.all_gather(comm.reduce_scatter(shares) + comm.rank, async_op=True).wait()
    return holds(total, 3) & holds(gathered, 3, 4) & holds(comm.broadcast(shares, 1), 2)


def messages(comm):
    """The receives write to one strided buffer, through a copy."""
    peer, buffer = 1 - comm.rank, late(comm, 0, 2 * N)[::2]
    works = [comm.send(late(comm, value), peer, async_op=True) for value in (1, 2)]
    works.append(comm.recv(buffer, peer, async_op=True))
    litter(comm)
    is_right = holds(comm.recv(buffer, peer).clone(), 2)
    for work in works:
        work.wait()
    return is_right & holds(buffer.clone(), 2)


def closing(comm):
    """When the library is shut down, this rank's calls have ended."""
    part, seen = comm.split(0), []
    part.all_reduce(late(comm, 1))
    t = late(comm, 1)
    part.all_reduce(t)
    ended, close = torch.cuda.current_stream().record_event(), part.context.adapter.close
    part.context.adapter.close = lambda: (seen.append(ended.query()), close())
    part.close()
    return seen == [True]


def through_the_bridge(comm):
    from commlayer.bridge import BridgeGroup

    if not hasattr(comm, "bridge"):
        comm.bridge = BridgeGroup(comm.split(0))
    out, peer = torch.zeros(2 * N, device=comm.device), 1 - comm.rank
    work = comm.bridge.all_gather_single(out, late(comm, comm.rank + 1), dist.AllreduceOptions())
    future = comm.bridge.allreduce([late(comm, 1)], dist.AllreduceOptions()).get_future()
    litter(comm)
    is_right = holds(future.wait()[0].clone(), 2) & (work.wait() and holds(out, 1, 2))
    works = [comm.bridge.recv([target := late(comm, 0)], peer), comm.bridge.send([late(comm, 5)], peer)]
    litter(comm)
    return is_right & (all(each.wait() for each in works) and holds(target, 5))


def as_horovod(comm):
    hvd.init()
    handles = hvd.allreduce_async(late(comm, comm.rank + 1)), hvd.allgather_async(late(comm, comm.rank + 1))
    litter(comm)
    return holds(hvd.synchronize(handles[0]), 1.5) & holds(hvd.synchronize(handles[1]), 1, 2)


def cupy_overwrites_its_input(comm):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        first, second, third = (cupy.full((N,), comm.rank + 1, cupy.float32) for _ in range(3))
        torch.cuda._sleep(5_000_000)
        gathered = comm.gather(first, 0)
        first.fill(-7)
        first.get()
        torch.cuda._sleep(5_000_000)
        if comm.rank == 0:
            comm.recv(second, 1)
        else:
            comm.send(second, 0)
            second.fill(-7)
            second.get()
        comm.all_gather(third, out=(out := torch.zeros(2 * N, device=comm.device)), async_op=True).wait()
        third.fill(-7)
        third.get()
        return holds(out, 1, 2) & (comm.rank == 1 or (gathered.get()[-1], second.get()[-1]) == (2, 2))


def cupy_temporary(comm):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        torch.cuda._sleep(5_000_000)
        work = comm.reduce_scatter(cupy.full((N,), comm.rank + 1, cupy.float32) * 2, "min", async_op=True)
    result = work.wait()
    with stream:
        cupy.full((N,), -7, cupy.float32).get()
    return bool(result.get().min() == result.get().max() == 2)


ON_TORCH = (
    temporary_input,
    dropped_handle,
    replaced_data,
    waited_for_on_another_stream,
    result_read_on_a_slow_stream,
    blocking_after_async,
    staged_in_chunks,
    messages,
    through_the_bridge,
    as_horovod,
)
ON_CUPY = (cupy_overwrites_its_input, cupy_temporary)


def on_a_side_stream(comm, program):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        return program(comm)
