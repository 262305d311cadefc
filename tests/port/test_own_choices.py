"""What a script says about its ranks, address, backend and devices still counts after the port, or is reported."""

import re

import pytest
import torch

import commlayer
from commlayer.port import files
from tests.port.porting import DDP, HEAD, INIT, after, port, ported, reported, run_ported, write

DEVICE = "commlayer.get_device()"
WRAP = "torch.nn.parallel.DistributedDataParallel"
RANKS = 'rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])'


def with_flags(*flags):
    added = "".join(f"parser.add_argument({flag})\n" for flag in flags)
    return f"parser = argparse.ArgumentParser()\n{added}args = parser.parse_args()\n"


@pytest.mark.parametrize("default", ["1", "7", "None", "-1", "first_card()"])
def test_the_local_rank_flag_is_the_launchers_whatever_its_default(tmp_path, default):
    uses = f"torch.cuda.set_device(args.local_rank)\n{WRAP}(m.cuda(args.local_rank), device_ids=[args.local_rank])\n"
    text, report = after(tmp_path, with_flags(f'"--local_rank", type=int, default={default}') + INIT + uses)
    assert text.endswith(f"commlayer.init()\n{DDP}(m.to({DEVICE}), device_ids=[{DEVICE}])")
    assert report == "Changed a.py.\n"


@pytest.mark.parametrize(
    "choice",
    [
        "me = args.me",
        'me = args.me if args.me >= 0 else int(os.environ["RANK"])',
        'me = int(os.getenv("RANK", args.me))',
        'me = args.me * 1 + int(os.getenv("LOCAL_RANK", 0))',
    ],
)
def test_ranks_from_flags_still_count(tmp_path, monkeypatch, choice):
    start = 'dist.init_process_group("nccl", "tcp://head:1", rank=me, world_size=args.all)\n'
    script = with_flags('"--me", type=int', '"--all", type=int') + f"{choice}\n{start}"
    assert "numbers its own ranks" in after(tmp_path, script)[1]
    assert run_ported(tmp_path, monkeypatch, "--me=2", "--all=3")["INIT_CALLS"] == [
        {"init_method": "tcp://head:1", "rank": 2, "world_size": 3}
    ]


def test_a_world_size_that_is_not_the_launchers_still_counts(tmp_path):
    text, report = after(tmp_path, "dist.init_process_group('nccl', world_size=cfg.size)\n")
    assert text == "commlayer.init(world_size=cfg.size)"
    assert "world size still count" in report


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("args.meet", {"init_method": "file:///shared/here"}),
        ('"tcp://head:99"', {"init_method": "tcp://head:99"}),
        ('"env://"', {}),
        ("'tcp://' + os.getenv('MASTER_ADDR', '') + ':99'", {}),
    ],
)
def test_the_ranks_meet_where_the_script_says(tmp_path, monkeypatch, address, expected):
    after(tmp_path, with_flags('"--meet"') + f'dist.init_process_group("nccl", {address}, {RANKS})\n')
    assert run_ported(tmp_path, monkeypatch, "--meet=file:///shared/here")["INIT_CALLS"] == [expected]


@pytest.mark.parametrize(
    ("value", "stays"),
    [("args.head", True), ("options['head']", True), ("'10.1.2.3'", True), ("'localhost'", False)],
)
def test_an_address_that_no_launcher_knows_is_still_written(tmp_path, value, stays):
    writes = f"os.environ['MASTER_ADDR'] = {value}\nos.environ['MASTER_PORT'] = '99'\n"
    assert after(tmp_path, writes + INIT)[0] == f"{writes if stays else ''}commlayer.init()"


@pytest.mark.parametrize(
    "script",
    [
        "library = 'nccl'\nglobals().update(library='mpi')\ndist.init_process_group(library)",
        "library = 'nccl'\nexec(\"library = 'mpi'\")\ndist.init_process_group(library)",
        "def go(library='nccl'): dist.init_process_group(library)\ngo(**{'library': 'mpi'})",
        "def go(library='nccl'): dist.init_process_group(library)\nlist(map(go, ['mpi']))",
        "library = 'nccl'\nfor library in ['mpi']: dist.init_process_group(library)",
        "dist.init_process_group(os.getenv('UNSET_LIBRARY', 'mpi'))",
    ],
)
def test_a_backend_that_the_user_may_choose_still_counts(tmp_path, monkeypatch, script):
    assert "still chooses the backend" in after(tmp_path, f"{script}\n")[1]
    assert run_ported(tmp_path, monkeypatch)["INIT_CALLS"] == [{"backend": "mpi"}]


