"""torch's NCCL group. Its kernels exchange files in SIMULATOR_FOLDER, and hang where the ranks' calls differ.

As in torch, an async call runs on a stream of the group's own, and keeps its tensors until any stream waits for it.
"""

import collections
import os
import time
import uuid
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

from simulated_gpu import memory, streams, tensors

DTYPES = {
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}
#: NCCL promises nothing about a NaN in max and min.
COMBINE = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MAX": torch.fmax, "MIN": torch.fmin}


def reduced(pieces, options):
    op = options.reduceOp.op.name
    total, *others = [piece * (1 / len(pieces)) for piece in pieces] if op == "AVG" else pieces
    for piece in others:
        total = COMBINE[op](total, piece)
    return total


def pointer(t):
    assert t.is_contiguous()
    assert t.dtype in DTYPES
    # DDP's own bookkeeping is on the GPU too, but the simulator cannot tell.
    return (t if memory.block_of(t) is None else tensors.for_a_kernel(t)).detach().as_strided((t.numel(),), (1,))


class Work(dist.Work):
    def __init__(self, stream, stash):
        super().__init__()
        self.stream, self.event, self.stash, self.outputs = stream, stream.record_event(), stash, stash[:1]

    def wait(self, timeout=None):
        streams.current_stream(self.stream.device).wait_event(self.event)
        self.stash = None
        return True

    def is_completed(self):
        return self.event.query()

    def get_future(self):
        future = torch.futures.Future(devices=[self.stream.device])
        with streams.use_stream(self.stream):
            future.set_result(self.outputs)
        return future


