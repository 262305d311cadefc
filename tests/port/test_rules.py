"""What each rewrite makes of a snippet. Every case is also ported twice."""

import textwrap

import pytest

from tests.port.porting import DDP, HEAD, INIT, after, ported

LOCAL = 'local = int(os.environ["LOCAL_RANK"])\nprint(local)\n'
DEVICE = "commlayer.get_device()"


LINES = {
    "x.cuda()": f"x.to({DEVICE})",
    "x.cuda(local, True)": f"x.to({DEVICE}, non_blocking=True)",
    "x.cuda(non_blocking=True, device=local)": f"x.to({DEVICE}, non_blocking=True)",
    "x.to(local, torch.half)": f"x.to({DEVICE}, torch.half)",
    "x.to(dist.get_rank() % torch.cuda.device_count())": f"x.to({DEVICE})",
    "x.new_zeros(3, device='cuda')": f"x.new_zeros(3, device={DEVICE})",
    "torch.ones(1, device='cuda:%d' % local)": f"torch.ones(1, device={DEVICE})",
    "f('cuda:{}'.format(local), 'cuda:' + str(local))": f"f(str({DEVICE}), str({DEVICE}))",
    "f(torch.device(type='cuda', index=local))": f"f({DEVICE})",
    "f(torch.device('cuda' if torch.cuda.is_available() else 'cpu'))": f"f(torch.device({DEVICE}.type))",
    "f('cuda' if torch.cuda.is_available() else 'cpu')": f"f({DEVICE}.type)",
    "f(torch.device(f'cuda:{local}' if gpu else 'cpu'))": f"f(torch.device(str({DEVICE}) if gpu else 'cpu'))",
    "torch.load(p, {'cuda:0': f'cuda:{local}'})": f"torch.load(p, {{'cuda:0': str({DEVICE})}})",
    "torch.load(p, map_location=lambda s, _: s.cuda(local))": f"torch.load(p, map_location={DEVICE})",
    "with torch.cuda.device(local): f()": f"with torch.cuda.device({DEVICE}.index): f()",
    "torch.cuda.set_device(local); f()": "f()",
    "f(); torch.cuda.set_device(local)": "f()",
    "torch.cuda.synchronize()": f'if {DEVICE}.type == "cuda":\n    torch.cuda.synchronize()',
    "dist.barrier(device_ids=[local])": "dist.barrier()",
    "dist.new_group([0, 1], backend='nccl')": "dist.new_group([0, 1])",
    "dist.destroy_process_group()": "commlayer.current().close()",
    "torch.nn.parallel.DistributedDataParallel(m, [local], local, 1)": f"{DDP}(m, [{DEVICE}], None, 1)",
    "torch.nn.SyncBatchNorm(4)": "commlayer.nn.SyncBatchNorm(4)",
    "device = 'cuda' if wanted else 'cpu'": f"device = {DEVICE}.type if wanted else 'cpu'",
    "f(os.environ['SLURM_PROCID'])": "f(str(commlayer.get_rank()))",
    "f(int(os.getenv('WORLD_SIZE', '1')))": "f(commlayer.get_world_size())",
    "f(int(os.getenv('RANK') or os.getenv('PMI_RANK') or 0))": "f(commlayer.get_rank())",
    "f(int(os.environ.get('RANK', os.environ.get('SLURM_PROCID', 0))))": "f(commlayer.get_rank())",
    "f(1 + int(os.getenv('RANK', -1)))": "f(1 + (commlayer.get_rank() if commlayer.is_launched() else -1))",
    "f(int(os.environ.get('RANK', -1)) != -1)": "f(commlayer.is_launched())",
    "f(os.getenv('RANK', 0) == 0)": "f((str(commlayer.get_rank()) if commlayer.is_launched() else 0) == 0)",
    "f('RANK' not in os.environ.keys())": "f(not commlayer.is_launched())",
}
UNTOUCHED = [
    "x.to(torch.float16), x.to('cpu'), x.to(y), x.cpu()",
    "torch.autocast('cuda'), torch.amp.GradScaler(device='cuda')",
    "f(x.device == torch.device('cuda'), local + 1)",
    "isinstance(m, torch.nn.parallel.DistributedDataParallel)",
    "dist.all_reduce(x), dist.get_rank(), dist.new_group(backend='gloo'), dist.destroy_process_group(group)",
    "f(os.getenv('SLURM_JOB_ID'), os.environ['HOME'], torch.cuda.device_count())",
    "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'",
    "def f(dist, torch):\n    dist.init_process_group('nccl')\n    torch.cuda.set_device(local)",
]


