"""Install Bagua into this environment: ``python -m commlayer_bagua.install``.

Bagua's last wheel is named for Python 3.10, and needs old packages for an autotune server that commlayer never starts.
This fetches that wheel, checks its hash and caches it, and installs a copy that is patched for this Python.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

NAME, RELEASE = "bagua_cuda117", "0.9.3.dev6"
SHA256 = "88f148a7b289ab579c8c89ffe50147fbd2b6cbb77b0dc39ff92d80bed77bb96f"
PLATFORM = "manylinux2014_x86_64"
#: The compiled core was built for CPython 3.10's own ABI, so each other version has to be tested.
PYTHONS = ((3, 10), (3, 11), (3, 12), (3, 13))
REQUIREMENTS = ("gorilla==0.4.0", "numpy", "pydantic", "tqdm", "typing_extensions")

_SERVICE = "from bagua.service import AutotuneService\n"
_CLIENT = "from bagua.service.autotune_service import AutotuneClient\n"
_WITHOUT_SERVER = "    if _autotune_service_port is None:\n        return None\n"
_LISTED = """
_listed = torch.nn.Module.__dir__
torch.nn.Module.__dir__ = lambda self: [name for name in _listed(self) if "bagua" not in name or hasattr(self, name)]
"""
_WITHOUT_PKG_RESOURCES = [
    ("import pkg_resources", "import importlib.resources"),
    ('pkg_resources.resource_filename("bagua_core", ', 'importlib.resources.files("bagua_core").joinpath('),
]
PATCHES = {
    # Bagua gives every module properties that raise, and torch.compile reads every attribute that dir() lists.
    "bagua/torch_api/distributed.py": [("    gorilla.apply(patch)\n", f"    gorilla.apply(patch)\n{_LISTED}")],
    # Python 3.12 has no distutils.
    "bagua/torch_api/__init__.py": [
        ("from distutils.errors import DistutilsPlatformError", "DistutilsPlatformError = RuntimeError")
    ],
    "bagua/torch_api/contrib/sync_batchnorm.py": [
        ("from distutils.version import", "from torch.torch_version import TorchVersion as")
    ],
    # setuptools no longer has pkg_resources.
    "bagua/distributed/launch.py": _WITHOUT_PKG_RESOURCES,
    "bagua/distributed/run.py": _WITHOUT_PKG_RESOURCES,
    # pydantic 2 refuses the standard library's TypedDict before Python 3.12.
    "bagua/bagua_define.py": [("from typing import TypedDict", "from typing_extensions import TypedDict")],
    # Import the autotune server and its client only where they are started.
    "bagua/torch_api/communication.py": [
        (_SERVICE, ""),
        (_CLIENT, ""),
        ("    from flask import Flask\n", f"    {_SERVICE}    from flask import Flask\n"),
        (
            "    hyperparameters_service_client = ",
            f"{_WITHOUT_SERVER}    {_CLIENT}    hyperparameters_service_client = ",
        ),
    ],
}


class InstallError(Exception):
    """Nothing was installed; the message says what to do."""


def require_supported() -> None:
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in PYTHONS:
        tested = ", ".join(f"{major}.{minor}" for major, minor in PYTHONS)
        raise InstallError(
            f"Bagua's compiled core has been tested on CPython {tested} only, and this is "
            f"{platform.python_implementation()} {platform.python_version()}. Make an environment with one of those."
        )
    if sysconfig.get_platform() != "linux-x86_64":
        raise InstallError(f"Bagua is built for Linux on x86-64 only, and this is {sysconfig.get_platform()}.")
    for other in importlib.metadata.packages_distributions().get("bagua_core", ()):
        if other.replace("-", "_") != NAME:
            raise InstallError(f"{other} holds another build of Bagua. First run: pip uninstall {other}")


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=False).returncode:
        raise InstallError(f"pip {arguments[0]} failed; its output is above.")


def original_wheel(cache: Path) -> Path:
    """Download Bagua's wheel, unless the cache has a copy with the right hash."""
    wheel = cache / f"{NAME}-{RELEASE}.whl"
    if not (wheel.is_file() and hashlib.sha256(wheel.read_bytes()).hexdigest() == SHA256):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (pinned := Path(scratch, "requirement.txt")).write_text(f"{NAME}=={RELEASE} --hash=sha256:{SHA256}\n")
            target = ("--python-version=3.10", "--abi=cp310", f"--platform={PLATFORM}", "--only-binary=:all:")
            pip("download", "-q", "--no-deps", *target, "-r", pinned, "-d", scratch)
            next(Path(scratch).glob("*.whl")).replace(wheel)
    return wheel


def patched_wheel(original: Path, folder: Path) -> Path:
    tag, info = "cp{0}{1}-cp{0}{1}-".format(*sys.version_info) + PLATFORM, f"{NAME}-{RELEASE}.dist-info"
    with zipfile.ZipFile(original) as archive:
        files = {entry.filename: archive.read(entry) for entry in archive.infolist() if not entry.is_dir()}
    core = "bagua_core/bagua_core"
    files[core + sysconfig.get_config_var("EXT_SUFFIX")] = files.pop(f"{core}.cpython-310-x86_64-linux-gnu.so")
    for name, changes in PATCHES.items():
        for old, new in changes:
            files[name] = files[name].replace(old.encode(), new.encode())
    for name, field, values in (("WHEEL", "Tag", [tag]), ("METADATA", "Requires-Dist", REQUIREMENTS)):
        lines = "".join(f"{field}: {value}\n" for value in values).encode()
        files[f"{info}/{name}"] = re.sub(rf"(?m)(^{field}: .*\n)+".encode(), lines, files[f"{info}/{name}"])
    # Leave out Bagua's commands, which start jobs over ssh through packages that are not installed.
    left_out = (f"{info}/RECORD", f"{info}/entry_points.txt", f"{NAME}-{RELEASE}.data/scripts/")
    files = {name: content for name, content in files.items() if not name.startswith(left_out)}
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    with zipfile.ZipFile(wheel := folder / f"{NAME}-{RELEASE}-{tag}.whl", "w") as archive:
        for name, content in (files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n".encode()}).items():
            archive.writestr(name, content)
    return wheel


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def install(cache: Path) -> None:
    """Install the patched wheel. pip changes the environment only once it has resolved and fetched everything."""
    require_supported()
    was_there = "bagua_core" in importlib.metadata.packages_distributions()
    with tempfile.TemporaryDirectory() as scratch:
        pip("install", "-q", wheel := patched_wheel(original_wheel(cache), Path(scratch)))
        if was_there:  # An installed Bagua has the same version, but may lack the patches.
            pip("install", "-q", "--no-deps", "--force-reinstall", wheel)
    print(f"Installed Bagua {RELEASE}. commlayer doctor says whether it can start here.")


def main() -> None:
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "commlayer"
    parser = argparse.ArgumentParser(prog="python -m commlayer_bagua.install", description=__doc__)
    parser.add_argument("--cache", type=Path, default=default_cache, help="where the download is kept (%(default)s)")
    try:
        install(parser.parse_args().cache.resolve())
    except (InstallError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
