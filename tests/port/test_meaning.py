"""A ported program keeps its meaning, or the line is left and reported. Every case is also ported twice."""

import textwrap

import pytest
import torch

from tests.port.porting import DDP, HEAD, INIT, after, contents, port, ported, reported, run_ported, write

DEVICE = "commlayer.get_device()"
LOCAL = 'int(os.environ["LOCAL_RANK"])'
WRAP = "torch.nn.parallel.DistributedDataParallel"
PARSER = "parser = argparse.ArgumentParser()\n"


def left(folder, snippet):
    return reported(folder, {"a.py": HEAD + textwrap.dedent(snippet) + "\n"})


@pytest.mark.parametrize("passed", ["--local-rank=3", "--local_rank=3"])
@pytest.mark.parametrize(
    "flags",
    [
        'parser.add_argument("--local_rank", type=int, dest="index")',
        'parser.add_argument("-l", "--local_rank", type=int, required=True, dest="index")',
        'parser.add_argument_group().add_argument(\n    "--local_rank",  # A.\n    type=int,\n    dest="index",\n)',
        'parser.add_argument("--local-rank", "--local_rank", type=int, dest="index")',
        "\n".join(f'parser.add_argument("--local{mark}rank", type=int, dest="index")' for mark in "_-"),
    ],
)
def test_both_spellings_of_the_local_rank_flag_are_accepted(tmp_path, monkeypatch, flags, passed):
    script = f"{PARSER}{flags}\nargs = parser.parse_args()\n{INIT}"
    after(tmp_path, script)
    assert run_ported(tmp_path, monkeypatch, passed)["args"].index == 3


@pytest.mark.parametrize(
    "line",
    [
        'def noise(size, on="cuda"): return torch.rand(size, device=on)',
        'def noise(size, *, on="cuda:0"): return torch.rand(size, device=on)',
        'class Options: target: str = "cuda"',
        'options = {"target": "cuda"}',
        'load(path, "cuda")',
        'load(path, "cuda" if fast else "cpu")',
        'x.to(getattr(options, "target", "cuda"))',
        'torch.set_default_device("cuda")',
        'torch.set_default_tensor_type("torch.cuda.FloatTensor")',
        'torch.Generator("cuda")',
        'x.to(f"cuda:{options.card}")',
        "x.cuda(options.card)",
        "def noise(size, on=0): return torch.rand(size, device=on)",
        "x.to(dist.get_rank() // 2)",
        'x.to(f"{options.kind}:{dist.get_rank()}")',
        "x.cuda(**options)",
        "pipeline(device=dist.get_rank())",
        "Wrapper(m, device_ids=[dist.get_rank()])",
        "f(**{'device_ids': [dist.get_rank()]})",
        "moved = map(torch.Tensor.cuda, batch)",
    ],
)
def test_a_gpu_that_does_not_move_with_the_model_is_reported(tmp_path, line):
    assert DEVICE in left(tmp_path, f"{INIT}model.cuda()\n{line}")[line]


def test_cuda_is_not_reported_where_it_places_nothing(tmp_path):
    lines = 'f(x.device.type == "cuda", torch.autocast("cuda"), torch.autocast(device_type="cuda"), t["cuda"])'
    assert left(tmp_path, f"{INIT}model.cuda()\n{lines}\ny.to(x.device)") == {}


def test_a_class_with_its_own_cuda_method_keeps_the_calls(tmp_path):
    own = "class Net(torch.nn.Module):\n    def cuda(self): self.table = self.table.to(x)\n"
    assert list(left(tmp_path, f"{own}{INIT}Net().cuda()")) == ["Net().cuda()"]


