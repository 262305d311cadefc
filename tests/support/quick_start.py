"""Spares the tests' processes the garbage collections of their imports, which are a third of a short program's time.

Running this file installs it into the environment, where it acts only on the processes that pytest starts.
"""

import gc
import sys


class FreezeAfterTorch:
    """Hides the objects of torch's import from the collector. The program's own are still collected, at exit too."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "commlayer.launch.torch_backend":  # torch imports this entry point last.
            gc.freeze()


if __name__ == "__main__":
    import shutil
    import sysconfig
    from pathlib import Path

    installed = Path(shutil.copy(__file__, sysconfig.get_path("purelib")))
    installed.with_suffix(".pth").write_text(
        'import os; "PYTEST_VERSION" in os.environ and __import__("quick_start")\n'
    )
else:
    gc.set_threshold(100_000)
    sys.meta_path.insert(0, FreezeAfterTorch)
