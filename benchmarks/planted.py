"""Made-up data in which each claim is true, at the report's default numbers of prompts and seeds.

Geometry is planted in states, which go through the real fit, measures and controls. Behaviour is
planted in what each edit does to each prompt, and so tests the statistics and not the edits.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import geom, norm

import pdsf_lens as pdsf
from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.behaviour_trials import TIMING_TOKENS, edits_trial
from pdsf_lens.claims.geometry_trials import beside_factual, measure_trial
from pdsf_lens.claims.judgement import Judgement, judge
from pdsf_lens.claims.lenses import PAPER_RANKS
from pdsf_lens.claims.of_scale import constant_width, judge_widths
from pdsf_lens.claims.trial import Trial
from pdsf_lens.measures.definition import definitions

N, WIDTH = 96, 256
GROUPS = np.arange(N) // 8
Rng = np.random.Generator


def cloud(rng: Rng, rank: int, size: float = 1, rows: np.ndarray | None = None) -> np.ndarray:
    """Gaussian states of about this length in a random subspace. Equal `rows` share a state."""
    rows = np.arange(N) if rows is None else rows
    axes = np.linalg.qr(rng.normal(size=(WIDTH, rank)))[0]
    return size / rank**0.5 * rng.normal(size=(rows.max() + 1, rank))[rows] @ axes.T


def anchors(rng: Rng, count: int = N) -> np.ndarray:
    """Each prompt's unit anchor, among this many."""
    drawn = rng.normal(size=(count, WIDTH))[rng.permutation(N) % count]
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def shell(rng: Rng, on: bool, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """The lengths' deviations from their mean are multiplied by `spread`."""
    states = cloud(rng, 8 if spread < 1 else 32)
    lengths = np.linalg.norm(states, axis=1, keepdims=True)
    wanted = lengths.mean() + (lengths - lengths.mean()) * (spread if on else 1)
    return states * wanted / lengths, anchors(rng)


def orthogonal(rng: Rng, on: bool) -> tuple[np.ndarray, np.ndarray]:
    """Anchors are turned away from the main axes until they are 87° from them."""
    states, u = cloud(rng, 6), anchors(rng, 6)
    main = np.linalg.svd(states, full_matrices=False)[2][:6]
    u = u - 0.63 * on * u @ main.T @ main
    return states + 0.1 * rng.normal(size=(N, 1)) * u, u


def narrow(rng: Rng, on: bool) -> tuple[np.ndarray, np.ndarray]:
    """D has the paper's width of 4, which the parts along the anchors would double."""
    u = anchors(rng)
    rest = cloud(rng, 4 if on else 9) + cloud(rng, 10, 0.3) + cloud(rng, WIDTH, 0.1)
    return rest + 0.8 * rng.choice([-1, 1], (N, 1)) * u, u


def within(rng: Rng, on: bool) -> tuple[np.ndarray, np.ndarray]:
    """Within groups the width is the factual set's 4, and the groups widen it to about 12."""
    states = cloud(rng, 4 if on else 12) + cloud(rng, WIDTH, 1.6, GROUPS) + cloud(rng, WIDTH, 0.1)
    return states, anchors(rng)


def folded(rng: Rng, on: bool) -> tuple[np.ndarray, np.ndarray]:
    """D holds clusters, which the parts along the anchors blur."""
    u, clusters = anchors(rng, 8), rng.permutation(N) % 8 if on else None
    rest = cloud(rng, 8, 1, clusters) + cloud(rng, 16, 0.7) + cloud(rng, WIDTH, 0.2)
    return rest + 0.8 * on * rng.normal(size=(N, 1)) * u, u


def reversed_in_f(rng: Rng, on: bool) -> tuple[np.ndarray, np.ndarray]:
    """In F, two prompts in each of four groups are long and opposed, which no covariance shows."""
    u, sides = anchors(rng, 28), np.tile([1, -1, 0, 0, 0, 0, 0, 0], N // 8) * (GROUPS < 4)
    groups = cloud(rng, WIDTH, 8, GROUPS) + sides[:, None] * cloud(rng, WIDTH, 1.5, GROUPS)
    rest = on * groups + cloud(rng, 17, 5, np.arange(N) - (sides < 0)) + cloud(rng, WIDTH, 0.5)
    return rest - rest.mean(axis=0) + 40 * rng.choice([-1, 1], (N, 1)) * u, u


STATES = {
    "Thin shell": partial(shell, spread=3**-0.5),
    "Thicker than isotropic": partial(shell, spread=2),
    "Orthogonal prediction": orthogonal,
    "Narrow D and S": narrow,
    "Narrow within groups": within,
    "Folding": folded,
    "Anchoring adds folding": folded,
    "Reversal in F": reversed_in_f,
}


def lens_on(
    states: np.ndarray, directions: np.ndarray, prompts: pdsf.PromptSet, ranks: dict | None = None
) -> pdsf.Lens:
    """A lens on one layer of states."""
    states, directions = (torch.tensor(x, dtype=torch.float32) for x in (states, directions))
    return pdsf.fit(
        pdsf.Residuals(states[None], directions=directions, prompts=prompts), ranks=ranks
    )


def trial_on(lens: pdsf.Lens, measure: str, factual: pdsf.Lens, seed: int) -> Trial:
    """A measure's trial, as a report runs it."""
    trial = measure_trial(definitions()[measure], lens, lens.layers, seed)
    return beside_factual(trial, factual) if measure == "dimension" else trial


@cache
def _geometry(make: Callable, measure: str, seed: int, on: bool) -> Trial:
    rng, questions = np.random.default_rng([seed, on]), np.arange(224)
    states = cloud(rng, 4, rows=questions) + cloud(rng, WIDTH, 0.1, questions)
    factual = lens_on(states, rng.normal(size=states.shape), pdsf.prompts.factual())
    ranks = PAPER_RANKS if measure == "discrimination" else None
    return trial_on(
        lens_on(*make(rng, on), pdsf.prompts.narrative(), ranks), measure, factual, seed
    )


def _at(bin: str, *kinds: str) -> list[str]:
    return [f"{kind} at {bin}'s push" for kind in kinds]


AT_D = _at("D", "S", "no anchor", "mean", "isotropic", "covariance")
FROZEN, TEMPORAL = "F frozen at the previous token", ["plain step axes", "random of its rank"]
LEFT = {"D": 0.3, "S": 0.3} | dict.fromkeys(AT_D, 0.6)
# By trial and by what is measured, each condition's mean. The figures are the paper's where it has
# any. A control is given S's figure or, where that would make the claim false, the one shown.
MEANS = {
    "first-token": {
        "changed": {"D": 0.64} | dict.fromkeys(["S", "D about the mean", *AT_D], 0.282),
        "log KL": {"D": np.log(3)} | dict.fromkeys(["S", "D about the mean", *AT_D], 0),
    },
    "timing": {
        "tokens kept": {"D": 1.17, "S": 5.63, "F-topK": 6.52, "isotropic at S's push": 22.86}
        | dict.fromkeys(_at("S", "D", "no anchor", "mean"), 1.17),
        "changed": {"S": 0.92},
    },
    "direction": {"log KL": {"turn": np.log(3), "lengthen": 0, "shorten": 0}},
    "recovery": {f"{part} at the top": LEFT for part in ("state", "D", "S")}
    | {f"{part} at the edit": dict.fromkeys(LEFT, 1) for part in ("state", "D", "S")},
    "outcomes": {
        "Frame-shift": {"D": 0.423, "F-topK": 0.065} | dict.fromkeys(["S", *AT_D], 0.088),
        "Failure": {"D": 0.061, "S": 0.04, "F-topK": 0.09} | dict.fromkeys(AT_D, 0.4),
    },
    "decay": {"cosine": {"F": 0.55, "state": 0.3}},
    "temporal": {
        "Failure": {"F-dynamic": 0.923, FROZEN: 0.923}
        | dict.fromkeys([*TEMPORAL, "random, frozen alike"], 0.5)
    },
}
# The prompts and seeds of the trials that generate whole outputs. The others have 96 and 3.
SIZES = {"outcomes": (48, 2), "temporal": (48, 2), "decay": (48, 1)}
# The share of the variance that a prompt has in common over all conditions and seeds.
OF_PROMPT = 0.3


def _drawn(measured: str, mean: float, z: np.ndarray) -> np.ndarray:
    if measured == "log KL":
        return mean + z
    if measured == "tokens kept":
        return np.minimum(geom.ppf(norm.cdf(z), 1 / (1 + mean)) - 1, TIMING_TOKENS)
    if measured in ("changed", "Frame-shift", "Failure"):
        return (norm.cdf(z) < mean).astype(float)
    return mean * np.exp(0.3 * z)


def _behaviour(name: str, rng: Rng, like: Callable[[str], str]) -> Trial:
    """Each condition acts as the one that `like` names for it does."""
    count, seeds = SIZES.get(name, (N, 3))
    frames, prompt = [], np.tile(np.arange(count), seeds)
    for measured, means in MEANS[name].items():
        own = rng.normal(size=count)[prompt] * OF_PROMPT**0.5
        for condition, mean in means.items():
            z = own + rng.normal(size=len(prompt)) * (1 - OF_PROMPT) ** 0.5
            values = _drawn(measured, means.get(like(condition), mean), z)
            rows = {"prompt": prompt, "condition": condition, "layer": 0, measured: values}
            frames.append(pd.DataFrame(rows))
    frame, prompts = pd.concat(frames, ignore_index=True), pdsf.prompts.narrative()[:: N // count]
    return edits_trial(frame, prompts, {measured: frame[measured] for measured in MEANS[name]})


def _widths(rng: Rng, slope: float) -> pd.DataFrame:
    """Eighteen models over a range of 4×, which scatter as the paper's do."""
    rows = [
        {"model": str(d), "d_model": d, "bin": bin, "value": np.exp(rng.normal(0, scatter))}
        | {k: d**slope * np.exp(rng.normal(0, scatter)) for k in ("null", "no anchor", "twin")}
        for d in np.geomspace(512, 2048, 18)
        for bin, scatter in {"D": 0.19, "S": 0.14}.items()
    ]
    return pd.DataFrame(rows)


def verdict(name: str, seed: int, *, explained: bool = False) -> Judgement:
    """The verdict on a planted claim.

    If it is `explained`, the claim is false: geometry lacks the planted structure, and in behaviour
    one control, chosen by the seed, has the effect too.
    """
    rng = np.random.default_rng(seed)
    if name == constant_width.name:
        return judge_widths(_widths(rng, 0 if explained else 1))
    (claim,) = (claim for claim in CLAIMS if claim.name == name)
    if name in STATES:
        made = partial(_geometry, STATES[name], claim.trial)
        return judge(claim, made(seed, not explained), made(seed + 1000, False))
    rivals = [*claim.controls, "twin"]
    rival = rivals[seed % len(rivals)] if explained else None
    trial = _behaviour(claim.trial, rng, lambda c: claim.subject if c == rival else c)
    weakest = min(claim.controls, default="lengthen")  # in a twin, every edit acts as a control
    return judge(
        claim, trial, _behaviour(claim.trial, rng, lambda c: c if rival == "twin" else weakest)
    )


NAMES = [claim.name for claim in (*CLAIMS, constant_width)]
