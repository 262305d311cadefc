import os
import sys
import textwrap
from pathlib import Path

import pytest

from commlayer.testing import RankPool
from tests.backends import BACKENDS

# Puts the test plug-ins' entry points in sight of this process and of the ranks that it spawns.
sys.path.append(str(Path(__file__).with_name("plugin")))
for variable in [name for name in os.environ if name.startswith("COMMLAYER_")]:
    del os.environ[variable]
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[1, 2, 3])
def ranks(request, backend):
    return RankPool.shared(request.param, backend=backend, device="cpu")


@pytest.fixture
def three_ranks(backend):
    return RankPool.shared(3, backend=backend, device="cpu")


@pytest.fixture
def script(tmp_path):
    """Write a program that has the usual imports, and give its path."""

    def write(body):
        path = tmp_path / "program.py"
        path.write_text(
            "import os, signal, subprocess, sys, time\nimport torch\nimport commlayer\n" + textwrap.dedent(body)
        )
        return path

    return write