CHOICES = {
    "a flag": f'parser.add_argument("--card", type=int)\nif many: args.card = {LOCAL}\ncard = args.card',
    "a flag in an expression": f'parser.add_argument("--card")\ncard = {LOCAL} if many else args.card',
    "a variable's default": 'card = int(os.getenv("LOCAL_RANK", args.card))',
    "a number": f"card = 2\nif many: card = {LOCAL}",
    "another variable": f'card = int(os.environ["CARD"])\nif many: card = {LOCAL}',
    "a settings file": f"if many: config.card = {LOCAL}\ncard = config.card",
    "another caller": f"def pick(index): return index\npick({LOCAL})\ncard = pick(5)",
    "a parameter's default": f"def pick(index=5): return index\npick({LOCAL})\ncard = pick()",
    "a caller that is not in sight": f"def pick(index=0):\n  if many: index = {LOCAL}\n  return index\ncard = pick()",
    "a field": f"class A:\n  gpu = 3\n  def pick(self):\n    if many: self.gpu = {LOCAL}\n    return self.gpu\n"
    "card = A().pick()",
    "options that argparse did not make": f"if many: args.card = {LOCAL}\ncard = args.card",
    "an offset": f"card = {LOCAL} + 2",
    "a computed offset": f"card = 2 * first + {LOCAL}",
    "a multiple": f"card = {LOCAL} * 2",
    "a list from a flag": f'parser.add_argument("--devices", nargs="+")\ncard = args.devices[{LOCAL}]',
    "a loop": f"card = {LOCAL}\nfor card in range(4): f()",
    "an unpacked result": f"card = {LOCAL}\ncard, _ = elsewhere()",
}
USES = [
    "torch.cuda.set_device(card)",
    "a.cuda(card)",
    "b.to(card)",
    'c = torch.device("cuda", card)',
    'd = f"cuda:{card}"',
    "torch.load(p, map_location=lambda s, _: s.cuda(card))",
]


@pytest.mark.parametrize("choice", CHOICES)
def test_a_gpu_that_the_user_may_choose_stays(tmp_path, choice):
    found = left(tmp_path, "\n".join([INIT, CHOICES[choice], *USES, f"{WRAP}(m, device_ids=[card])"]))
    assert all("card stays" in found[use] for use in (*USES, f"{DDP}(m, device_ids=[card])"))


def test_the_current_gpu_stays_current_where_the_user_may_choose_it(tmp_path):
    uses = 'x.cuda(), x.to("cuda"), x.to(torch.device("cuda")), torch.cuda.current_device()'
    text, _ = after(tmp_path, f"{INIT}torch.cuda.set_device(options.card)\n{uses}\n")
    kind = f"{DEVICE}.type"
    assert text.endswith(f"x.to({kind}), x.to({kind}), x.to(torch.device({kind})), torch.cuda.current_device()")


def test_a_device_that_the_parent_makes_is_tied_to_no_gpu(tmp_path):
    snippet = f"def work(rank, device): {INIT}torch.multiprocessing.spawn(work, (torch.device('cuda'),))\n"
    assert after(tmp_path, snippet)[0].endswith(f"(work, (torch.device({DEVICE}.type),))")


def test_a_process_that_the_script_numbers_keeps_its_gpu(tmp_path):
    snippet = """
        def work(rank):
            model.cuda(rank)
            dist.init_process_group("nccl", rank=rank)
        torch.multiprocessing.spawn(work, join=False)
        """
    assert "rank stays" in left(tmp_path, snippet)["model.cuda(rank)"]


def test_one_launchers_branch_stays_its_own_in_a_script_that_runs_under_torchrun(tmp_path):
    quiet = 'if "SLURM_PROCID" in os.environ:\n    mute(int(os.environ["SLURM_PROCID"]))\n'
    assert 'if "SLURM_PROCID" in os.environ:' in after(tmp_path, INIT + quiet)[0]


def test_a_switch_to_the_cpu_keeps_its_effect(tmp_path):
    snippet = f"""
        wanted = torch.cuda.is_available() and options.fast
        x.to("cuda" if wanted else "cpu")
        where = {LOCAL} if wanted else "cpu"
        y.to(where)
        """
    assert list(left(tmp_path, INIT + textwrap.dedent(snippet))) == ["y.to(where)"]
    assert f'x.to({DEVICE} if wanted else "cpu")' in (tmp_path / "a.py").read_text()


def test_another_tensors_device_is_not_taken_for_the_ranks(tmp_path):
    snippet = f"class A:\n    def f(self):\n        self.device = {LOCAL}\n        mask.to(x.device)\n"
    text, report = after(tmp_path, INIT + snippet)
    assert text.endswith("mask.to(x.device)")
    assert "a.py:" not in report


def test_a_mask_of_gpus_stays(tmp_path):
    mask = 'os.environ["CUDA_VISIBLE_DEVICES"] = args.devices'
    assert "before the script starts" in left(tmp_path, f'parser.add_argument("--devices")\n{mask}\n{INIT}')[mask]
    assert "setting_flag" not in (tmp_path / "a.py").read_text()


