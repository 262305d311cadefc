"""Starts, watches and restarts ranks, for ``commlayer run`` and ``spawn``. `launch` has what a rank does to join."""
