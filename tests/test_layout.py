"""Each name is used for one thing, and a measure or a claim is declared in one place."""

import ast
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny

import pdsf_lens as pdsf
from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.measures.definition import definitions
from pdsf_lens.report.sections import SECTIONS

PACKAGE = Path(pdsf.__file__).parent
FILES = [path for path in PACKAGE.rglob("*.py") if path.stem != "__init__"]
MEASURE = '''"""How long the states are."""

from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import points


class Length(Definition):
    name, title, axis, reading = "length", "Mean length", "norm", "Read it against one."

    def formula(self, cloud):
        return {"state": cloud.states.norm(dim=-1).mean(dim=-1)}

    def controls(self, cloud, draws):
        yield from points("unit sphere", {"state": cloud.states.new_ones(len(cloud.blocks))})
'''
CLAIM = """

@claim("Long", section="length", statement="States are long.", published=["Never"],
       quantity=Quantity("norm", ".1f"), bar=1, margin=1, controls={"unit sphere": "a sphere"})
def long(trial, variant):
    return trial["state", variant]
"""


def test_no_two_files_or_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in FILES]
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter([path.name for path in FILES] + classes)
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", definitions())
def test_every_measure_has_a_method_a_section_and_a_line_in_the_manual(name):
    key = definitions()[name].key
    assert callable(getattr(pdsf.Lens, name.replace(" ", "_")))
    assert key in [section.key for section in SECTIONS]
    assert f"`{key}`" in (Path(__file__).parents[1] / "docs" / "report.md").read_text("utf-8")


def test_every_claim_is_shown_in_a_section():
    assert {claim.section for claim in CLAIMS} <= {section.key for section in SECTIONS}


def test_one_new_file_and_one_record_reach_the_report(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "pdsf_lens")
    (copy / "measures" / "length.py").write_text(MEASURE, encoding="utf-8")
    with (copy / "claims" / "of_geometry.py").open("a", encoding="utf-8") as claims:
        claims.write(CLAIM)
    options = [tiny.save_folder(tmp_path / "model"), "--skip", ",".join(EXPERIMENTS)]
    subprocess.run(
        [sys.executable, "-m", "pdsf_lens", "report", *options], cwd=tmp_path, check=True
    )
    page = (tmp_path / "pdsf-report.html").read_text(encoding="utf-8")
    for text in (
        "How long the states are.",
        "Read it against one.",
        "unit sphere",
        "are long.",
        "A sphere: 1.0",
    ):
        assert text in page
