"""The benchmark runs, and its check of the peers' tokens can fail."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

import pdsf_lens as pdsf

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.real
def test_the_peers_make_the_same_tokens_on_both_model_classes():
    options = "toy", "--only", "single", "fit", "--profile", "--dtype", "float32"
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "speed.py", *options]).decode()
    assert printed.count("| 2 of 2 |") == 3 + 2 * tiny.HAS_HOOKED
    assert "matrix products" in printed


@pytest.mark.ties
def test_rows_may_part_at_a_tie_and_nowhere_else(lens, prompts, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from speed import check_tokens

    run = lens.generate(prompts[:2], {"D": pdsf.Rotate("D")}, max_new_tokens=4)
    theirs = [*run.tokens["baseline"], *run.tokens["D"]]
    *start, chosen = theirs[3]
    theirs[3] = [*start, 5]
    subject = SimpleNamespace(plain=tiny.transformers_model().to(tiny.DEVICE))
    sides = SimpleNamespace(result=run), {"A peer": SimpleNamespace(result=theirs)}
    with pytest.raises(SystemExit, match="more than rounding"):
        check_tokens(subject, lens, [None, "D"], *sides)
    with torch.no_grad():
        subject.plain.lm_head.weight[5] = subject.plain.lm_head.weight[chosen]
    check_tokens(subject, lens, [None, "D"], *sides)
    assert capsys.readouterr().out.count("A peer: row 3 parts") == 2