@pytest.mark.parametrize(
    "thread",
    [
        "def work():\n    {}\nthreading.Thread(target=work).start()",
        "class Reader(threading.Thread):\n  def run(self):\n    {}",
        "def bind():\n    {}\nbind()\npool.submit(lambda: bind())",
    ],
)
def test_a_thread_still_takes_its_gpu(tmp_path, thread):
    call = "torch.cuda.set_device(local)"
    text, _ = after(tmp_path, f"{INIT}local = {LOCAL}\n{call}\n{thread.format(call)}\n")
    assert text.count("set_device") == 1
    assert f'if {DEVICE}.type == "cuda": torch.cuda.set_device({DEVICE})' in " ".join(text.split())


def test_a_set_up_that_may_be_skipped_does_not_replace_set_device(tmp_path):
    assert "set_device" in after(tmp_path, f"if not ready: {INIT}torch.cuda.set_device({LOCAL})\n")[0]


def test_the_gpu_is_still_taken_before_what_precedes_the_set_up(tmp_path):
    assert "set_device" in after(tmp_path, f"torch.cuda.set_device({LOCAL})\nbuild()\n{INIT}")[0]
    assert "set_device" not in after(tmp_path, f"torch.cuda.set_device({LOCAL})\nprint()\n{INIT}")[0]


GATES = {
    "if torch.cuda.is_available():": f"{{}}\n    {INIT}",
    "if many:": f"cards = torch.cuda.device_count()\nmany = cards >= 2\n{{}}\n    {INIT}",
    "if args.many:": f"if torch.cuda.device_count() > 1: args.many = True\n{{}}\n    {INIT}",
    "if h.cards > 1:": f"if torch.cuda.is_available(): h.cards = count()\n{{}}\n    {INIT}",
    "if several():": f"def several(): return torch.cuda.device_count() > 1\ndef go(): {INIT}{{}}\n    go()",
    "if torch.cuda.device_count() < 2:": f"def go():\n    {{}}\n        return\n    {INIT}",
    "if not torch.cuda.is_available():": f"{{}}\n    exit(alone())\n{INIT}",
    "if listed:": f"listed = os.getenv('CUDA_VISIBLE_DEVICES').split(',')[1:]\n{{}}\n    {INIT}",
    'if device.type == "cuda":': f"{{}}\n    {INIT}",
    "if torch.cuda.device_count() > 1:": f"{INIT}{{}}\n    m = {WRAP}(m)",
    "if torch.cuda.device_count() != 1:": f"{INIT}{{}}\n    s = torch.utils.data.DistributedSampler(d)",
    "if 1 < torch.cuda.device_count():": f"def w(r): {INIT}{{}}\n    torch.multiprocessing.spawn(w)\nelse:\n    w(0)",
}


@pytest.mark.parametrize("test", GATES)
def test_a_test_of_the_gpus_that_keeps_cpu_ranks_apart_is_reported(tmp_path, test):
    assert "Test commlayer.is_launched() instead" in left(tmp_path, GATES[test].format(test))[test]


def test_a_test_is_no_gate_if_both_its_branches_connect(tmp_path):
    assert left(tmp_path, f"if torch.cuda.is_available():\n    {INIT}else:\n    dist.init_process_group('gloo')") == {}


@pytest.mark.parametrize(
    "test",
    [
        "isinstance(layer, (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm))",
        "type(layer) is torch.nn.SyncBatchNorm",
        "isinstance(layer, NORMS)\nNORMS = (torch.nn.SyncBatchNorm,)",
        "isinstance(layer, Norm)\nNorm = torch.nn.SyncBatchNorm",
    ],
)
def test_a_test_for_torchs_norm_finds_converted_and_foreign_layers(tmp_path, monkeypatch, test):
    made = "made = torch.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.BatchNorm2d(3))"
    after(tmp_path, f"{INIT}def is_norm(layer): return {test}\n{made}\n")
    script = run_ported(tmp_path, monkeypatch)
    assert script["is_norm"](script["made"])
    assert script["is_norm"](torch.nn.SyncBatchNorm(3))


def test_a_test_for_torchs_norm_in_a_file_that_nothing_imports_counts(tmp_path):
    made = "m = torch.nn.SyncBatchNorm.convert_sync_batchnorm(m)"
    files = {"a.py": f"{HEAD}{INIT}{made}\n", "plugin.py": "import torch\nisinstance(m, torch.nn.SyncBatchNorm)\n"}
    assert "plugin.py may test for that class" in reported(tmp_path, files)[made]


