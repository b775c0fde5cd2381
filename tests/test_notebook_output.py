"""What a notebook shows after loading a model, and after a mistake in an edit."""

import re

import nbformat
import pytest
import tiny
from notebook_pages import execute

pytestmark = pytest.mark.real
CELLS = {
    "load": "import pdsf_lens as pdsf\nmodel = pdsf.load('model')",
    "download": """from huggingface_hub.utils import tqdm
from pdsf_lens.models.loading import no_bars_left
with no_bars_left():
    list(tqdm(range(3), disable=False))
list(tqdm(range(3), disable=False));""",
    "fit": """lens = pdsf.fit(model, pdsf.prompts.narrative()[:24], layers=1)
def mine(parts, step):
    return parts.state - parts.Q
class Mine:
    def start(self, run):
        return run.Q""",
    "function": "lens.generate('Hi', pdsf.Matched(pdsf.Rotate('D'), to=mine), layer=1)",
    "hooks": "with lens.hooks(mine, 'Hi', layer=1) as inputs:\n    model.generate(**inputs)",
    "start": "lens.generate('Hi', Mine(), layer=1)",
    "no state": "lens.generate('Hi', lambda parts, step: 3, layer=1)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    tiny.save_folder(folder / "model")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TQDM_DISABLE")
        execute(notebook, folder, allow_errors=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def traceback(outputs):
    (error,) = [output for output in outputs if output.output_type == "error"]
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))


def test_loading_leaves_no_widget_and_nothing_in_red(outputs):
    assert all(output.get("name") == "stdout" for output in outputs["load"])


def test_a_bar_of_the_hub_is_removed_after_loading_and_only_then(outputs):
    during, after = outputs["download"]
    assert during.data == {"text/plain": ""}
    assert "application/vnd.jupyter.widget-view+json" in after.data


@pytest.mark.parametrize(
    ("cell", "function"), [("function", "mine"), ("hooks", "mine"), ("start", "Mine.start")]
)
def test_a_mistake_in_an_edit_leads_with_the_users_frame(outputs, cell, function):
    lines = traceback(outputs[cell]).splitlines()
    assert lines[2].startswith("Cell In[3]") and f"in {function}(" in lines[2]
    assert lines[-1].startswith("AttributeError") and len(lines) < 12


def test_an_edit_that_returns_no_state_gives_the_message_alone(outputs):
    shown = traceback(outputs["no state"])
    assert "must return the new state" in shown and "File " not in shown
