"""A redirected script's own choice of GPU is respected, or refused. This needs the simulator's four GPUs."""

import pytest

from tests.support.programs import launcher, run

pytestmark = pytest.mark.simulated

TRAIN = """
model = torch.nn.Linear(1, 1).to({device})
model(torch.ones(1, device=model.weight.device)).sum().backward()
torch.optim.SGD(model.parameters(), lr=1).step()
print(rank, model.weight.device.index, commlayer.current().device.index)
"""
NCCL, GLOO = (f"dist.init_process_group({name!r})" for name in ("nccl", "gloo"))


def redirected(script, lines, *flags, device='"cuda"'):
    head = 'import torch.distributed as dist, horovod.torch as hvd\nrank = int(os.environ["LOCAL_RANK"])\n'
    program = script(head + "\n".join(lines) + TRAIN.format(device=device))
    return run(*launcher("run"), "--redirect", "--backend", "nccl", "--device", "cuda", *flags, program)


@pytest.mark.parametrize(
    ("lines", "gpus"),
    [
        (["torch.cuda.set_device(3 - rank)", GLOO], [3, 2]),
        (["torch.cuda.set_device(3 - rank)", "hvd.init()"], [3, 2]),
        (['dist.init_process_group("nccl", device_id=torch.device("cuda", 1 - rank))'], [1, 0]),
        (["torch.zeros(1).cuda()", GLOO, "torch.cuda.set_device(rank)"], [0, 1]),
        (["hvd.init()", 'os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)'], [0, 1]),
    ],
    ids=["set_device", "horovod", "device_id", "late set_device", "late variable"],
)
def test_the_scripts_choice_is_respected(script, lines, gpus):
    done = redirected(script, lines)
    assert sorted(done.stdout.splitlines()) == [f"{rank} {gpu} {gpu}" for rank, gpu in enumerate(gpus)], done.stderr


@pytest.mark.parametrize(
    ("lines", "flags", "device", "message"),
    [
        (["torch.cuda.set_device(3 - rank)", NCCL], ["--devices", "0,1"], "'cuda'", "but the devices setting"),
        (["hvd.init()", "torch.cuda.set_device(3 - rank)"], [], "'cuda'", "but nccl has started on cuda:"),
        (["hvd.init()", 'os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)'], [], "'cuda:0'", "after CUDA had started"),
        ([NCCL, 'os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"'], [], "f'cuda:{rank}'", "after CUDA had started"),
    ],
    ids=["devices", "late set_device", "late variable and GPU 0", "late list"],
)
def test_a_choice_that_cannot_hold_is_refused(script, lines, flags, device, message):
    done = redirected(script, lines, *flags, device=device)
    assert (done.returncode, "ConfigError" in done.stderr, message in done.stderr) == (1, True, True), done.stderr
