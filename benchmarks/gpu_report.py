"""Runs the GPU tests of every backend side by side, then the benchmarks on the idle card, and writes one Markdown file.

    make gpu-files ARGS="--python 3.12"    # on a machine with a network
    make gpu-report [ARGS="--minutes 20"]

It needs no network. The checkout, Bagua and Horovod's NCCL build are installed from the fetched files into a temporary
environment on top of this Python. A step that fails or runs out of time is noted, and the others go on.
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
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
KEPT_LINES = 150
#: The share of the time that is left after the installation, which the tests may take.
TESTS_SHARE = 0.6
#: What the tests and the two libraries' installers need, and a machine for training may lack.
PACKAGES = (
    "pytest pytest-timeout hypothesis gorilla==0.4.0 pydantic tqdm wheel cffi libcst rapidfuzz tomlkit typer xxhash"
)
#: The head's peers. They need only torch and Triton.
PEERS = "cut-cross-entropy liger-kernel"
IS_REHEARSAL = "SIMULATOR_FOLDER" in os.environ


class Step(NamedTuple):
    title: str
    arguments: list[str]
    env: dict[str, str] | None = None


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
        with subprocess.Popen([python, *step.arguments], cwd=ROOT, env=env | (step.env or {}), **options) as process:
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


def fetch(folder, python_version):
    from commlayer_bagua import install
    from commlayer_horovod import build

    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    wheels = ["--only-binary=:all:", f"--python-version={python_version}"]
    subprocess.run([*download, *wheels, *PACKAGES.split()], check=True)
    subprocess.run([*download, "--no-deps", *wheels, *PEERS.split()], check=True)
    bagua = ["--python-version=3.10", "--abi=cp310", f"--platform={install.PLATFORM}", "--only-binary=:all:"]
    subprocess.run([*download, "--no-deps", *bagua, f"{install.NAME}=={install.RELEASE}"], check=True)
    source = ["--no-binary=horovod", "--no-build-isolation", f"horovod=={build.RELEASE}"]
    subprocess.run([*download, "--no-deps", *source], check=True)


def horovod_build(folder):
    """Return the step that builds Horovod for this GPU, against the NCCL in torch's wheel."""
    env = {}
    for library in (
        path for each in site.getsitepackages() for path in Path(each).glob("nvidia/nccl/lib/libnccl.so.2")
    ):
        Path(folder, "lib", "libnccl.so").symlink_to(library)  # Horovod's build looks for this name.
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        env = {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_LIB": str(Path(folder, "lib")),
            "HOROVOD_NCCL_INCLUDE": str(library.parents[1] / "include"),
            "HOROVOD_BUILD_CUDA_CC_LIST": subprocess.check_output(query, text=True).split()[0].replace(".", ""),
        }
        break
    return Step("Build Horovod", ["-m", "commlayer_horovod.build"], env)


def tests(title, words, *files):
    selection = "gpu and not simulated" + (" and not card" if IS_REHEARSAL else "")
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", selection, "-k", words]
    return Step(f"Tests: {title}", [*pytest, *(f"tests/gpu/{file}" for file in files or [""])])


def chains(backends, folder):
    """Return lists of steps that can run side by side, the longest first."""
    found = [
        [horovod_build(folder), *([] if IS_REHEARSAL else [tests("horovod", "horovod and not nccl and not gloo")])],
        [tests("the contract on nccl", "nccl and not three", "test_conformance.py")],
        [
            tests(
                "streams, graphs and training on nccl", "nccl", "test_streams.py", "test_graphs.py", "test_training.py"
            )
        ],
        [
            tests("late and lost ranks on nccl", "", "test_faults.py"),
            tests("profiles on nccl", "nccl", "test_profile.py"),
        ],
        [tests("the kernels", "", "test_kernels.py"), tests("three ranks on nccl", "three", "test_conformance.py")],
        [tests("the head's kernels", "", "test_head.py")],
        [tests("the head's steps", "", "test_optimizers.py", "test_head_steps.py")],
    ]
    for name in ("bagua", "gloo", "shm", "mpi"):
        if name in backends and not (IS_REHEARSAL and name == "bagua"):
            found.append([tests(name, f"{name} and not test_head")])
    return found


