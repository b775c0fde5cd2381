"""Sphinx settings. The manual builds offline, and its pages load nothing from a network."""

from importlib import metadata

project = "pdsf_lens"
release = metadata.version("pdsf-lens")
html_title = f"{project} {release}"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
smartquotes = False  # prompts and variant names are quoted as they are typed

# Docstrings put code between single backticks, as Markdown does.
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the shapes
autodoc_preserve_defaults = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_show_sourcelink = False
