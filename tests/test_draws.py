"""Random draws: sampling, the controls' draws on a device, and how many are made."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

import pdsf_lens as pdsf
from pdsf_lens.decomposition import draws
from pdsf_lens.interventions.sampling import chooser


def test_samples_follow_the_softmax_and_are_independent():
    logits, count = torch.tensor([0.0, 1.0, 2.0, -4.0]), 20_000
    batch = SimpleNamespace(prompts=[0, 1], model=SimpleNamespace(device="cpu"))
    choose, steps = chooser(["one", "two"], batch, count, 2.0, seed=0), torch.arange(count)
    one, two = (choose(logits.expand(count, 4), 0 * steps + p, steps) for p in (0, 1))
    expected = (logits.double() / 2).softmax(dim=0)
    for pairs in (4 * one + two, (4 * one[::2] + one[1::2])):  # across prompts, and across steps
        both = len(pairs) * torch.outer(expected, expected).flatten()
        assert stats.chisquare(pairs.bincount(minlength=16), both).pvalue > 0.01


def test_uniform_draws_are_those_of_split_mix():
    state, mask, expected = int(np.random.default_rng(3).integers(2**63)), 2**64 - 1, []
    for _ in range(50):
        z = state = (state + 0x9E3779B97F4A7C15) & mask
        z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & mask
        z = ((z ^ z >> 27) * 0x94D049BB133111EB) & mask
        expected.append((((z ^ z >> 31) >> 12) + 0.5) / 2**52)
    assert draws.uniform(np.random.default_rng(3), 50, "cpu").tolist() == expected


@pytest.mark.parametrize("measure", ["angle", "dimension", "shell", "complexity", "discrimination"])
def test_controls_drawn_on_a_device_agree_with_the_hosts(lens, measure, monkeypatch):
    monkeypatch.setattr(draws, "ON_HOST", {"cpu", "cuda"})
    host = getattr(lens, measure)([1]).frame.query("interval == '95% band'")
    monkeypatch.setattr(draws, "ON_HOST", set())
    both = getattr(lens, measure)([1, 3]).frame.query("interval == '95% band' and layer == 1")
    device = getattr(lens, measure)([1]).frame.query("interval == '95% band'")
    np.testing.assert_allclose(both["value"], device["value"], rtol=1e-4, atol=1e-6)
    assert device["value"].between(host["low"], host["high"]).equals(host["value"].notna())
    assert not device["value"].equals(host["value"])


def test_each_prompt_draws_once_for_a_seed_however_many_batches_there_are(lens, monkeypatch):
    texts, labels, generator = [f"Draw {i}" for i in range(12)], [], draws.generator
    monkeypatch.setattr("pdsf_lens.models.engine.streams.row_limit", lambda *_: 12)
    monkeypatch.setattr(draws, "generator", lambda *key: labels.append(key) or generator(*key))
    lens.divergence(texts, pdsf.Rotate("D"), layers=1, seeds=40, max_new_tokens=1)
    assert len(labels) == len(set(labels)) == 12 * 40