def timings(backends, gpus, files):
    def calls(backend, ranks):
        devices = ",".join(str(rank % gpus) for rank in range(ranks))
        launch = ["-m", "commlayer", "run", "-n", str(ranks), "--backend", backend, "--devices", devices]
        return Step(
            f"Calls on {backend}",
            [*launch, "benchmarks/gpu_calls.py", *(["--scale", "0.0005"] if IS_REHEARSAL else [])],
        )

    steps = [calls(name, 1 if name == "nccl" else 2) for name in ("nccl", "gloo", "shm", "mpi") if name in backends]
    head = ["benchmarks/partial_fc.py", *(["--rehearse"] if IS_REHEARSAL else [])]
    if (files / "insightface").is_dir():
        head += ["--peer", str(files / "insightface")]
    return [*steps, Step("Partial FC", head)]


def markdown(outcomes):
    lines = [f"# commlayer on {'simulated GPUs' if IS_REHEARSAL else 'a GPU'}", "", time.strftime("%Y-%m-%d"), ""]
    lines += ["| step | result | seconds |", "|---|---|---:|"]
    lines += [f"| {each.step.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        output = [f"$ python {shlex.join(each.step.arguments)}", *each.output.splitlines()[-KEPT_LINES:]]
        lines += ["", f"## {each.step.title}", "", *(f"    {line}" for line in output)]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.0, help="for all steps together (%(default)s)")
    parser.add_argument("--jobs", type=int, default=11, help="test runs at once (%(default)s)")
    parser.add_argument("--files", type=Path, default=ROOT / "gpu-files", metavar="DIR", help="the fetched files")
    parser.add_argument("--fetch", action="store_true", help="only fill that folder")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="to fetch for (%(default)s)")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), metavar="FILE", help="(%(default)s)")
    args = parser.parse_args()
    if args.fetch:
        fetch(args.files, args.python)
        return
    deadline, outcomes, writing = time.monotonic() + 60 * args.minutes - 5, [], threading.Lock()
    env = os.environ | {"COMMLAYER_DEVICE": "cuda", "COLUMNS": "120", "OMP_NUM_THREADS": "1"}
    env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(args.files.resolve())}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # mpiexec and mpicxx may be there.
    if any(Path(sys.prefix, "lib").glob("libmpi.so*")):  # mpi4py would look in the temporary environment.
        env.setdefault("MPI4PY_LIBMPI", str(Path(sys.prefix, "lib")))

    def take(step, until):
        seconds = until - time.monotonic()
        outcome = run(python, step, seconds, env) if seconds > 1 else Outcome(step, "not begun", 0, "")
        with writing:  # Rewrite the whole report after each step, in case the machine is taken away.
            outcomes.append(outcome)
            print(f"{step.title}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
            args.output.write_text(markdown(outcomes), encoding="utf-8")
        return outcome

    with tempfile.TemporaryDirectory() as folder:
        python = environment_on_top(folder)
        install = ["-m", "pip", "install", "--quiet", "--no-build-isolation", *PACKAGES.split(), "--editable", "."]
        take(Step("Install", install), deadline)
        take(Step("Install Bagua", ["-m", "commlayer_bagua.install", "--cache", folder]), deadline)
        if not IS_REHEARSAL:
            take(Step("Install the peers", ["-m", "pip", "install", "--quiet", "--no-deps", *PEERS.split()]), deadline)
            take(Step("GPUs", ["-c", "import os; os.execvp('nvidia-smi', ['nvidia-smi'])"]), deadline)
        doctor = take(Step("Backends", ["-m", "commlayer", "doctor", "--json"]), deadline)
        if doctor.verdict == "passed":
            found = json.JSONDecoder().raw_decode(doctor.output, doctor.output.index("{\n"))[0]
            backends = [name for name, backend in found["backends"].items() if backend["usable"]]
            tests_end = time.monotonic() + TESTS_SHARE * (deadline - time.monotonic())
            with ThreadPoolExecutor(args.jobs) as threads:
                list(threads.map(lambda chain: [take(step, tests_end) for step in chain], chains(backends, folder)))
            for index, step in enumerate(steps := timings(backends, max(found["gpus"], 1), args.files.resolve())):
                take(step, time.monotonic() + (deadline - time.monotonic()) / (len(steps) - index))
    print(f"Wrote {args.output}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
