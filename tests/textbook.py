"""PDSF one prompt at a time in NumPy and SciPy, straight from its definition, to test against."""

from contextlib import ExitStack

import numpy as np
import torch
from scipy.linalg import polar
from scipy.spatial.distance import pdist, squareform


def axes(rows):
    _, singular, vt = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return vt.T, singular**2


def ratio(rows):
    variances = axes(rows)[1]
    return variances.sum() ** 2 / (variances**2).sum()


def cut(states, anchors, ranks=None):
    """X, Y and Z, and the basis cut from each, by three separate decompositions."""
    rows = np.array([h - u * (u @ h) for h, u in zip(states, anchors, strict=True)])
    left, bases = {}, {}
    for bin, (low, high) in {"D": (2, 12), "S": (4, 16), "F-topK": (2, 64)}.items():
        rank = (ranks or {}).get(bin, min(high, max(low, round(ratio(rows)))))
        left[bin], bases[bin] = rows, axes(rows)[0][:, :rank]
        rows = rows - rows @ bases[bin] @ bases[bin].T
    return left, bases


def tilted(anchor, bases):
    """Each basis moved to the nearest orthonormal one that is orthogonal to all before it."""
    taken, moved = anchor[:, None], []
    for basis in bases:
        moved.append(polar(basis - taken @ taken.T @ basis)[0])
        taken = np.hstack([taken, moved[-1]])
    return moved


def cohens_d(a, b):
    pooled = ((len(a) - 1) * a.var() + (len(b) - 1) * b.var()) / (len(a) + len(b) - 2)
    return (a.mean() - b.mean()) / np.sqrt(pooled)


def discrimination(rows, groups):
    cosines = 1 - pdist(rows, "cosine")
    same = pdist(np.unique(groups, return_inverse=True)[1][:, None]) == 0
    return cohens_d(cosines[same], cosines[~same])


def folding(rows):
    distances = pdist(rows)
    return np.sort(squareform(distances), axis=1)[:, 1:9].mean() / distances.mean()


def forward(model, ids, edit=None, layer=0, start=None):
    """One uncached pass of a plain Transformers model: the last position's logits and states.

    `edit(state, step)` is applied to every position from `start`, by default the last.
    """
    blocks = next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    states, start = [], len(ids) - 1 if start is None else start

    def hook(block, args, output):
        resid = (output[0] if isinstance(output, tuple) else output).clone()
        for step in range(len(ids) - start) if edit and block is blocks[layer] else ():
            resid[0, start + step] = edit(resid[0, start + step].clone(), step)
        states.append(resid[0, -1].clone())
        return (resid, *output[1:]) if isinstance(output, tuple) else resid

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(hook))
        return model(torch.tensor([ids]), use_cache=False).logits[0, -1], torch.stack(states)


@torch.no_grad()
def generate(model, ids, steps, edit=None, layer=0, stops=(0,)):
    """Greedy decoding of one prompt. Each pass makes all the edits again."""
    made, logits = [], []
    while len(made) < steps and not (made and made[-1] in stops):
        logits.append(forward(model, [*ids, *made], edit, layer, len(ids) - 1)[0])
        made.append(int(logits[-1].argmax()))
    return made, torch.stack(logits)
