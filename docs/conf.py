"""Sphinx's settings, for ``make docs``."""

import commlayer

project, release = "commlayer", commlayer.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3

# In a docstring, single backticks link to the object of that name if the reference has it.
default_role = "py:obj"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False  # torch's docstrings use roles of its own.
napoleon_use_ivar = True
