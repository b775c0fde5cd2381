"""Real models: the paper's own numbers, and the same lens from every way of loading."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from pytest import approx
from synthetic import row

import pdsf_lens as pdsf
from pdsf_lens.measures.cloud import Cloud

pytestmark = pytest.mark.real
REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
FILES = ["SpecA_prompts_v4_full_factorial", "SpecB_experimental_prompts", "Diverse_prompts"]
PAPER = {"method": "paper", "prepend_bos": False}


@pytest.fixture(scope="module", params=["gpt2", "smollm2-135m-instruct"])
def reference(request):
    """What the paper's code returns on one model, and that model."""
    if not REFERENCE.exists():
        pytest.skip("The reference values are not part of the repository")
    values = json.loads((REFERENCE / "values" / f"{request.param}.json").read_text())
    return values, pdsf.load(values["model"])


@pytest.mark.parametrize("name", FILES)
def test_the_papers_method_gives_the_papers_geometry(reference, name):
    values, model = reference
    expected = values["geometry"][f"{name}.json"]
    prompts = pdsf.PromptSet.read(REFERENCE / "prompts" / f"{name}.json")
    lens = pdsf.fit(model, prompts, layers=map(int, expected["layers"]), **PAPER)
    fixed = pdsf.fit(lens.residuals, method="paper", ranks={"D": 12, "S": 16})
    assert lens.residuals.tokens.tolist() == expected["predicted_tokens"]
    energy, dimension = lens.energy(controls=False), lens.dimension(controls=False)
    discrimination, complexity = fixed.discrimination(controls=False), fixed.complexity()
    for layer, numbers in zip(lens.layers, expected["layers"].values(), strict=True):
        adaptive, held = numbers["adaptive"], numbers["ranks_12_16"]
        assert lens.ranks.loc[layer].to_dict() == adaptive["rank"]
        for bin, value in adaptive["participation_ratio"].items():
            found = row(dimension, layer=layer, bin=bin[0], estimator="participation ratio")
            assert found.value == approx(value, rel=1e-3)
        for result, variant, by_bin, tolerance in (
            (energy, "observed", adaptive["energy"], 1e-4),
            (discrimination, "observed", held["discrimination"], 0.005),
            (complexity, "observed", held["complexity"], 0.005),
            (complexity, "shifted PCA", held["complexity_shifted_pca"], 0.005),
        ):
            found = {
                bin: row(result, layer=layer, bin=bin, variant=variant).value for bin in by_bin
            }
            assert found == approx(by_bin, abs=tolerance)
        angle = row(fixed.angle(layer, controls=False), estimator="pooled")
        assert angle.value == approx(held["angle_degrees"], abs=0.1)
        assert Cloud.of(fixed._fit, [layer]).pooled.shape[-1] == held["pooled_p_rank"]


def test_the_papers_method_gives_the_papers_tokens(reference):
    values, model = reference
    expected = values["generation"]
    prompts = pdsf.PromptSet.read(REFERENCE / "prompts" / expected["file"])
    lens = pdsf.fit(model, prompts[: expected["fitted_on_first"]], **PAPER)
    settings = {key: expected[key] for key in ("layer", "seed", "max_new_tokens")}
    edits = {bin: pdsf.Rotate(bin) for bin in expected["rank"]}
    run = lens.generate(prompts[: expected["generated_for_first"]], edits, **settings)
    for name, rows in expected["tokens"].items():
        assert sum(a == b for a, b in zip(rows, run.tokens[name], strict=True)) >= 0.9 * len(rows)


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="TransformerLens 4 has no HookedTransformer")
def test_gpt2_gives_one_lens_however_it_is_loaded(tmp_path):
    from transformer_lens import HookedTransformer

    prompts = pdsf.prompts.narrative()
    bridged = pdsf.fit(pdsf.load("gpt2"), prompts)
    expected = bridged.generate(prompts[::8], max_new_tokens=12).tokens
    for model in (HookedTransformer.from_pretrained("gpt2"), pdsf.load("gpt2", hooked=True)):
        lens = pdsf.fit(model, prompts)
        assert lens.ranks.equals(bridged.ranks)
        for bin in "PDSF":
            a, b = lens.decompose()[bin], bridged.decompose()[bin]
            assert (a - b).norm() < 1e-3 * b.norm()
        torch.testing.assert_close(lens.basis("D", 7), bridged.basis("D", 7), atol=1e-3, rtol=0)
        tokens = lens.generate(prompts[::8], max_new_tokens=12).tokens
        same = [
            a == b for name in tokens for a, b in zip(tokens[name], expected[name], strict=True)
        ]
        assert sum(same) >= 0.95 * len(same)
        assert pdsf.Lens.load(bridged.save(tmp_path / "lens"), model).model is model


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_decoding_replay_and_the_models_own_generate_agree(name):
    prompts, edit, steps = pdsf.prompts.diverse(), pdsf.Rotate("S"), {"max_new_tokens": 10}
    lens, texts = pdsf.fit(pdsf.load(name), prompts[::2]), prompts[::8]
    assert len(lens.provenance["revision"]) == 40
    run = lens.generate(texts, {"S": edit}, **steps)
    replayed = lens.divergence(texts, {"S": edit}, layers=0.7, **steps).frame
    assert (replayed["steps_observed"] == run.frame["steps_observed"]).mean() >= 0.9
    with lens.hooks(edit, texts) as inputs:
        own = lens.model.generate(**inputs, do_sample=False, verbose=False, **steps)
    pairs = zip(own[:, inputs["input"].shape[1] :].tolist(), run.tokens["S"], strict=True)
    assert sum(a[: len(b)] == b for a, b in pairs) >= 0.9 * len(texts)


@pytest.mark.parametrize("name", ["distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_bfloat16_keeps_the_fast_path_and_stays_near_float32(name):
    prompts = pdsf.prompts.narrative()[:6]
    half, full = (pdsf.fit(pdsf.load(name, dtype=d), prompts) for d in ("bfloat16", "float32"))
    assert half.generate(prompts[0], max_new_tokens=2).provenance["path"] == "fast"
    found, expected = half.residuals.states, full.residuals.states
    assert ((found - expected).norm(dim=-1) < 0.05 * expected.norm(dim=-1)).all()


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="TransformerLens 4 has no HookedTransformer")
def test_pythia_overflows_float16_and_is_refused():
    model = pdsf.load("EleutherAI/pythia-70m", hooked=True, dtype="float16")
    with pytest.raises(pdsf.Refusal, match="overflow in float16"):
        pdsf.fit(model, pdsf.prompts.narrative()[:12])