@pytest.mark.parametrize(
    ("arguments", "stays"),
    [
        ("go, args=given", True),
        ("go, args=('gloo', *given)", True),
        ("functools.partial(go, library=chosen)", True),
        ("go, args=(1, 'gloo')", False),
    ],
)
def test_a_backend_that_a_spawn_passes_unseen_still_counts(tmp_path, arguments, stays):
    worker = "import functools\ndef go(rank, size=1, library='nccl'):\n    dist.init_process_group(library)\n"
    text, report = after(tmp_path, f"{worker}torch.multiprocessing.spawn({arguments}, nprocs=2)\n")
    assert ("commlayer.init()" not in text, "still chooses the backend" in report) == (stays, stays)


@pytest.mark.parametrize(
    "script",
    [
        "library = 'nccl' if fast else 'gloo'\ndist.init_process_group(library)",
        "def go(library='gloo'):\n    dist.init_process_group(library)\ngo('nccl')",
        "dist.init_process_group(dist.Backend.NCCL)",
    ],
)
def test_a_backend_that_the_code_fixes_goes(tmp_path, script):
    text, report = after(tmp_path, f"{script}\n")
    assert "commlayer.init()" in text
    assert report == "Changed a.py.\n"


def test_the_device_neutral_form_is_ported(tmp_path, monkeypatch):
    script = """
        where = torch.accelerator.current_accelerator() or torch.device("cpu")
        library = dist.get_default_backend_for_device(where)
        dist.init_process_group(library)
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        torch.accelerator.synchronize()
        """
    assert after(tmp_path, script)[1] == "Changed a.py.\n"
    ran = run_ported(tmp_path, monkeypatch)
    assert (ran["where"], ran["INIT_CALLS"]) == (torch.device(commlayer.get_device().type), [{}])


@pytest.mark.parametrize("default", ["'cuda'", "torch.device('cuda')"])
def test_a_flags_device_is_not_chosen_where_the_flags_are_parsed(tmp_path, monkeypatch, default):
    assert '"cuda" stays a GPU' in after(tmp_path, with_flags(f"'--device', default={default}") + INIT)[1]
    assert str(run_ported(tmp_path, monkeypatch)["args"].device) == "cuda"


@pytest.mark.parametrize(
    "use", ["m.register_comm_hook(None, h)", "with m.join(): f()", "with torch.distributed.algorithms.Join([m]): f()"]
)
def test_a_wrapper_that_the_engine_cannot_replace_is_reported(tmp_path, use):
    found = reported(tmp_path, {"a.py": f"{HEAD}import b\n{INIT}m = {WRAP}(m)\n", "b.py": f"import torch\n{use}\n"})
    assert "neither the algorithm setting nor a backend's own engine" in found[f"m = {WRAP}(m)"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("torch.cuda.synchronize()", "needs a GPU"),
        ("wait()", "torch.cuda.synchronize needs a GPU"),
        ("torch.accelerator.synchronize()", "needs a GPU"),
        ("x = torch.cuda.current_device()", "needs a GPU"),
        ("x = x.pin_memory()", "needs a GPU"),
        ("with torch.cuda.device(x.device): f()", "needs a GPU"),
        ("log(scaler.state_dict()['scale'])", "get_scale()"),
        ("state = scaler.state_dict(); log(state['growth_factor'])", "get_scale()"),
    ],
)
def test_what_fails_on_cpu_ranks_is_reported_in_an_imported_file(tmp_path, line, advice):
    helper = f"import torch\nfrom torch.cuda import synchronize as wait\n{line}\nlog(options['scale'])\n"
    found = reported(tmp_path, {"a.py": f"{HEAD}import b\n{INIT}", "b.py": helper})
    assert list(found) == [line]
    assert advice in found[line]


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import firm.research.layers.mixing", ""),
        ("from firm.layers import mixing", ""),
        ("plugin = importlib.import_module(name)", "dist.barrier()"),
    ],
)
def test_a_file_that_ranks_may_import_under_another_name_is_reported(tmp_path, imports, call):
    project = {
        "a.py": f"{HEAD}{imports}\n{INIT}",
        "layers/mixing.py": f"{HEAD}x.cuda()\n{call}\n",
        "demo.py": "y.cuda()",
    }
    found = reported(tmp_path, project)
    assert list(found) == ["x.cuda()"]
    assert "no rank is seen to import it" in found["x.cuda()"]


