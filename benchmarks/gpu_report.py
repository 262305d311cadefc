"""Runs the GPU tests and the benchmarks of every backend that is installed, and writes one Markdown file.

    make gpu-report [DEVICE=cpu] [ARGS="--minutes 20 --wheels DIR"]

It needs no network. If this Python lacks commlayer, the checkout is installed into a temporary environment on top of
it. The steps share the minutes: one that fails or runs out of time is noted, and the next one starts.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
KEPT_LINES = 150


class Step(NamedTuple):
    title: str
    arguments: list[str]
    #: The step's weight, when the remaining time is divided among it and the later steps.
    weight: float = 1.0


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float
    output: str


def run(python, step, seconds, env):
    """Run a step within its time.

    Send Ctrl-C before killing it, so that pytest and bench print their results so far.
    """
    start, late = time.monotonic(), False
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen([python, *step.arguments], cwd=ROOT, env=env, **options) as process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                late = True
                os.killpg(process.pid, signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(3)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        verdict = "out of time" if late else f"failed ({process.returncode})" if process.returncode else "passed"
        return Outcome(step, verdict, time.monotonic() - start, output.read())


def environment_on_top(folder):
    """Return a Python that sees this one's packages, and installs into ``folder``."""
    venv.create(folder, symlinks=True)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    next(Path(folder).glob("lib/python*/site-packages")).joinpath("outer.pth").write_text("".join(lines))
    return str(Path(folder, "bin", "python"))


def steps_for(doctor, device):
    backends = [name for name, backend in doctor["backends"].items() if backend["usable"]]
    backends = sorted(backends, key=lambda name: name != "nccl")
    gpus = max(doctor["gpus"], 1) if device == "cuda" else 2
    pytest = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "gpu",
        "-p",
        "no:cacheprovider",
        "tests/adapters/test_gpu.py",
        "-k",
    ]
    benchmarks, tests = [], []
    for name in backends:
        if device == "cpu" and name in ("nccl", "bagua"):
            continue
        # The libraries that are built on NCCL need a GPU for each rank.
        ranks = gpus if name in ("nccl", "bagua", "horovod") else max(gpus, 2)
        devices = ",".join(str(rank % gpus) for rank in range(ranks))
        flags = ["-n", str(ranks), "--backends", name, "--devices", devices, "--bare", "-f", "16", "--seconds", "0.05"]
        benchmarks.append(Step(f"Collectives on {name}", ["-m", "commlayer", "bench", *flags]))
        tests.append(Step(f"Tests on {name}", [*pytest, name], 6 if name == "nccl" else 3))
    head = ["benchmarks/partial_fc.py", "--ranks", str(gpus), *(["--cases", "1", "--rounds", "3"] * (device == "cpu"))]
    return [*benchmarks, Step("Partial FC", head, 2), *tests]


def markdown(device, outcomes):
    lines = [f"# commlayer on {device}", "", time.strftime("%Y-%m-%d"), ""]
    lines += ["| step | result | seconds |", "|---|---|---:|"]
    lines += [f"| {each.step.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        output = [f"$ python {shlex.join(each.step.arguments)}", *each.output.splitlines()[-KEPT_LINES:]]
        lines += ["", f"## {each.step.title}", "", *(f"    {line}" for line in output)]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses (%(default)s)")
    parser.add_argument("--minutes", type=float, default=9.0, help="for all steps together (%(default)s)")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels of the packages that this Python lacks")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), metavar="FILE", help="(%(default)s)")
    args = parser.parse_args()
    deadline, outcomes, python = time.monotonic() + 60 * args.minutes, [], sys.executable
    env = os.environ | {"COMMLAYER_DEVICE": args.device, "GPU_TESTS_DEVICE": args.device, "COLUMNS": "120"}

    def take(step, seconds):
        outcomes.append(outcome := run(python, step, max(seconds, 1), env))
        print(f"{step.title}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
        # Rewrite the whole report after each step, in case the machine is taken away.
        args.output.write_text(markdown(args.device, outcomes), encoding="utf-8")
        return outcome

    with tempfile.TemporaryDirectory() as folder:
        if args.wheels or not entry_points(group="commlayer.backends"):
            python = environment_on_top(folder)
            wheels = [str(path.resolve()) for path in args.wheels.glob("*.whl")] if args.wheels else []
            offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
            take(Step("Install", ["-m", "pip", "install", *offline, *wheels, "--editable", "."]), 180)
        if args.device == "cuda":
            take(Step("GPUs", ["-c", "import os; os.execvp('nvidia-smi', ['nvidia-smi'])"]), 30)
        doctor = take(Step("Backends", ["-m", "commlayer", "doctor", "--json"]), 90)
        steps = []
        if doctor.verdict == "passed":
            steps = steps_for(json.JSONDecoder().raw_decode(doctor.output, doctor.output.index("{\n"))[0], args.device)
        for index, step in enumerate(steps):
            take(step, (deadline - time.monotonic()) * step.weight / sum(later.weight for later in steps[index:]))
    print(f"Wrote {args.output}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
