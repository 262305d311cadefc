"""The README and the docs, and the code in them."""

import os
import re
import shlex
import sys
from pathlib import Path

from tests.support.programs import ROOT

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
#: The variables of a shell in which this Python's environment is active.
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
DDP = """import torch
torch.distributed.init_process_group("nccl")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
model(torch.ones(1, device=device)).backward()
print(torch.distributed.get_rank())
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def commands(page):
    return [shlex.join(shlex.split(line, comments=True)) for block in blocks(page, "sh") for line in block.splitlines()]


def write_the_readmes_scripts(folder):
    (folder / "step.py").write_text(*blocks("README", "python"))
    (folder / "train.py").write_text(blocks("porting", "python")[0])
    (folder / "ddp.py").write_text(DDP)