@pytest.mark.parametrize(("line", "expected"), [*LINES.items(), *((line, line) for line in UNTOUCHED)])
def test_one_line(tmp_path, line, expected):
    text, _ = after(tmp_path, f"{INIT}{LOCAL}{line}\n")
    assert text == f"commlayer.init()\nlocal = commlayer.get_local_rank()\nprint(local)\n{expected}"


@pytest.mark.parametrize(
    ("imports", "init", "wrap"),
    [
        ("import torch as T", "T.distributed.init_process_group", "T.nn.parallel.DistributedDataParallel"),
        ("from torch import distributed as d, nn", "d.init_process_group", "nn.parallel.DistributedDataParallel"),
        (
            "from torch.distributed import *\nfrom torch.nn.parallel import *",
            "init_process_group",
            "DistributedDataParallel",
        ),
        (
            "from torch.distributed.distributed_c10d import init_process_group as go\n"
            "import torch.nn.parallel.distributed as p",
            "go",
            "p.DistributedDataParallel",
        ),
        (
            "import torch\ngo = torch.distributed.init_process_group\nW = torch.nn.parallel.DistributedDataParallel",
            "go",
            "W",
        ),
        ("from lib.aliases import dist, DDP", "dist.init_process_group", "DDP"),
        ("import lib.aliases", "lib.aliases.dist.init_process_group", "lib.aliases.DDP"),
        ("from lib.aliases import *", "dist.init_process_group", "DDP"),
    ],
)
def test_every_spelling(tmp_path, imports, init, wrap):
    aliases = "import torch.distributed as dist\nfrom torch.nn.parallel import DistributedDataParallel as DDP\n"
    texts, _ = ported(tmp_path, {"a.py": f"{imports}\n{init}('nccl')\nm = {wrap}(m)\n", "lib/aliases.py": aliases})
    aliases_here = "".join(line for line in f"{imports}\n".splitlines(keepends=True) if " = " in line)
    assert texts["a.py"] == f"{aliases_here}commlayer.init()\nm = {DDP}(m)"
    assert "import commlayer\n" in (tmp_path / "a.py").read_text()
    assert (tmp_path / "lib/aliases.py").read_text() == aliases


