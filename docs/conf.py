"""Sphinx settings. The manual's pages load nothing from a network."""

import sys
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "pdsf_lens"
release = metadata.version("pdsf-lens")
html_title = f"{project} {release}"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
extensions += ["api_entries", "notebook_pages"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only: prompts and names keep the quotes that they are typed with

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
html_theme_options = {"light_css_variables": {"code-font-size": "0.73rem"}}  # 100 columns fit

STYLE = """<style>
article table.docutils { width: 100%; }
article table.docutils th { text-align: left; }
article td:first-child code { white-space: nowrap; }
article .highlight pre { white-space: pre-wrap; }
article .notebook-output { overflow-x: auto; margin: 0.5em 0 1em; }
article .notebook-output > pre { font-size: var(--code-font-size); white-space: pre-wrap; }
</style>"""


def add_style(app, page, template, context, doctree):
    context["metatags"] = context.get("metatags", "") + STYLE


def setup(app):
    app.connect("html-page-context", add_style)