@pytest.mark.parametrize(
    ("other", "is_started"),
    [
        ("import submitit\nif __name__ == '__main__':\n    submitit.SlurmExecutor('.').submit(lambda: a.go())", False),
        ("import submitit\ndef job(): a.go()\nif __name__ == '__main__':\n    executor.submit(job)", False),
        ("class Job:\n    def __call__(self): a.go()\nif __name__ == '__main__':\n    queue(Job())", False),
        ("def main(): a.go()\nif __name__ == '__main__':\n    app.run(main)", True),
        ("a.go()", True),
    ],
)
def test_only_a_script_that_becomes_a_rank_gets_a_launch_command(tmp_path, other, is_started):
    write(tmp_path, {"a.py": f"{HEAD}def go(): {INIT}", "b.py": f"import a\n{other}\n"})
    output = port(tmp_path, ".", "--to", "mpi", "--write").output
    assert re.findall(r"commlayer run .* (\S+)", output) == (["b.py"] if is_started else [])
    assert "No script here" not in output


@pytest.mark.parametrize(
    "line",
    [
        "import bagua.torch_api as b",
        "from bagua.torch_api.algorithms import bytegrad",
        "from bagua.torch_api import *",
        "import bagua_core",
        "b = importlib.import_module('bagua.torch_api')",
    ],
)
@pytest.mark.parametrize("start", ["import commlayer\ncommlayer.init()\n", INIT, ""])
def test_a_script_that_imports_bagua_is_not_finished(tmp_path, line, start):
    write(tmp_path, {"a.py": f"{HEAD}import importlib\n{line}\n{start}"})
    output = port(tmp_path, ".", "--write").output
    assert re.match(r"a\.py:\d: \S+ still needs Bagua", output)
    assert "The port is not finished" in output
    assert "--redirect" not in output


@pytest.mark.parametrize("joint", [" or ", " and ", " "])
@pytest.mark.parametrize("length", [files.DEEPEST - 10, 2500])
def test_a_long_chain_is_ported_or_left_alone(tmp_path, joint, length):
    chain = joint.join(["'a'"] * length)
    write(tmp_path, {"a.py": f"{HEAD}{INIT}x = {chain}\n", "b.py": HEAD + INIT})
    output = port(tmp_path, ".", "--write").output
    is_ported = ["commlayer.init()" in (tmp_path / name).read_text() for name in ("a.py", "b.py")]
    assert is_ported == [length < files.DEEPEST, True]
    assert ("CL001" in output) == (length > files.DEEPEST)


def test_a_test_of_the_ranks_index_is_no_test_for_a_gpu(tmp_path):
    script = f'{INIT}gpu = int(os.environ["LOCAL_RANK"])\nif gpu is not None:\n    torch.cuda.Stream()\n'
    assert list(reported(tmp_path, {"a.py": HEAD + script})) == ["torch.cuda.Stream()"]


def test_the_gpu_that_a_checkpoint_was_saved_on_is_not_reported(tmp_path):
    assert after(tmp_path, f"{INIT}torch.load(p, {{'cuda:%d' % 0: 'cpu'}})\n")[1] == "Changed a.py.\n"


def test_without_write_a_report_names_the_line_of_the_unchanged_file(tmp_path):
    lines = [*HEAD.splitlines(), "os.environ['MASTER_PORT'] = '1'", INIT.strip(), "os.environ['RANK'] = '0'"]
    lines += [f"m = {WRAP}(m.cuda(), device_ids=[3])", "x.cuda()", "torch.cuda.Stream()"]
    write(tmp_path, {"a.py": "\n".join(lines)})
    assert re.findall(r"(?m)^a\.py:(\d+)", port(tmp_path, ".").stderr) == ["7", "9"]


def test_a_test_for_one_launcher_is_reported_unless_another_branch_serves_the_rest(tmp_path):
    test = 'if "SLURM_PROCID" in os.environ:'
    branch = f'{HEAD}{INIT}{test}\n    me = int(os.environ["SLURM_PROCID"])\nelse:\n'
    assert "only under the launcher that sets SLURM_PROCID" in reported(tmp_path, {"a.py": f"{branch}    me = 0"})[test]
    assert ported(tmp_path, {"a.py": f'{branch}    me = int(os.environ["RANK"])'})[1] == "Changed a.py.\n"
