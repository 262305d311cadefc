"""With this folder on PYTHONPATH, every process has eight GPUs that are host memory, and the real Bagua runs on them.

That proves Bagua's calls and their meaning, not the order of streams. Each patch waits for the import that needs it,
so processes that never load torch stay quick.
"""

import importlib
import sys

PATCHES = {
    "commlayer.backend": ("host_gpus", "patch_torch"),
    "commlayer_bagua": ("host_gpus", "patch_commlayer"),
    "bagua_core": ("host_runtime", "install"),
}


class Trigger:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in PATCHES:
            module, function = PATCHES.pop(name)
            getattr(importlib.import_module(module), function)()


sys.meta_path.insert(0, Trigger)
