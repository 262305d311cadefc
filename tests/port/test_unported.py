"""What the port cannot be sure of stays, and is reported."""

import re
import textwrap

import pytest

from tests.port.porting import DDP, HEAD, INIT, after, ported

LEFT = {
    "dist.init_process_group('nccl', store=s, rank=0, world_size=1)": "has store=",
    "dist.init_process_group('nccl', pg_options=o)": "has pg_options=",
    "dist.init_process_group(*given)": "do not show",
    f"{INIT}from mpi4py import MPI\nf(MPI.COMM_WORLD.rank)": "needs mpiexec",
    "p.add_argument('--backend')\ndist.init_process_group(a.backend)\na.backend == 'gloo'": "need not be the backend",
    f"{INIT}x.cuda(0)": "every rank takes this same GPU",
    f"{INIT}x.to('cuda:1')": "every rank takes this same GPU",
    f"{INIT}d = torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')": "every rank takes this same GPU",
    f"{INIT}d = 'cpu' if not torch.cuda.is_available() else 'cuda:0'": "every rank takes this same GPU",
    f"{INIT}x.to(2 * dist.get_rank() + 1)": "not seen to be always this rank's GPU",
    f"{INIT}dist.monitored_barrier()": "gloo only",
    f"{INIT}torch.cuda.Stream()": "needs a GPU",
    f"{INIT}f(os.environ['SLURM_NODELIST'])": "not every launcher sets SLURM_NODELIST",
    f"{INIT}f(os.environ['HOROVOD_HOSTNAME'])": "not every launcher sets HOROVOD_HOSTNAME",
    f"{INIT}f(dist.get_backend() == 'gloo')": "need not be the backend",
    f"{INIT}c = torch.multiprocessing.spawn(f, join=False)": "spawn stays",
    f"{INIT}q = torch.multiprocessing.Queue()\ntorch.multiprocessing.spawn(f, (q,))": "share a queue",
    f"{INIT}t = torch.zeros(2)\ntorch.multiprocessing.spawn(f, (t,))": "a tensor that they share",
    f"{INIT}x.type(torch.cuda.LongTensor)": "torch.cuda.LongTensor needs a GPU",
    f"{INIT}f([os.environ[k] for k in ('SLURM_PROCID', 'SLURM_NTASKS')])": "one launcher's only",
    f"{INIT}assert 'MASTER_ADDR' in os.environ": "not every launcher sets MASTER_ADDR",
    f"{INIT}from mpi4py import MPI\nMPI.COMM_WORLD.bcast(x)": "needs mpiexec",
    f"{INIT}import apex\napex.parallel.DistributedDataParallel(m)": f"Write {DDP}",
    f"{INIT}f(env_int('RANK'))": "RANK is one launcher's only",
    "torch.nn.parallel.DistributedDataParallel(m)": "not seen to call init_process_group",
    "import accelerate\naccelerate.Accelerator()": "commlayer run --redirect",
}


@pytest.mark.parametrize("snippet", LEFT)
def test_what_is_not_safe_is_left_and_reported_at_its_new_line(tmp_path, snippet):
    _, report = after(tmp_path, snippet + "\n")
    lines = (tmp_path / "a.py").read_text().splitlines()
    assert lines[-1] == snippet.splitlines()[-1]
    assert re.search(rf"(?m)^a\.py:{len(lines)}: .*{re.escape(LEFT[snippet])}", report), report


def test_a_wrapper_that_cpu_ranks_would_miss_is_reported(tmp_path):
    wrap = "    m = torch.nn.parallel.DistributedDataParallel(m)\n"
    assert "would train apart" in after(tmp_path, f"{INIT}if torch.cuda.is_available():\n{wrap}")[1]
    assert "would train apart" not in after(tmp_path, f"{INIT}if torch.cuda.is_available():\n{wrap}else:\n{wrap}")[1]


def test_a_start_that_depends_on_a_flag_is_reported(tmp_path):
    flag = "p = argparse.ArgumentParser()\np.add_argument('--ddp', action='store_true')\nargs = p.parse_args()\n"
    assert "each will train alone" in after(tmp_path, f"{flag}if args.ddp:\n    {INIT}")[1]
    assert "each will train alone" not in after(tmp_path, f"{flag}if 'RANK' in os.environ:\n    {INIT}")[1]


def test_options_that_do_not_show_are_passed_on_and_reported(tmp_path):
    text, report = after(tmp_path, "dist.init_process_group('nccl', **more)\n")
    assert text == "commlayer.init(**more)"
    assert "options that do not show" in report


def test_processes_that_the_script_numbers_keep_their_ranks(tmp_path):
    kept = """
        def work(rank, size):
            os.environ["MASTER_PORT"] = "1"
            dist.init_process_group("gloo", rank=rank, world_size=size)
        for r in range(2):
            torch.multiprocessing.Process(target=work, args=(r, 2)).start()
        """
    text, report = after(tmp_path, kept)
    assert text == textwrap.dedent(kept).strip().replace('dist.init_process_group("gloo", ', "commlayer.init(")
    assert "numbers its own ranks" in report


@pytest.mark.parametrize("shared", ["", "import util\n"])
def test_a_group_that_other_code_started_is_ended_by_torch(tmp_path, shared):
    end = "dist.destroy_process_group()"
    files = {"a.py": f"{HEAD}{shared}{INIT}{end}\n", "b.py": f"{HEAD}{shared}start()\n{end}\n", "util.py": ""}
    texts, report = ported(tmp_path, files)
    assert texts["a.py"].endswith("commlayer.current().close()")
    assert (tmp_path / "b.py").read_text() == files["b.py"]
    assert re.search(r"(?m)^b\.py:\d+: this file stays", report), report


def test_a_group_is_followed_from_one_imported_file_to_another(tmp_path):
    files = {"a.py": "import up, down\n", "up.py": HEAD + INIT, "down.py": f"{HEAD}dist.destroy_process_group()\n"}
    assert ported(tmp_path, files)[0]["down.py"] == "commlayer.current().close()"
