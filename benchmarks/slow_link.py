"""commlayer bench ddp between two network namespaces whose link is held to 1 Gbit/s. It needs root and iproute2.

    python benchmarks/slow_link.py

Arguments are passed on to the benchmark.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support import clusters
from tests.support.programs import COMMLAYER, finished, started


def main():
    command = [*COMMLAYER, "bench", "ddp", "--backend", "gloo", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, clusters.two_hosts(Path(folder)) as hosts:
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"}
        hosts.limit_to_a_gigabit()
        with (
            started(*hosts.on(0), *command, env=env | {"RANK": "0"}) as first,
            started(*hosts.on(1), *command, env=env | {"RANK": "1"}) as second,
        ):
            results = [finished(process, 1200) for process in (first, second)]
    print(*(done.stdout + done.stderr for done in results), sep="", end="")
    sys.exit(any(done.returncode for done in results))


if __name__ == "__main__":
    main()
