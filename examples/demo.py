"""Run handwritten_loss.py and partial_fc.py on 2 ranks on each backend that can start here.

Arguments are passed on to partial_fc.py.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import commlayer
from commlayer.core import registry

RANKS = 2
LAST_LINE = re.compile(r"held-out accuracy (?P<accuracy>\S+) \(loss (?P<loss>\S+), (?P<time>.+)\)")


def run(script, arguments, pattern, backend, device):
    launcher = [sys.executable, "-m", "commlayer", "run", "-n", str(RANKS), "--backend", backend]
    command, env = [*launcher, Path(__file__).with_name(script), *arguments], os.environ | {"COMMLAYER_DEVICE": device}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else re.search(pattern, done.stdout)


def train(backend, device):
    """Return the row of the table, or None."""
    by_hand = run("handwritten_loss.py", [], r"loss (\S+) on", backend, device)
    trained = run("partial_fc.py", sys.argv[1:], LAST_LINE, backend, device)
    return by_hand and trained and (trained["loss"], trained["accuracy"], trained["time"], by_hand[1])


def main():
    device = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
    results = {}
    for backend in commlayer.available_backends():
        if device in registry.load(backend).runs_on:
            print(f"Training on {backend} ({device})", flush=True)
            results[backend] = train(backend, device)
    print(f"\n{'backend':10}{'loss':>10}{'accuracy':>10}{'time':>10}{'hand-written loss':>20}")
    for backend, result in results.items():
        figures = "{:>10}{:>10}{:>10}{:>20}".format(*result) if result else "    failed"
        print(f"{backend:10}{figures}")
    print("\ncommlayer doctor says why any other backend cannot start here.")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
