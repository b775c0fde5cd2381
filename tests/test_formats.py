"""Files that earlier releases saved must open, whole, in this one. Never rewrite them."""

import json
from pathlib import Path

import pytest
import torch

import pdsf_lens as pdsf

FOLDER = Path(__file__).parent / "data" / "format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED["results"])
def test_a_result_of_format_1_opens_with_its_numbers_and_draws(kind):
    result, expected = pdsf.Result.load(FOLDER / f"{kind}.pdsf"), EXPECTED["results"][kind]
    assert (type(result).__name__, len(result.frame)) == (kind, expected["rows"])
    sums = result.frame.select_dtypes("number").sum().astype(float).to_dict()
    assert sums == pytest.approx(expected["sums"])
    assert result.provenance["model"] == "tiny-llama"
    assert result.plot().data and "<table" in result._repr_html_()


def test_a_lens_and_residuals_of_format_1_open_and_measure():
    lens, residuals = (
        pdsf.Lens.load(FOLDER / "Lens.pdsf"),
        pdsf.Residuals.load(FOLDER / "Residuals.pdsf"),
    )
    assert torch.equal(lens.residuals.states, residuals.states)
    assert list(residuals.prompts.texts) == EXPECTED["prompts"]
    assert lens.energy(controls=False).frame["value"].tolist() == pytest.approx(
        EXPECTED["energy"], abs=1e-5
    )
    assert lens.basis("F-dynamic", 1).sum().item() == pytest.approx(EXPECTED["dynamic"], abs=1e-4)
    torch.testing.assert_close(
        pdsf.fit(residuals, ranks={"D": 3, "S": 4}).basis("S", 2),
        lens.basis("S", 2),
        atol=1e-4,
        rtol=0,
    )
    assert lens.with_anchor("runner-up").residuals.tokens.tolist() == EXPECTED["runner-up"]


def test_a_generation_of_format_1_keeps_its_tokens():
    assert pdsf.Generation.load(FOLDER / "Generation.pdsf").tokens == EXPECTED["tokens"]
