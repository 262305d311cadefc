"""A Horovod script's import changes, and nothing else."""

import pytest

import commlayer.horovod
from tests.port.porting import HEAD, INIT, after, port, reported, write

BODY = "hvd.init()\ntorch.cuda.set_device(hvd.local_rank())\nmodel.cuda()\n"
SPELLINGS = {
    f"import horovod.torch as hvd  # Ours.\n{BODY}": f"import commlayer.horovod as hvd  # Ours.\n{BODY}",
    "import os, horovod.torch as h\n": "import os, commlayer.horovod as h\n",
    "from horovod import torch as hvd; f()\n": "import commlayer.horovod as hvd; f()\n",
    "from horovod.torch import init, rank as r\n": "from commlayer.horovod import init, rank as r\n",
    "from horovod.torch import *\ninit()\n": "from commlayer.horovod import *\ninit()\n",
    "from horovod.torch.mpi_ops import Sum\n": "from commlayer.horovod import Sum\n",
    "from horovod.torch.compression import Compression\n": "from commlayer.horovod import Compression\n",
    "from horovod.torch import mpi_ops\nmpi_ops.size()\n": "import commlayer.horovod as mpi_ops\nmpi_ops.size()\n",
    "def f():\n    import horovod.torch as hvd\n": "def f():\n    import commlayer.horovod as hvd\n",
}


@pytest.mark.parametrize("script", SPELLINGS)
def test_every_spelling_of_the_import(tmp_path, script):
    assert reported(tmp_path, {"a.py": script}) == {}
    assert (tmp_path / "a.py").read_text() == SPELLINGS[script]


MISSING = {
    "op = hvd.Adasum if fast else hvd.Average": "has no Adasum. Use op=hvd.Average",
    "hvd.join()": "has no join",
    "group = hvd.add_process_set([0, 1])": "split(color)",
    "hvd.allreduce(x, process_set=group)": "has no process_set",
    "hvd.init([0, 1])": "has no process_set",
    "state = hvd.elastic.TorchState(model)": "has no elastic",
    "hvd.start_timeline(path)": "has no start_timeline",
    "hvd.mpi_ops.poll(handle)": "has no mpi_ops",
    "from commlayer.horovod import stop_timeline": "has no stop_timeline",
    "from horovod.torch.elastic import run": "still needs Horovod",
    "from horovod import run, torch": "still needs Horovod",
    "import horovod.spark": "still needs Horovod",
    "import horovod.torch": "write import commlayer.horovod as hvd",
    "__import__('horovod.torch')": "still needs Horovod",
    "rank = os.getenv('OMPI_COMM_WORLD_RANK', 0)": "one launcher's only",
}


@pytest.mark.parametrize("line", MISSING)
def test_what_the_stand_in_lacks_is_reported(tmp_path, line):
    found = reported(tmp_path, {"a.py": f"import os\nimport horovod.torch as hvd\nhvd.init()\n{line}\n"})
    assert list(found) == [line]
    assert MISSING[line] in found[line]


def test_only_the_names_that_raise_are_reported(tmp_path):
    uses = "".join(f"hvd.{name}\n" for name in commlayer.horovod.__all__)
    found = reported(tmp_path, {"a.py": f"import horovod.torch as hvd\n{uses}"})
    sets = ("ProcessSet", "add_process_set", "remove_process_set", "global_process_set")
    assert set(found) == {f"hvd.{name}" for name in ("Adasum", "join", "elastic", *sets)}


def test_a_use_is_followed_to_the_file_that_imports_horovod(tmp_path):
    files = {"a.py": "from b import hvd\nhvd.join()\n", "b.py": "import horovod.torch as hvd\n"}
    assert list(reported(tmp_path, files)) == ["hvd.join()"]


def test_a_horovod_branch_beside_a_torch_one_stays_a_branch(tmp_path):
    guarded = "try:\n    import horovod.torch as hvd\nexcept ImportError:\n    hvd = None\n"
    text, report = after(tmp_path, f"{guarded}if hvd is not None:\n    hvd.init()\nelse:\n    {INIT}")
    assert text.endswith("if hvd is not None:\n    hvd.init()\nelse:\n    commlayer.init()")
    assert "this import no longer fails" in report


def test_two_starts_in_a_row_are_reported(tmp_path):
    script = f"{HEAD}import horovod.torch as hvd\nhvd.init()\n{INIT}hvd.allreduce(x)\n"
    assert "Move that call above it" in reported(tmp_path, {"a.py": script})["hvd.init()"]


def test_the_launch_command_is_given(tmp_path):
    write(tmp_path, {"a.py": f"import horovod.torch as hvd\n{BODY}"})
    assert "commlayer run -n 2 --backend mpi a.py" in port(tmp_path, ".", "--to", "mpi").output
