"""``commlayer run --redirect`` puts this folder on PYTHONPATH."""
