"""With this folder on PYTHONPATH, every process that imports torch has simulated GPUs, NCCL and CuPy.

They do the worst that CUDA allows:

- A kernel runs only when the host waits for it, or after 10 ms without a launch. Streams that no event orders run in a
  random order, which SIMULATOR_SEED seeds.
- Freed memory goes back to its stream at once, and is filled with NaN. record_stream protects torch's memory, but not
  CuPy's.
- A host wait or an event's query during a capture is an error.
- NCCL's first call blocks until the peers come, a send buffers nothing, max drops a NaN, and calls that differ hang.

The simulator also replaces the bfloat16 of Triton's interpreter.
"""

import importlib

from commlayer.patches import imports

imports.when_imported("torch", lambda _: importlib.import_module("simulated_gpu.patches").install())
