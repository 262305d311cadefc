"""With this folder on PYTHONPATH, every process that imports torch has simulated GPUs, NCCL and CuPy."""

import importlib

from commlayer.patches import imports

imports.when_imported("torch", lambda _: importlib.import_module("simulated_gpu.patches").install())
