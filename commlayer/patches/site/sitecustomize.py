"""Python runs this at start-up. It installs commlayer's hooks, then runs any ``sitecustomize`` that it shadows."""

import importlib.util
import os
import sys

sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
if importlib.util.find_spec("commlayer") is not None:  # A rank may start another environment's Python.
    from commlayer import patches

    patches.apply(patches.Trigger.START)
_this = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize") is not None:
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this)
