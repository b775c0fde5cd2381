"""A Sphinx extension that makes a page of each notebook, with its outputs.

Notebooks are committed without outputs. The tests keep their runs in `build/notebooks`, and the
manual runs only those notebooks that have no kept run or have changed since.
"""

import re
import shutil
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import plotly.io
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from plotly.offline import get_plotlyjs

ROOT = Path(__file__).parents[1]
KEPT, PAGES = ROOT / "build" / "notebooks", ROOT / "docs" / "notebooks"
FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"


def execute(notebook, folder, **options):
    """Fill in the notebook's outputs."""
    # With no folders to search, "python3" means this interpreter, whatever kernels are installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=900, coalesce_streams=True, **options)
    client.execute(cwd=str(folder), cleanup_kc=True)


def execute_and_keep(path, folder):
    """Run a notebook in `folder`, and keep the run."""
    execute(notebook := nbformat.read(path, 4), folder)
    KEPT.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, KEPT / path.name)
    return notebook


def executed(path):
    """The kept run of a notebook if it has the same cells, or else a new run."""
    if (KEPT / path.name).exists():
        kept, now = nbformat.read(KEPT / path.name, 4), nbformat.read(path, 4)
        if [cell.source for cell in kept.cells] == [cell.source for cell in now.cells]:
            return kept
    with TemporaryDirectory() as folder:
        return execute_and_keep(path, folder)


def _html(output):
    data = output.get("data", {})
    if FIGURE in data:
        alone = {"include_plotlyjs": False, "full_html": False, "validate": False}
        config = {"displayModeBar": False}
        return plotly.io.to_html(data[FIGURE], config, **alone)
    if WIDGET in data:
        return "<p><i>A widget appears here when you run the notebook.</i></p>"
    if "text/html" in data:
        return data["text/html"]
    # A progress bar draws over its own line, and only the last drawing stays.
    text = re.sub(r".*\r", "", output.get("text") or data.get("text/plain", ""))
    return f"<pre>{escape(text)}</pre>" if text.strip() else ""


def _fenced(kind, text):
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{kind}\n{text}\n{fence}"


def page(notebook):
    """The notebook as Markdown."""
    blocks = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            blocks.append(cell.source.replace(".ipynb)", ".md)").replace("(../docs/", "(../"))
        elif "SOURCE = " not in cell.source:  # a reader has no use for the install cell
            blocks.append(_fenced("python", cell.source))
            for html in filter(None, map(_html, cell.outputs)):
                blocks.append(_fenced("{raw} html", f'<div class="notebook-output">{html}</div>'))
    return "\n\n".join(blocks)


def _write_pages(app):
    shutil.rmtree(PAGES, ignore_errors=True)
    PAGES.mkdir()
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        (PAGES / f"{path.stem}.md").write_text(page(executed(path)), encoding="utf-8")
    (static := Path(app.outdir) / "_static").mkdir(parents=True, exist_ok=True)
    (static / "plotly.min.js").write_text(get_plotlyjs(), encoding="utf-8")


def _add_plotly(app, name, template, context, doctree):
    if name.startswith("notebooks/"):  # in the head, as figures are drawn while the page is read
        context["metatags"] += '<script src="../_static/plotly.min.js"></script>'


def setup(app):
    app.connect("builder-inited", _write_pages)
    app.connect("html-page-context", _add_plotly)
