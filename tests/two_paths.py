"""What the tests compare between a fast path and the plain one."""

import pandas as pd
import torch

import pdsf_lens as pdsf

STEPS = {"max_new_tokens": 10}
EDITS = {"D": pdsf.Dose(pdsf.Rotate("D"), 0.1), "lag": pdsf.Freeze("S", lag=1)}


def results(lens, prompts):
    texts = prompts[1::7]
    replayed = lens.divergence(texts, EDITS, layers=[0, 2], stop_early=False, **STEPS)
    tokens = lens.generate(texts, EDITS, layer=1, **STEPS).tokens
    return tokens, replayed.frame, replayed.kl, lens.decompose(texts).D


def assert_same(a, b):
    assert a[0] == b[0]
    pd.testing.assert_frame_equal(a[1], b[1], rtol=1e-3)
    torch.testing.assert_close(a[2:], b[2:], atol=2e-3, rtol=1e-3, equal_nan=True)
