"""The adapter for Horovod, and the script that builds it. This file imports nothing, so the script starts at once."""
