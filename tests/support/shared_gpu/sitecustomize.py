"""Stands in for further GPUs. NCCL lets ranks share one if they claim different hosts, and then uses its sockets."""

import os

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
