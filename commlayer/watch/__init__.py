"""What watches from outside the adapters: counters, the comparison of calls across ranks, the exit status."""