@pytest.mark.parametrize(
    "test", [f"type(m) is {WRAP}", f"type(m) in (torch.nn.DataParallel, {WRAP})", f"wrap(n, {WRAP})"]
)
def test_a_wrapper_whose_exact_type_is_tested_stays_torchs(tmp_path, test):
    found = left(tmp_path, f"{INIT}m = {WRAP}(m, device_ids=[{LOCAL}])\nf({test})")
    assert "DDP stays torch's" in found[f'm = {WRAP}(m, device_ids=[{DEVICE}] if {DEVICE}.type == "cuda" else None)']


@pytest.mark.parametrize(
    "start",
    [
        "dist.init_process_group('hccl')",
        "dist.init_process_group('cpu:gloo,xpu:xccl')",
        "name = 'ucc' if fast else 'nccl'\ndist.init_process_group(name)",
        "parser.add_argument('--backend', choices=['nccl', 'ccl'])\ndist.init_process_group(args.backend)",
        "def go(name='xccl'):\n    dist.init_process_group(name)",
        "if intel: torch.xpu.set_device(0)\ndist.init_process_group()",
        "x.to(f'npu:{index}')\ndist.init_process_group(options.backend)",
    ],
)
def test_a_program_for_other_hardware_stays_whole(tmp_path, start):
    files = {"a.py": f"{HEAD}import b\n{start}\n", "b.py": f"{HEAD}x.to({LOCAL}), dist.barrier()\n"}
    assert "--redirect" in reported(tmp_path, files)[start.splitlines()[-1].strip()]
    assert contents(tmp_path) == {name: text.encode() for name, text in files.items()}


def test_a_device_of_any_type_keeps_its_type(tmp_path):
    uses = "x.to(f'{device_type}:{local}'), x.to(torch.device(options.kind, local))"
    assert after(tmp_path, f"{INIT}local = {LOCAL}\n{uses}\n")[0].endswith(uses)


@pytest.mark.parametrize(
    "script",
    [
        "import bagua.torch_api as b\nb.init_process_group()\n",
        "import deepspeed\ndeepspeed.init_distributed()\n",
        "import horovod.tensorflow as hvd\nhvd.init()\n",
        f"{HEAD}dist.init_process_group('xccl')\n",
    ],
)
def test_a_script_that_is_not_ported_does_not_read_as_ready(tmp_path, script):
    write(tmp_path, {"a.py": script})
    output = port(tmp_path, ".", "--to", "mpi", "--write").output
    assert "No script here starts commlayer" in output
    assert output.endswith("The port is not finished: 1 line is left for you.\n")


def test_files_with_nothing_distributed_are_not_touched(tmp_path):
    plain = {
        "net.py": "import torch\ndef mask(): return torch.ones(2).cuda()\n",
        "predict.py": (
            f"{HEAD}import net, start\n{PARSER}parser.add_argument('--backend', default='nccl')\n"
            "parser.add_argument('--local_rank')\ntorch.nn.SyncBatchNorm(2).to(args.gpu).cuda()\n"
        ),
        "alone.py": f"{HEAD}torch.cuda.set_device(1)\nos.environ['MASTER_PORT'] = '1'\nx.to(f'cuda:{{rank}}')\n",
    }
    files = {
        "start.py": f"{HEAD}def go(args):\n    args.gpu = {LOCAL}\n    {INIT}",
        "train.py": "import net, start\nstart.go(args)\nmodel.cuda()\n",
    }
    assert list(reported(tmp_path, plain | files)) == ["def mask(): return torch.ones(2).cuda()"]
    assert all((tmp_path / name).read_text() == text for name, text in plain.items())
    assert (tmp_path / "train.py").read_text().endswith(f"model.to({DEVICE})\n")


def test_a_script_that_reads_the_local_rank_flag_is_ported_though_its_set_up_is_not_in_sight(tmp_path):
    script = f"{HEAD}import start\n{PARSER}parser.add_argument('--local_rank')\nplugin.run(args.local_rank, x.cuda())\n"
    texts, _ = ported(tmp_path, {"a.py": script, "start.py": f"{HEAD}def go(): {INIT}"})
    assert "'--local-rank'" in texts["a.py"]
    assert texts["a.py"].endswith(f"x.to({DEVICE}))")


def test_one_run_makes_the_edits_that_its_own_edits_allow(tmp_path):
    text, _ = after(tmp_path, "dist.init_process_group('nccl', timeout=wait(int(os.environ['WORLD_SIZE'])))\n")
    assert text == "commlayer.init(timeout=wait(commlayer.get_world_size()))"
