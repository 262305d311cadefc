"""A GPU that does the worst that CUDA allows, so that a missing wait or reference gives a wrong value.

A GPU tensor is a plain CPU tensor in the memory of `memory`. `tensors` turns torch's operations on it into kernels,
which `streams` runs as late as it can. `nccl` stands in for torch's NCCL group, `triton_kernels` runs Triton's
interpreter on a stream, and `patches` puts all that into torch.
"""
