"""How the time of a port grows with a file's length, beside libcst's own time to parse and print it.

    python benchmarks/port_scaling.py

A quarter of the lines change. The time includes the checks and the diff.
"""

import argparse
import tempfile
import time
from pathlib import Path

import libcst

from commlayer.port import port
from commlayer.port.diff import Diff

HEAD = "import os\nimport torch\nimport torch.distributed as dist\ndist.init_process_group('nccl')\n"
BLOCK = """
def stage_{n}(model, batch, rank):
    # The next stage gets this one's rank.
    model = torch.nn.parallel.DistributedDataParallel(model.cuda(rank), device_ids=[rank])
    if int(os.environ["RANK"]) == 0:
        print("stage", {n})
    loss = model(batch.to(rank)).square().mean()
    total = loss.detach().clone()
    dist.all_reduce(total)
    print(total)
    return stage_{next}(model.module, batch, rank)

"""


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def port_and_diff(path):
    Diff(*port([path]).changed[path]).unified(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, nargs="+", default=[1250, 5000, 20000], help="lengths (%(default)s)")
    args = parser.parse_args()

    print(f"{'lines':>7}{'port, s':>9}{'ms a line':>11}{'libcst alone, s':>17}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.py")
        for lines in args.lines:
            blocks = (BLOCK.format(n=n, next=n + 1) for n in reversed(range(lines // BLOCK.count("\n"))))
            path.write_text(HEAD + "".join(blocks) + "stage_0(model, batch, int(os.environ['LOCAL_RANK']))\n")
            ours = seconds(port_and_diff, path)
            floor = seconds(lambda: libcst.parse_module(path.read_bytes()).bytes)
            print(f"{lines:7}{ours:9.2f}{1e3 * ours / lines:11.2f}{floor:17.2f}{ours / floor:7.1f}")


if __name__ == "__main__":
    main()
