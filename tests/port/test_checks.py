"""``commlayer port --check``. In a snippet, a comment names the code that its line must get. No other line may."""

import re
import textwrap

import pytest

from tests.port.porting import HEAD, contents, port, write
from tests.support.programs import ROOT

BAGUA = "import bagua.torch_api as bagua\n"

WRONG = {
    "the port by hand": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=0)  # CL101
        def main(args):
            torch.cuda.set_device(args.local_rank)
            model = Net().cuda().with_bagua([optimizer], algorithm)
            total = logits.exp().sum(1)
            received = torch.zeros_like(total)
            bagua.allreduce(total, received, bagua.ReduceOp.SUM)  # CL102
            chunks = list((grad / total).chunk(bagua.get_world_size()))
            bagua.reduce_scatter(chunks, x.grad)  # CL103
            if bagua.get_rank() == 0:
                torch.save(model.module.state_dict(), "model.pt")  # CL104
        """,
    "unused results": """
        import horovod.torch as hvd
        from mpi4py import MPI
        def step(model, a, b):
            for p in model.parameters():
                bagua.allreduce(p.grad, torch.empty_like(p.grad))  # CL102
            out = torch.zeros_like(a).cuda()
            bagua.allreduce(a, out)
            a = out / 2
            out = torch.zeros_like(b)
            bagua.reduce(send_tensor=b, recv_tensor=out, dst=0)  # CL102
            hvd.allreduce(a)  # CL102
            dist.all_reduce(a.clone())  # CL102
            MPI.COMM_WORLD.Allreduce(a, a.clone())  # CL102
            return a + b
        """,
    "by way of other names": """
        class Saver:
            def __call__(self, backbone):
                if bagua.get_world_size() > 1:
                    save(backbone.module)  # CL104
        def main(local_rank, op=dist.ReduceOp.SUM):
            saver = Saver()
            saver(Net().with_bagua([optimizer], algorithm))
            result = x.clone()
            bagua.allreduce(x.data, result.data, op)  # CL102 CL109
            torch.cuda.set_device(dist.get_rank() + 2)  # CL105
            grads = [p.grad for p in parameters if p.grad is not None]
            for grad in grads:
                dist.all_reduce(grad)  # CL108
            [dist.all_reduce(p.grad) for p in parameters if p.grad is not None]  # CL108
            return x, local_rank
        parser.add_argument("--local_rank")  # CL101
        main(**vars(parser.parse_args()))
        """,
    "ranks and devices": """
        class Trainer:
            def __init__(self, rank, gpu):
                self.rank, self.gpu = rank, gpu
            def run(self):
                x.to(self.rank)  # CL105
                f(torch.device("cuda", self.rank))  # CL105
                f(f"cuda:{self.rank}")  # CL105
                torch.utils.data.DistributedSampler(data, 4, self.gpu)  # CL106
                device = torch.cuda.device(self.gpu)  # CL107
                x.to(device)
        Trainer(dist.get_rank(), gpu=int(os.environ["LOCAL_RANK"]))
        """,
    "an offset as the sampler's rank": """
        def work(rank):
            dist.init_process_group("nccl", rank=rank)
            gpu = rank + 2
            torch.utils.data.distributed.DistributedSampler(data, rank=gpu)  # CL106
        torch.multiprocessing.spawn(work)
        """,
    "collectives for some": """
        def is_main():
            return dist.get_rank() == 0
        def evaluate():
            if dist.is_initialized():
                dist.all_reduce(correct)
        def a():
            if is_main() and step % 10 == 0:
                dist.barrier()  # CL108
            if not args.distributed or is_main():
                evaluate()  # CL108
        def b():
            for p in model.parameters():
                if p.grad is not None:
                    bagua.allreduce_inplace(p.grad)  # CL108
        def c():
            for p in model.parameters():
                if p.grad is None:
                    continue
                dist.all_reduce(p.grad)  # CL108
        def d():
            import commlayer
            comm = commlayer.current()
            if comm.rank:
                return
            comm.broadcast(x)  # CL108
        """,
    "torch's habits": """
        from bagua.torch_api.data_parallel import DistributedDataParallel as DDP
        from torch.distributed import ReduceOp
        op = ReduceOp.MAX
        bagua.allreduce_inplace(x, op=dist.ReduceOp.AVG)  # CL109
        bagua.communication.allreduce_inplace(x, op)  # CL109
        DDP(model, device_ids=[0], optimizers=[optimizer])  # CL110
        DDP(model, broadcast_buffers=False)  # CL110
        """,
}
RIGHT = {
    "a flag that is not read": 'parser.add_argument("--local_rank", type=int)',
    "a flag that the launcher overrides": """
        parser.add_argument("--local_rank", type=int, default=0)
        args.local_rank = int(os.environ.get("LOCAL_RANK", args.local_rank))
        torch.cuda.set_device(args.local_rank)
        """,
    "a default from the launcher": """
        parser.add_argument("--local-rank", type=int, default=os.getenv("LOCAL_RANK", 0))
        torch.cuda.set_device(args.local_rank)
        """,
    "results that are used": """
        def f(x, out):
            bagua.allreduce(x, out)
            bagua.allreduce(x, x)
            total = torch.zeros_like(x)
            for _ in range(2):
                g(total, x)
                bagua.allreduce(x, total)
            parts = list(x.chunk(2))
            dist.reduce_scatter(out, parts)
            parts = torch.cat(parts)
            bagua.reduce_scatter(parts, out)
        def benchmark():
            a, b = torch.ones(9), torch.ones(9)
            bagua.allreduce(a, b)
            bagua.allreduce(a, b)
        """,
    "modules that exist": """
        model = model.with_bagua([optimizer], algorithm)
        save(model.module if hasattr(model, "module") else model)
        net = torch.nn.Linear(1, 1)
        net = bagua.data_parallel.DistributedDataParallel(net, device_ids=None, optimizers=[optimizer])
        save(net.module)
        """,
    "ranks in their places": """
        rank, local = dist.get_rank(), int(os.environ["LOCAL_RANK"])
        x.to(rank % torch.cuda.device_count()), x.cuda(local), torch.manual_seed(rank + 1)
        gpu = rank
        gpu %= 8
        x.to(gpu), torch.utils.data.DistributedSampler(data, int(os.environ["LOCAL_WORLD_SIZE"]), local)
        torch.utils.data.DistributedSampler(data, rank=rank)
        with torch.cuda.device(local):
            bagua.allreduce_inplace(x, bagua.ReduceOp.SUM)
        """,
    "one host, where the index is the rank": """
        def work(rank):
            dist.init_process_group("nccl", rank=rank)
            x.to(rank), torch.utils.data.DistributedSampler(data, rank=rank)
        torch.multiprocessing.spawn(work)
        """,
    "collectives for all": """
        rank = int(os.getenv("RANK", -1))
        def rank_0_goes_first():
            if rank not in (-1, 0):
                dist.barrier()
            download()
            if rank == 0:
                dist.barrier()
        def either_way():
            if rank == 0:
                dist.gather(x, parts)
                dist.send(x, 1)
            else:
                dist.gather(x)
            if rank != -1:
                dist.all_reduce(x)
            if rank < 2:
                dist.all_reduce(x, group=pair)
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            dist.all_reduce(p.grad)
        class FirstOn0:
            def __enter__(self):
                if rank != 0:
                    dist.barrier()
            def __exit__(self, *_):
                if rank == 0:
                    dist.barrier()
        def evaluate(distributed):
            if not distributed:
                return
            dist.all_reduce(x)
        if rank == 0:
            evaluate(False)
        """,
}


@pytest.mark.parametrize("case", [*WRONG, *RIGHT])
def test_findings(tmp_path, case):
    text = HEAD + BAGUA + textwrap.dedent((WRONG | RIGHT)[case])
    write(tmp_path, {"a.py": text})
    expected = [
        f"a.py:{n}: {code}" for n, line in enumerate(text.splitlines(), 1) for code in re.findall(r"CL\d+", line)
    ]
    result = port(tmp_path, "--check", "a.py")
    assert re.findall(r"(?m)^\S+ \S+", result.stdout) == expected
    assert result.exit_code == (case in WRONG)
    assert contents(tmp_path) == {"a.py": text.encode()}


def test_our_own_code_has_no_findings():
    result = port(ROOT, "--check", "examples", "benchmarks", "commlayer/nn")
    assert (result.exit_code, result.output) == (0, "")
