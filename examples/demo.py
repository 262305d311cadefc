"""Train partial_fc.py on 2 ranks on each backend that can start here. Arguments are passed on to it."""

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


def train(backend, device):
    script = Path(__file__).with_name("partial_fc.py")
    command = [sys.executable, "-m", "commlayer", "run", "-n", str(RANKS), "--backend", backend, script, *sys.argv[1:]]
    done = subprocess.run(command, env=os.environ | {"COMMLAYER_DEVICE": device}, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else LAST_LINE.search(done.stdout)


def main():
    device = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
    results = {}
    for backend in commlayer.available_backends():
        if device in registry.load(backend).runs_on:
            print(f"Training on {backend} ({device})", flush=True)
            results[backend] = train(backend, device)
    print(f"\n{'backend':10}{'loss':>10}{'accuracy':>10}{'time':>10}")
    for backend, result in results.items():
        figures = "".join(f"{result[name]:>10}" for name in ("loss", "accuracy", "time")) if result else "    failed"
        print(f"{backend:10}{figures}")
    print("\ncommlayer doctor says why any other backend cannot start here.")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
