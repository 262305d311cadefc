"""``commlayer bench``: times the collectives on each backend, and compares the results."""
