"""The table of patches, and a torch that lacks the private names which commlayer reads at import."""

import json
import pkgutil
import sys

import pytest

from commlayer import patches
from tests.support.programs import COMMLAYER, succeeds


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.function)
def test_each_entry_names_a_function_of_one_module(patch):
    assert pkgutil.resolve_name(f"commlayer.patches.{patch.function}").__code__.co_argcount == 1


@pytest.mark.slow
def test_doctor_lists_them():
    listed = json.loads(succeeds(*COMMLAYER, "doctor", "--json").stdout)["patches"]
    assert [(each["name"], each["reason"]) for each in listed] == [(each.name, each.reason) for each in patches.PATCHES]


@pytest.mark.slow
def test_a_program_that_only_imports_torch_is_not_patched(tmp_path):
    code = "import sys, torch; print('commlayer.patches' in sys.modules)"
    assert succeeds(sys.executable, "-c", code, cwd=tmp_path).stdout == "False\n"


@pytest.mark.slow
def test_a_torch_without_the_private_names_still_trains():
    code = """if True:
        import sys, torch, torch._dynamo
        del torch._C._dynamo.eval_frame._FrameExecStrategy, torch.distributed.utils._to_kwargs
        sys.modules["torch._library.effects"] = None
        import commlayer
        with commlayer.init() as comm:
            model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(1, 1), algorithm="half")
            model(comm.all_reduce(torch.ones(1))).backward()
            print(model.module.bias.grad.item())
    """
    assert succeeds(sys.executable, "-c", code).stdout == "1.0\n"
