"""The ``profile`` setting: what a program's calls take, and which rank the others wait for.

Each rank times its calls (`timings`), and posts them to the store (`collector`). Rank 0 matches the ranks' times of
each call and adds them up (`summary`). The result is a `results.Profile`, which `report` prints, and a `timeline`.
"""