class Group(dist.ProcessGroup):
    class Options:
        _timeout = None

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self.prefix = Path(os.environ["SIMULATOR_FOLDER"], store.compare_set("id", "", uuid.uuid4().hex).decode())
        #: The stream of each communicator that has connected: the whole group's, and one for each pair of ranks.
        self.streams = {}
        #: The graphs that hold calls, which NCCL waits for before it closes.
        self.graphs = weakref.WeakSet()
        self.calls, self.messages = 0, collections.Counter()
        self.is_aborted, self.latest, self.label = False, streams.Event(), ""

    def connect(self, ranks):
        """The first call blocks the host until the others have made theirs."""
        if ranks not in self.streams:
            streams.refuse_in_a_capture("connecting")
            name = f"{self.prefix}-{len(ranks)}-{ranks[0]}-{ranks[-1]}-{type(ranks).__name__}"
            Path(f"{name}-{self.rank()}").touch()
            while not (self.is_aborted or all(Path(f"{name}-{rank}").exists() for rank in ranks)):
                time.sleep(0.002)
            self.streams[ranks] = streams.Stream()
        return self.streams[ranks]

    def kernel(self, name, sent, dtype, sources, finish):
        """Return a kernel that writes a file for each destination, and finishes once it has one from each source."""
        runs, is_running = 0, False
        if streams.capture is not None:
            self.graphs.add(streams.capture)

        def path(src, dst):
            return Path(f"{self.prefix}-{name}-{runs}-{src}-{dst}")

        def kernel():
            nonlocal runs, is_running
            for dst, piece in () if is_running else sent.items():
                (partial := Path(f"{path(self.rank(), dst)}-part")).write_bytes(bytes_of(piece))
                partial.rename(path(self.rank(), dst))
            is_running = True
            if not self.is_aborted:
                if not all(path(src, self.rank()).exists() for src in sources):
                    return False
                if not sources and any(path(self.rank(), dst).exists() for dst in sent):  # A send buffers nothing.
                    return False
                finish([taken(path(src, self.rank()), dtype) for src in sources])
            runs, is_running = runs + 1, False
            return None

        return kernel

    def collective(self, name, options, out, t, pieces, finish):
        everyone = range(self.size())
        own, caller = self.connect(everyone), streams.current_stream()
        stream = own if getattr(options, "asyncOp", True) else caller
        stream.wait_stream(caller)
        if self.latest.graph is (
            stream.recorder and streams.capture.name
        ):  # NCCL runs a communicator's calls in order.
            stream.wait_event(self.latest)
        self.calls += 1
        streams.log.add("library calls", name)
        target, source, size = pointer(out), pointer(t), 0 if name == "all_to_all" else t.nbytes
        sent, name = dict(enumerate(pieces(source))), f"{self.calls}-{name}-{size}"
        stream.launch(self.kernel(name, sent, t.dtype, everyone, lambda parts: finish(target, parts)))
        self.latest = stream.record_event()
        if memory.block_of(t) is None:
            stream.synchronize()
        return Work(stream, [out, t]) if stream is own else None

    def to_all(self, t):
        return [t] * self.size()

    def allreduce(self, tensors, options):
        (t,) = tensors
        return self.collective("all_reduce", options, t, t, self.to_all, lambda t, ps: t.copy_(reduced(ps, options)))

    def reduce(self, tensors, options):
        def finish(t, parts):
            return options.rootRank == self.rank() and t.copy_(reduced(parts, options))

        return self.collective("reduce", options, tensors[0], tensors[0], self.to_all, finish)

    def broadcast(self, tensors, options):
        (t,), root = tensors, options.rootRank
        return self.collective("broadcast", options, t, t, self.to_all, lambda t, parts: t.copy_(parts[root]))

    def _allgather_base(self, out, t, options=None):
        return self.collective("all_gather", options, out, t, self.to_all, joined)

    def allgather(self, outputs, inputs, options=None):
        self._allgather_base(out := inputs[0].new_empty(self.size(), *inputs[0].shape), inputs[0]).wait()
        for output, part in zip(outputs[0], out, strict=True):
            output.copy_(part)
        return Work(streams.current_stream(), outputs[0])

    def _reduce_scatter_base(self, out, t, options):
        def finish(out, parts):
            out.copy_(reduced(parts, options))

        return self.collective("reduce_scatter", options, out, t, lambda t: t.tensor_split(self.size()), finish)

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def alltoall_base(self, out, t, recv_counts, send_counts, options):
        return self.collective("all_to_all", options, out, t, lambda t: t.split(send_counts), joined)

    def message(self, t, src, dst):
        """Both directions between two ranks share a stream."""
        stream = self.connect((min(src, dst), max(src, dst)))
        stream.wait_stream(streams.current_stream())
        self.messages[src, dst] += 1
        streams.log.add("library calls", "send" if src == self.rank() else "recv")
        name, values = f"message-{self.messages[src, dst]}-{t.nbytes}", pointer(t)
        if src == self.rank():
            stream.launch(self.kernel(name, {dst: values}, t.dtype, (), lambda parts: None))
        else:
            stream.launch(self.kernel(name, {}, t.dtype, (src,), lambda parts: joined(values, parts)))
        return Work(stream, [t])

    def send(self, tensors, dst, tag):
        return self.message(tensors[0], self.rank(), dst)

    def recv(self, tensors, src, tag):
        return self.message(tensors[0], src, self.rank())

    def abort(self):
        """Freeing a communicator's memory waits for every kernel on the GPU, those of other communicators too."""
        self.is_aborted = True
        self.shutdown()

    def shutdown(self):
        streams.synchronize()
        while self.graphs:
            time.sleep(0.01)

    def _set_default_timeout(self, timeout):
        self.timeout = timeout

    def _get_sequence_number_for_group(self):
        return self.calls

    def getBackendName(self):
        return "simulated"

    def getGroupName(self):
        return self.label

    def setGroupName(self, name):
        self.label = name


def joined(out, parts):
    torch.cat(parts, out=out)


def bytes_of(t):
    return t.view(torch.uint8).numpy() if len(t) else b""


def taken(path, dtype):
    content = bytearray(path.read_bytes())
    path.unlink()
    return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