BLOCKS = {
    "launchers that return": (
        """
        def place():
            if "SLURM_PROCID" in os.environ:
                return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
            if "RANK" in os.environ:
                return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            return 0, 1
        rank, size = place()
        dist.init_process_group("nccl", rank=rank, world_size=size, timeout=LONG)
        """,
        """
        def place():
            if "SLURM_PROCID" in os.environ:
                return commlayer.get_rank(), commlayer.get_world_size()
            if commlayer.is_launched():
                return commlayer.get_rank(), commlayer.get_world_size()
            return 0, 1
        rank, size = place()
        commlayer.init(timeout=LONG)
        """,
    ),
    "slurm translated into torchrun's variables": (
        """
        if "SLURM_PROCID" in os.environ:
            os.environ.update(MASTER_ADDR=os.environ["SLURM_NODELIST"].split(",")[0], RANK=os.environ["SLURM_PROCID"])
        dist.init_process_group("nccl")
        """,
        "commlayer.init()",
    ),
    "an index that is only a device": (
        """
        def main():
            dist.init_process_group("nccl")
            device = dist.get_rank() % torch.cuda.device_count()
            torch.cuda.set_device(device)
            x.to(device), y.cuda(device)
        """,
        f"""
        def main():
            commlayer.init()
            device = commlayer.get_local_rank()
            x.to({DEVICE}), y.to({DEVICE})
        """,
    ),
    "-1 for no launcher": (
        """
        parser.add_argument("--local_rank", type=int, default=-1)
        if args.local_rank != -1:
            dist.init_process_group("nccl")
        """,
        """
        parser.add_argument("--local_rank", "--local-rank", type=int, default=commlayer.get_local_rank() if commlayer.is_launched() else -1)
        if args.local_rank != -1:
            commlayer.init()
        """,  # noqa: E501
    ),
    "a rank for each GPU": (
        """
        def work(rank, size):
            dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=size)
        cards = torch.cuda.device_count()
        torch.multiprocessing.spawn(work, (cards,), cards)
        """,
        """
        def work(rank, size):
            commlayer.init()
        cards = commlayer.device_count()
        commlayer.run_ranks(work, (cards,), cards)
        """,
    ),
    "a worker that is passed on": (
        """
        def work(rank):
            os.environ["MASTER_PORT"] = "1"
            dist.init_process_group("nccl", rank=rank)
        def start(fn):
            torch.multiprocessing.spawn(fn)
        start(work)
        """,
        "def work(rank):\n    commlayer.init()\ndef start(fn):\n    commlayer.run_ranks(fn)\nstart(work)",
    ),
    "the backend flag": (
        'parser.add_argument("--backend", default="nccl")\ndist.init_process_group(args.backend)\n',
        'parser.add_argument("--backend", action=commlayer.setting_flag("backend"))\ncommlayer.init()',
    ),
    "a test that acts": (
        f"{INIT}if prepare():\n    os.environ['MASTER_PORT'] = '1'\n",
        "commlayer.init()\nif prepare():\n    pass",
    ),
    "a test that only asks": (
        f"{INIT}if torch.cuda.is_available():\n    torch.cuda.set_device(dist.get_rank())\n",
        "commlayer.init()",
    ),
    "comments on arguments": (
        f"{INIT}torch.nn.parallel.DistributedDataParallel(\n    m,  # One.\n"
        "    output_device=dist.get_rank(),  # Two.\n)\n",
        f"commlayer.init()\n# Two.\n{DDP}(\n    m,  # One.\n)",
    ),
    "comments in what goes": (
        """
        def start():
            # One.
            os.environ["MASTER_PORT"] = "1"  # Two.
            dist.init_process_group(
                "nccl",  # Three.
            )  # Four.
            if gpu:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # Five.
        """,
        """
        def start():
            # One.
            # Two.
            # Three.
            commlayer.init()  # Four.
            # Five.
        """,
    ),
}


@pytest.mark.parametrize("case", BLOCKS)
def test_blocks(tmp_path, case):
    assert after(tmp_path, BLOCKS[case][0])[0] == textwrap.dedent(BLOCKS[case][1]).strip()


def test_ranks_are_followed_across_files_and_other_scripts_stay(tmp_path):
    files = {
        "train.py": "from lib import net, start\nlocal, rank = start.go()\nnet.Net(where=local)\n",
        "lib/start.py": f"{HEAD}def go():\n    {INIT}    return int(os.environ['LOCAL_RANK']), dist.get_rank()\n",
        "lib/net.py": "class Net:\n def __init__(self, where): self.n = where\n def f(self): x.to(self.n).cuda()\n",
        "demo.py": "from lib import net\nnet.x.cuda()\n",
    }
    texts, _ = ported(tmp_path, files)
    assert texts["lib/net.py"].endswith(f"x.to({DEVICE}).to({DEVICE})")
    assert (tmp_path / "demo.py").read_text() == files["demo.py"]


@pytest.mark.parametrize("exports", ["from .start import *", "from .missing import *\nfrom .start import *"])
@pytest.mark.parametrize("function", ["begin", "start"])
def test_a_call_is_followed_through_a_packages_star_imports(tmp_path, exports, function):
    files = {
        "pkg/__init__.py": f"{exports}\n",
        "pkg/start.py": f"{HEAD}def {function}():\n    {INIT}",
        "a.py": f"import pkg\npkg.{function}()\npkg.other()\nx.cuda()\n",
    }
    assert ported(tmp_path, files)[0]["a.py"].endswith(f"x.to({DEVICE})")


def test_modules_may_all_import_everything_from_each_other(tmp_path):
    stars = "".join(f"from m{number} import *\n" for number in range(15))
    files = {f"m{number}.py": stars for number in range(15)} | {"a.py": f"{HEAD}{stars}{INIT}x.cuda()\n"}
    assert ported(tmp_path, files)[0]["a.py"].endswith(f"x.to({DEVICE})")
