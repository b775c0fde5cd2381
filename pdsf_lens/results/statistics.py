"""Survival curves and intervals. Prompts are what is resampled: seeds of one prompt go together."""

import math
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.stats import binomtest

Array = NDArray[np.float64]
RESAMPLES = 999


@lru_cache(maxsize=4)
def weights(prompts: int) -> Array:
    """`[1 + resample, prompt]`: the data as they are, then bootstrap counts of each prompt."""
    counts = np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)
    return np.vstack([np.ones(prompts), counts])


def interval(draws: Array) -> tuple[Array, Array, Array]:
    """The observed value, which is the first, and the 95% interval of the resampled ones."""
    ends = pd.DataFrame(draws[1:]).quantile([0.025, 0.975], interpolation="nearest")
    low, high = ends.to_numpy().reshape(2, *draws.shape[1:])
    return draws[0], low, high


def survival(rows: pd.DataFrame, steps: int) -> Array:
    """`[1 + resample, step]`: the share of all outputs that are still unchanged after each step.

    An output that reached its stop token unchanged is not censored: it is known never to change.
    """
    first = rows[["first_divergence"]].to_numpy(float, na_value=np.nan)
    unchanged = pd.DataFrame(~(first <= np.arange(steps)))
    return resampled_mean(unchanged.groupby(rows["prompt"].to_numpy()).mean().to_numpy(float))


def steps_unchanged(rows: pd.DataFrame) -> Array:
    """By prompt, how many tokens match the baseline before the first change or the end."""
    matching = rows["steps_observed"] - rows["first_divergence"].notna()
    return matching.groupby(rows["prompt"]).mean().to_numpy(float)


def resampled_mean(by_prompt: Array) -> Array:
    """The mean over the first axis: as observed, and then in each resample."""
    return weights(len(by_prompt)) @ by_prompt / len(by_prompt)


def wilson(share: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. A mean over seeds can lie between two whole counts, and so does it."""
    if count == 0:
        return np.nan, np.nan
    hits = round(share * count, 9)
    whole = sorted({math.floor(hits), math.ceil(hits)})
    ends = np.array([binomtest(k, count).proportion_ci(method="wilson") for k in whole])
    return float(np.interp(hits, whole, ends[:, 0])), float(np.interp(hits, whole, ends[:, 1]))


def mean_curves(frame: pd.DataFrame, by: list[str], x: str, value: str) -> pd.DataFrame:
    """For each group, the mean over prompts at each `x`, with its 95% interval."""
    curves = []
    for keys, rows in frame.groupby(by, sort=False):
        grid = rows.groupby(["prompt", x], sort=False)[value].mean().unstack().sort_index(axis=1)
        resampled, known = weights(len(grid)), grid.notna().to_numpy()
        with np.errstate(invalid="ignore"):
            means = (resampled @ grid.fillna(0).to_numpy(float)) / (resampled @ known)
        columns = dict(zip(("value", "low", "high"), interval(means), strict=True))
        labels = dict(zip(by, keys, strict=True))
        curves.append(
            pd.DataFrame({**labels, x: grid.columns, **columns, "prompts": known.sum(axis=0)})
        )
    return pd.concat(curves, ignore_index=True)


def sign_test(differences: Array) -> float:
    """The two-sided p-value that differences are as often above zero as below."""
    above, below = int((differences > 0).sum()), int((differences < 0).sum())
    return float(binomtest(above, above + below).pvalue) if above + below else 1.0
