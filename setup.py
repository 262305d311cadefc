"""Compiles the shm backend's core. All else is in pyproject.toml."""

import contextlib
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("backends", "commlayer_shm", "native")
#: Installed in place of a core that does not compile, for ``commlayer doctor``.
REASON = "why_not_compiled.txt"
#: Free-threaded Python has no stable ABI. The core then fails to compile, which is better than setuptools refusing the
#: whole package.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildOrExplain(build_ext):
    def run(self) -> None:
        self.force = True  # Always recompile, or a changed compiler would leave the old result in place.
        super().run()
        if self.inplace:
            folder = Path(self.build_lib, "commlayer_shm")
            (NATIVE.parent / REASON).unlink(missing_ok=True)
            if (folder / REASON).exists():
                self.copy_file(str(folder / REASON), str(NATIVE.parent))
                for stale in NATIVE.parent.glob("_core.*.so"):
                    stale.unlink()

    def build_extension(self, extension: Extension) -> None:
        core = Path(self.get_ext_fullpath(extension.name))
        core.parent.mkdir(parents=True, exist_ok=True)
        core.unlink(missing_ok=True)
        core.with_name(REASON).unlink(missing_ok=True)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                with errors_to(output):
                    super().build_extension(extension)
            except Exception as error:
                output.seek(0)
                complaint = re.search("error: (.+)", output.read())
                core.with_name(REASON).write_text(complaint[1] if complaint else str(error), encoding="utf-8")
                raise
            finally:
                output.seek(0)
                sys.stderr.write(output.read())


@contextlib.contextmanager
def errors_to(file: IO[str]) -> Iterator[None]:
    """Capture the compiler's standard error, since setuptools reports only its exit status."""
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


setup(
    ext_modules=[
        Extension(
            "commlayer_shm._core",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O3", "-fopenmp-simd", "-fno-fast-math", "-fvisibility=hidden", "-g0"],
            py_limited_api=HAS_STABLE_ABI,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildOrExplain},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if HAS_STABLE_ABI else {},
)
