"""Runs the installed torch's `DistributedTest` on the backend that is named, and prints each test's outcome as JSON.

torch picks its tests by the BACKEND variable, so that says gloo: the bridge gets every test that gloo gets. One set of
ranks runs them all, each in a new process group, because torch's own harness takes seconds to start ranks for each.
"""

import json
import os
import sys
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

backend, folder = sys.argv[1], Path(sys.argv[2])
os.environ |= {"BACKEND": "gloo", "TEMP_DIR": str(folder)}
# MPICH's mpiexec has its own names for these two.
rank, world_size = (
    int(os.environ.get(name) or os.environ[f"PMI_{name.split('_')[-1]}"]) for name in ("RANK", "WORLD_SIZE")
)
os.environ["WORLD_SIZE"] = str(world_size)

from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test as theirs  # noqa: E402


class Suite(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def __init__(self, name):
        unittest.TestCase.__init__(self, name)  # torch's own would make each test wait for child processes.
        self.rank, self.file_name = rank, str(folder / name / "store")


def outcome(name):
    suite = Suite(name)
    if getattr(getattr(suite, name), "__unittest_skip__", False):
        return "skipped"
    os.environ["TEMP_DIR"], theirs.Barrier.barrier_id = str(folder / name), 0
    for part in ("barrier", "test_dir", "init_dir"):
        (folder / name / part).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)  # The tests expect equal random inputs on all ranks.
    timeout = timedelta(seconds=theirs.CUSTOM_PG_TIMEOUT.get(name, 60))
    dist.init_process_group(backend, suite.init_method, timeout, world_size, rank)
    try:
        getattr(suite, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as request:
        return "skipped" if request.code in {skip.exit_code for skip in TEST_SKIPS.values()} else repr(request)
    except Exception:
        return traceback.format_exc()
    finally:
        meeting.add(f"{name}/{rank}", 1)
        meeting.wait([f"{name}/{each}" for each in range(world_size)], timedelta(seconds=90))
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed"


meeting, outcomes = dist.FileStore(str(folder / "meeting"), world_size), {}
for name in sys.argv[3:] or [name for name in dir(Suite) if name.startswith("test_")]:
    print(name, file=sys.stderr)
    outcomes[name] = outcome(name)
(folder / f"rank-{rank}.json").write_text(json.dumps(outcomes))
