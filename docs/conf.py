"""Sphinx's settings. `make docs` builds these pages into a searchable site, in build/site."""

import fastdl

project = "fastdl"
version = release = fastdl.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

default_role = "code"  # Docstrings mark code with single backticks.
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
