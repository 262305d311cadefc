"""Goes on PYTHONPATH under ``commlayer run --redirect``."""
