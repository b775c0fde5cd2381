"""Made-up activations with known structure."""

import numpy as np
import torch

import pdsf_lens as pdsf


def clusters(seed, *, layers=1, groups=8, size=10, d=96, apart=1.0, tokens=7):
    """Gaussian clusters about a common mean, with a falling spectrum and a few anchors."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(groups), size)
    spread = 1 / np.sqrt(1 + np.arange(d) / 6)
    means = apart * rng.standard_normal((layers, groups, d))[:, labels]
    states = (means + rng.standard_normal((layers, len(labels), d))) * spread
    states += 0.3 * rng.standard_normal(d)
    ids, rows = rng.integers(tokens, size=len(labels)), rng.standard_normal((tokens, d))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return {"states": states, "tokens": ids, "directions": rows[ids], "groups": labels}


def lens_of(data, *, layer_norm=False, prompts=None, **options):
    states = torch.as_tensor(data["states"]).float()
    residuals = pdsf.Residuals(**data | {"states": states}, layer_norm=layer_norm, prompts=prompts)
    return pdsf.fit(residuals, **options)


def row(result, **labels):
    """The one row of a result's frame that has these labels."""
    frame = result.frame
    for column, wanted in ({"variant": "observed"} | labels).items():
        frame = frame[frame[column] == wanted]
    (found,) = frame.itertuples()
    return found
