"""The README and the manual run as written, and the API page is complete."""

import inspect
import re
from pathlib import Path

import pytest
import tiny

import pdsf_lens as pdsf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block's code, moved down to its place so that a traceback gives the page's line."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in BLOCK.finditer(text)]


@pytest.mark.real
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    blocks = python_blocks(page)
    if not tiny.HAS_HOOKED and re.search(r"HookedTransformer|hooked=True", "".join(blocks)):
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_escapes_being_run(page):
    openings = re.findall(r"^\s*(?:```+|~~~+)\s*py", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(openings) == len(python_blocks(page))


def test_api_page_lists_the_public_names():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\.\. auto\w+:: (?:pdsf_lens::)?(\w+)", page, re.MULTILINE)
    assert set(listed) - {"plots"} == set(pdsf.__all__)


@pytest.mark.parametrize("name", pdsf.__all__)
def test_public_name_has_an_example(name):
    public = getattr(pdsf, name)
    if inspect.ismodule(public):
        documented = [function for _, function in inspect.getmembers(public, inspect.isfunction)]
    else:
        documented = [public]
    assert documented
    assert all(">>> " in (each.__doc__ or "") for each in documented)
