"""The notebooks: how they are committed, how they install the package, and that they run."""

import importlib.util
import json
import subprocess
import sys
from html import escape
from pathlib import Path

import nbformat
import notebook_pages
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def code(path):
    return [cell for cell in read(path).cells if cell.cell_type == "code"]


@pytest.fixture
def install(monkeypatch):
    """Runs the install cell in the notebooks' folder, and returns the commands that it gave."""

    def run(source="..", *, present=False):
        commands = []
        with monkeypatch.context() as patch:
            patch.chdir(ROOT / "notebooks")
            patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
            if not present:
                patch.setattr(importlib.util, "find_spec", lambda name: None)
            exec(code(NOTEBOOKS[0])[0].source.replace('".."', repr(str(source))), {})
        return commands

    return run


def test_the_notebooks_are_numbered_and_the_manual_lists_them():
    assert [path.name[:2] for path in NOTEBOOKS] == [f"{n}_" for n in range(1, len(NOTEBOOKS) + 1)]
    assert ":glob:\n\nnotebooks/*" in (ROOT / "docs/index.md").read_text(encoding="utf-8")


@each
def test_a_notebook_is_committed_without_outputs(path):
    nbformat.validate(read(path))
    assert not any(cell.outputs or cell.execution_count for cell in code(path))
    assert "widgets" not in read(path).metadata


@each
def test_the_same_install_cell_comes_first_under_the_title(path):
    title, first = read(path).cells[:2]
    assert title.source.startswith("# ") and "SOURCE = " in first.source
    assert first.source == code(NOTEBOOKS[0])[0].source


@each
def test_cells_fit_on_a_screen(path):
    assert max(len(cell.source.splitlines()) for cell in code(path)) <= 20


def test_the_quick_start_has_under_twenty_cells():
    assert len(read(NOTEBOOKS[0]).cells) < 20


@pytest.mark.parametrize("path", NOTEBOOKS[1:6], ids=lambda path: path.stem)
def test_a_lesson_ends_with_exercises_and_code_that_solves_each(path):
    cells = read(path).cells
    start = next(i for i, cell in enumerate(cells) if cell.source.startswith("## Exercises"))
    solved = [i for i in range(start, len(cells)) if "### Solution" in cells[i].source]
    asked = [line for line in cells[start].source.splitlines() if line[:3] in ("1. ", "2. ", "3. ")]
    assert len(solved) == len(asked) >= 2
    assert all(cells[i + 1].cell_type == "code" for i in solved)


def test_the_install_cell_does_nothing_where_the_package_is_present(install):
    assert install(present=True) == []


def test_the_install_cell_installs_from_the_checkout_a_wheel_or_a_url(install, tmp_path):
    wheel, url = tmp_path / "pdsf_lens-0.1.0-py3-none-any.whl", "git+file:///some/checkout"
    wheel.touch()
    for source, address in (("..", ROOT.resolve().as_uri()), (wheel, wheel.as_uri()), (url, url)):
        (command,) = install(source)
        assert command[:4] == [sys.executable, "-m", "pip", "install"]
        assert command[-1] == f"pdsf-lens[widgets] @ {address}"


def test_the_install_cell_asks_for_a_source_when_there_is_none(install, tmp_path):
    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        install(tmp_path)


@pytest.mark.real
@each
def test_a_notebook_runs_on_real_models(path, tmp_path):
    notebook = notebook_pages.execute_and_keep(path, tmp_path)  # the manual shows this run
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    results = [
        output.data["text/plain"]
        for output in outputs
        if output.output_type == "execute_result" and "text/plain" in output.data
    ]
    assert "False" not in results, "A cell that checks a claim came out false."
    assert 'role=\\"alert' not in nbformat.writes(notebook), "The explorer shows an error."
    if path == NOTEBOOKS[0]:
        red = [output.text for output in outputs if output.get("name") == "stderr"]
        assert red == [] and "widget-view" not in nbformat.writes(notebook)


def test_the_manual_runs_a_notebook_only_if_no_run_of_it_is_kept(tmp_path, monkeypatch):
    runs, path = [], tmp_path / "lesson.ipynb"
    monkeypatch.setattr(notebook_pages, "KEPT", tmp_path / "kept")
    monkeypatch.setattr(
        notebook_pages, "execute", lambda read, _: runs.append(read.cells[0].source)
    )
    for source in ("1", "1", "2"):
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
        assert notebook_pages.executed(path).cells[0].source == source
    assert runs == ["1", "2"]


def test_a_page_of_the_manual_shows_figures_and_tables_and_keeps_text_as_text(lens):
    typed, make = "````\n</script><b id='typed'>", nbformat.v4
    figure = json.loads(lens.energy().plot().update_layout(title=typed).to_json())
    outputs = [
        make.new_output("stream", text=f"\rFitting: 3/9\r    \r{typed}"),
        make.new_output("execute_result", {"application/vnd.plotly.v1+json": figure}),
        make.new_output("execute_result", {"text/html": "<table>", "text/plain": "plain"}),
    ]
    page = notebook_pages.page(make.new_notebook(cells=[make.new_code_cell("x", outputs=outputs)]))
    assert "Plotly.newPlot" in page and "<table>" in page and escape(typed) in page
    assert "<b id=" not in page and "Fitting" not in page
