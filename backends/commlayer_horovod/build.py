"""Build Horovod for the installed torch, and install it: ``python -m commlayer_horovod.build``.

Horovod's last release asks for C++14, which torch 2.1 and later reject, so a plain ``pip install``
fails. This fetches its source package, checks the hash, patches it and caches the wheel.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

RELEASE = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
REQUIREMENTS = ("setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml", "cffi")

OLD_STANDARD = "set(CMAKE_CXX_STANDARD 14)"
NEW_STANDARD = "set(CMAKE_CXX_STANDARD 17)"
TORCH_STANDARD = f"""{NEW_STANDARD}
if(Pytorch_VERSION VERSION_GREATER_EQUAL "2.14")
    set(CMAKE_CXX_STANDARD 20)
endif()"""
# The relative rpath lets the cached wheel find a pip-installed MPI in any environment. Debug symbols only slow the
# build. From gcc 13, the standard headers no longer include the three that are named here.
EXTRA_SETTINGS = """
set(CMAKE_BUILD_RPATH "$ORIGIN/../../../..")
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG -include cstdint -include stdexcept -include string")"""
# Horovod's Gloo controller drops the chosen network interface, and listens wherever the host's name resolves to.
NEW_CONTEXT = "assert(global_context.IsEnabled());"
PATCHES = {
    "horovod/common/gloo/gloo_context.cc": (NEW_CONTEXT, f"{NEW_CONTEXT} gloo_iface_ = global_context.gloo_iface_;"),
    # From gcc 14, assigning to this constant is an error even in a template that nothing uses.
    "third_party/flatbuffers/include/flatbuffers/stl_emulation.h": ("const size_type count_;", "size_type count_;"),
    "CMakeLists.txt": (OLD_STANDARD, NEW_STANDARD + EXTRA_SETTINGS),
    "horovod/torch/CMakeLists.txt": (OLD_STANDARD, TORCH_STANDARD),
    "horovod/common/ops/cuda/CMakeLists.txt": ("set(CMAKE_CUDA_STANDARD 11)", "set(CMAKE_CUDA_STANDARD 17)"),
}


class BuildError(Exception):
    """The build cannot go on; the message says what to do."""


def search_path() -> str:
    """``PATH`` with this environment's programs first, where pip puts mpicxx and cmake."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def mpi_library() -> str | None:
    """Name the MPI to build against, or give None if mpi4py or its compiler wrapper is missing."""
    if not importlib.util.find_spec("mpi4py") or not shutil.which("mpicxx", path=search_path()):
        return None
    probe = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor())"
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=False)
    return done.stdout.strip() or None


def build_options(with_mpi: bool) -> dict[str, str]:
    """Horovod's build variables. The user's own, such as ``HOROVOD_GPU_OPERATIONS``, are kept."""
    return {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if with_mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        **{name: value for name, value in os.environ.items() if name.startswith("HOROVOD_")},
    }


def cache_folder(root: Path, mpi: str | None, options: Mapping[str, str]) -> Path:
    """Return the cache folder for this Python, torch, MPI and set of options, to all of which a wheel is tied."""
    import torch

    ties = (
        sysconfig.get_config_var("SOABI"),
        torch.version.cuda,
        torch.compiled_with_cxx11_abi(),
        mpi,
        sorted(options.items()),
        PATCHES,
    )
    digest = hashlib.sha256(repr(ties).encode()).hexdigest()[:12]
    return root / f"horovod-{RELEASE}-torch-{version('torch')}-{digest}"


def pip(*arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", *map(str, arguments)]
    if subprocess.run(command, env={**os.environ, **(env or {})}, check=False).returncode:
        raise BuildError(f"pip {arguments[0]} failed; its output is above.")


def fetch_source(work: Path) -> Path:
    pinned = work / "requirement.txt"
    pinned.write_text(f"horovod=={RELEASE} --hash=sha256:{SHA256}\n")
    pip("download", "-q", "--no-deps", "--no-binary=horovod", "--no-build-isolation", "-r", pinned, "-d", work)
    # The archive is trusted: pip has just checked its hash.
    subprocess.run(["tar", "-xzf", f"horovod-{RELEASE}.tar.gz"], cwd=work, check=True)
    return work / f"horovod-{RELEASE}"


def build_wheel(folder: Path, options: Mapping[str, str]) -> None:
    """Compile into a scratch folder and rename it, so that a stopped build caches nothing."""
    missing = [tool for tool in ("c++", "make", "cmake") if not shutil.which(tool, path=search_path())]
    if missing:
        raise BuildError(
            f"Building Horovod needs {', '.join(missing)}. On Debian or Ubuntu: apt-get install g++ make cmake"
        )
    import torch

    if torch.version.cuda and not (shutil.which("nvcc", path=search_path()) or "HOROVOD_CUDA_HOME" in options):
        raise BuildError(
            f"With a CUDA build of torch, Horovod compiles CUDA code too. Put nvcc of CUDA {torch.version.cuda} on "
            "PATH, or install a CPU build of torch."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch)
        source = fetch_source(work)
        for name, (old, new) in PATCHES.items():
            (source / name).write_text((source / name).read_text().replace(old, new))
        env = {
            **options,
            "PATH": search_path(),
            "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo otherwise.
        }
        pip("wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", work / "wheel", source, env=env)
        shutil.rmtree(folder, ignore_errors=True)
        (work / "wheel").rename(folder)


def install(cache: Path) -> None:
    if importlib.util.find_spec("torch") is None:
        raise BuildError("Install torch first: Horovod is compiled against it.")
    pip("install", "-q", *REQUIREMENTS)
    mpi = mpi_library()
    options = build_options(with_mpi=mpi is not None)
    folder = cache_folder(cache, mpi, options)
    if not any(folder.glob("*.whl")):
        controllers = "MPI and Gloo controllers" if mpi else "Gloo controller only (no mpi4py or mpicxx here)"
        print(f"Building Horovod {RELEASE} with its {controllers}. This takes a few minutes.", flush=True)
        build_wheel(folder, options)
    wheel = next(folder.glob("*.whl"))
    pip("install", "-q", "--no-deps", "--force-reinstall", wheel)
    print(f"Installed {wheel}")


def main() -> None:
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "commlayer"
    parser = argparse.ArgumentParser(prog="python -m commlayer_horovod.build", description=__doc__)
    parser.add_argument("--cache", type=Path, default=default_cache, help="where wheels are kept (%(default)s)")
    try:
        install(parser.parse_args().cache.resolve())
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
