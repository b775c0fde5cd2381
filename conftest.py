"""Fixtures for the tests and for the examples in docstrings."""

import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ["PDSF_LENS_SCORER"] = "none"  # only the tests of real models download the scorer

import tiny

import pdsf_lens as pdsf
from pdsf_lens.models.adapter import Model

if "PYTEST_XDIST_WORKER" in os.environ:  # threads of several workers would wait for each other
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

if not tiny.HAS_HOOKED:  # these import what TransformerLens 4 lacks
    collect_ignore = ["pdsf_lens/models/hooked.py", "pdsf_lens/models/fast/hooked_blocks.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def prompts():
    return pdsf.prompts.narrative()[:48]


@pytest.fixture(scope="session")
def model():
    return tiny.bridge("llama")


@pytest.fixture(scope="session")
def lens(model, prompts):
    return pdsf.fit(model, prompts)


@pytest.fixture(scope="session", params=["bridge", "hooked"])
def either(request, prompts):
    """A lens on each model class."""
    if request.param == "bridge":
        return pdsf.fit(tiny.bridge("llama", chat=True), prompts)
    if not tiny.HAS_HOOKED:
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    return pdsf.fit(tiny.hooked(), prompts)


@pytest.fixture(autouse=True)
def _no_near_ties(request, monkeypatch):
    """Fails a test in which rounding could choose a token, as it would fail on some machine."""
    gaps, logits = [1.0], Model.logits

    def watched(model, resid):
        found = logits(model, resid)
        if model.coarsest_dtype == torch.float32 and len(found):
            gaps.append(float(-found.detach().topk(2).values.diff().nan_to_num(-1).max()))
        return found

    excused = any(map(request.node.get_closest_marker, ("real", "ties")))
    if not (excused or isinstance(request.node, pytest.DoctestItem)):
        monkeypatch.setattr(Model, "logits", watched)
    yield
    assert min(gaps) > 2e-5, "Two tokens nearly tie here. Give this test other prompts."


@pytest.fixture(autouse=True)
def _only_real_tests_download(request, monkeypatch):
    if request.node.get_closest_marker("real"):
        monkeypatch.delenv("PDSF_LENS_SCORER")
    else:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _examples(request):
    """Docstring examples run in an empty folder, with a model, prompts and a lens of their own."""
    if isinstance(request.node, pytest.DoctestItem):
        model, prompts = map(request.getfixturevalue, ("model", "prompts"))
        names = {"model": model, "prompts": prompts, "lens": pdsf.fit(model, prompts)}
        request.node.dtest.globs.update(names, pdsf=pdsf, torch=torch)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
