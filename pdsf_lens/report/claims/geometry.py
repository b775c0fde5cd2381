"""The claims about the shape of the residual stream.

Figures are means over layers, and a test passes if it does at more than half of the layers.
"""

from __future__ import annotations

import pandas as pd

from pdsf_lens.report.claims.verdicts import Claim, Evidence
from pdsf_lens.report.findings import Findings, Untested

RADIAL_SHARE = 0.1
NEARLY_ORTHOGONAL = 80
WIDEST_PUBLISHED = 23.4
RECOVERED = 0.9
BINS = ["D", "S", "F"]


def curves(
    findings: Findings,
    experiment: str,
    variant: str = "observed",
    column: str = "value",
    *,
    estimator: str | None = None,
) -> pd.DataFrame:
    """One variant of a measure, with a row per layer and a column per bin."""
    frame = findings[experiment].frame
    frame = frame[frame["variant"] == variant]
    if estimator is not None:
        frame = frame[frame["estimator"] == estimator]
    return frame.pivot(index="layer", columns="bin", values=column)


def widths(findings: Findings, variant: str = "observed", column: str = "value") -> pd.DataFrame:
    """The participation ratio where each bin begins."""
    return curves(findings, "dimension", variant, column, estimator="participation ratio")


def gradient(findings: Findings, variant: str = "observed") -> pd.Series:
    """How much less folded F is than D."""
    folding = curves(findings, "complexity", variant)
    return folding["F"] - folding["D"]


def recovered(findings: Findings, variant: str) -> float:
    """The share of the mean gradient that another cut gives."""
    return float(gradient(findings, variant).mean() / gradient(findings).mean())


def discrimination(findings: Findings) -> pd.DataFrame:
    """Cohen's d at every layer; in a replication, at the last block but one."""
    effect = curves(findings, "discrimination")
    return effect.iloc[-2:].head(1) if findings.about.settings["replicate"] else effect


def _filled(values: pd.DataFrame) -> pd.DataFrame:
    """D, S and F at the layers where none is empty."""
    if (filled := values[BINS].dropna()).empty:
        raise Untested("S or F is empty at every layer. About 40 prompts fill every bin.")
    return filled


def _most(passes: pd.Series) -> bool:
    return bool(passes.mean() > 0.5)


def _at(passes: pd.Series) -> str:
    if len(passes) == 1:
        return f"at layer {passes.index[0]}: {'yes' if passes.iloc[0] else 'no'}"
    return f"at {passes.sum()} of {len(passes)} layers"


def _means(values: pd.DataFrame, style: str) -> str:
    return ", ".join(
        f"{bin}\N{NO-BREAK SPACE}{mean:{style}}" for bin, mean in values.mean().items()
    )


def _shell(findings: Findings) -> Evidence:
    def read(estimator: str, variant: str = "observed", column: str = "value") -> pd.Series:
        return curves(findings, "shell", variant, column, estimator=estimator)["state"]

    spread = "coefficient of variation"
    cv, null, radial = read(spread), read(spread, "null"), read("radial share")
    thinner = cv < read(spread, "null", "low")
    return Evidence(
        f"Length varies by {cv.mean():.1%}, and is {radial.mean():.1%} of the variance",
        f"Gaussian with the same mean and covariance: {null.mean():.1%}; thinner than it "
        f"{_at(thinner)}. Isotropic: {read(spread, 'isotropic').mean():.1%}",
        cv.mean(),
        null.mean(),
        _most(radial < RADIAL_SHARE),
        _most(thinner),
    )


def _angle(findings: Findings) -> Evidence:
    angle, null, high = (
        curves(findings, "angle", variant, column, estimator="pooled")["P"]
        for variant, column in (("observed", "value"), ("null", "value"), ("null", "high"))
    )
    return Evidence(
        f"{angle.mean():.1f}°",
        f"Random subspaces: {null.mean():.1f}°; wider than theirs {_at(angle > high)}",
        angle.mean(),
        null.mean(),
        _most(angle >= NEARLY_ORTHOGONAL),
        _most(angle > high),
    )


def _narrow(findings: Findings) -> Evidence:
    width = _filled(widths(findings))[["D", "S"]]
    null, low = (widths(findings, "null", c).loc[width.index, ["D", "S"]] for c in ("value", "low"))
    narrower = (width < low).all(axis=1)
    return Evidence(
        f"Effective dimension: {_means(width, '.1f')}, in a width of {findings.about.d_model}",
        f"Uncorrelated coordinates: {_means(null, '.1f')}; both narrower {_at(narrower)}",
        width["D"].mean(),
        null["D"].mean(),
        _most(width["D"] <= WIDEST_PUBLISHED),
        _most(narrower),
    )


def _folding(findings: Findings) -> Evidence:
    folding = _filled(curves(findings, "complexity"))
    null, low = (
        curves(findings, "complexity", "null", c).loc[folding.index, BINS] for c in ("value", "low")
    )
    ordered = (folding["D"] < folding["S"]) & (folding["S"] < folding["F"])
    own, chance = folding["F"] - folding["D"], null["F"] - null["D"]
    steeper = (folding["D"] < low["D"]) & (own > chance)
    return Evidence(
        f"{_means(folding, '.2f')}; in that order {_at(ordered)}",
        f"Gaussian clouds of the same shape: {_means(null, '.2f')}; beyond them {_at(steeper)}",
        own.mean(),
        chance.mean(),
        _most(ordered),
        _most(steeper),
    )


def _anchoring(findings: Findings) -> Evidence:
    layers = _filled(curves(findings, "complexity")).index
    own, shifted, plain = (
        gradient(findings, variant)[layers] for variant in ("observed", "shifted PCA", "no anchor")
    )
    return Evidence(
        f"Gradient {own.mean():.2f}; shifted PCA recovers {recovered(findings, 'shifted PCA'):.0%}",
        f"The same cut with no anchor recovers {recovered(findings, 'no anchor'):.0%}; under "
        f"{RECOVERED:.0%} {_at(plain < RECOVERED * own)}",
        own.mean(),
        plain.mean(),
        _most((own > shifted) & (own > 0)),
        _most(plain < RECOVERED * own),
    )


def _reversal(findings: Findings) -> Evidence:
    effect = _filled(discrimination(findings))
    surrogate, low, held_out = (
        curves(findings, "discrimination", variant, column).loc[effect.index, "F"]
        for variant, column in (("surrogate", "value"), ("surrogate", "low"), ("held-out", "value"))
    )
    reverses = (effect["D"] > effect["S"]) & (effect["S"] > effect["F"]) & (effect["F"] < 0)
    below = effect["F"] < low
    unseen = f". F on held-out prompts: {held_out.mean():+.2f}" if held_out.notna().any() else ""
    return Evidence(
        f"Cohen's d: {_means(effect, '+.2f')}; falls and reverses {_at(reverses)}",
        f"F of the surrogate: {surrogate.mean():+.2f}; below it {_at(below)}{unseen}",
        effect["F"].mean(),
        surrogate.mean(),
        _most(reverses),
        _most(below),
    )


CLAIMS = (
    Claim(
        "Thin shell",
        "shell",
        "States vary in direction far more than in length.",
        "Thin, though thicker than an isotropic Gaussian's",
        f"length is under {RADIAL_SHARE:.0%} of the variance at most layers",
        "the shell is thinner than the 95% band of a Gaussian with the states' mean and "
        "covariance at most layers",
        "coefficient of variation of ‖h‖",
        _shell,
    ),
    Claim(
        "Orthogonal prediction",
        "angle",
        "The prediction is nearly orthogonal to the main axes of variance.",
        "84° to 87°",
        f"the angle is at least {NEARLY_ORTHOGONAL}° at most layers",
        "it is above the 95% band of random subspaces at most layers",
        "mean principal angle, degrees",
        _angle,
    ),
    Claim(
        "Narrow D and S",
        "dimension",
        "Few directions carry the variance nearest the prediction.",
        "Factual: D 3.97 ± 0.75, S 10.5 ± 1.5. Narrative: D 13.6 (5.9 to 23.4)",
        f"D's effective dimension is no more than {WIDEST_PUBLISHED}, the widest published, at "
        "most layers",
        "D and S are both below the 95% band of uncorrelated coordinates at most layers",
        "effective dimension of D",
        _narrow,
    ),
    Claim(
        "Folding",
        "complexity",
        "D is more folded than S, and S more than F.",
        "In that order on every model",
        "neighbour / pair distance rises from D to S to F at most layers",
        "at most layers D is below the 95% band of a Gaussian cloud of its shape, and the rise "
        "from D to F exceeds the Gaussian clouds'",
        "rise in neighbour / pair distance, D to F",
        _folding,
    ),
    Claim(
        "Anchoring adds folding",
        "complexity",
        "Anchoring on the prediction makes that gradient steeper.",
        "Shifted PCA recovers 80% (factual), 71% (narrative), 46% (diverse)",
        "the rise from D to F is positive and exceeds shifted PCA's at most layers",
        f"the same cut with no anchor gives under {RECOVERED:.0%} of it at most layers",
        "rise in neighbour / pair distance, D to F",
        _anchoring,
    ),
    Claim(
        "Reversal in F",
        "discrimination",
        "Discrimination between groups falls from D to S, and reverses in F.",
        "Below zero in F, at ranks 12 and 16 and the last block but one",
        "Cohen's d falls from D to S to F and is negative in F at most layers (in a replication, "
        "at the last block but one)",
        "F is below the 95% band of a surrogate with the same group means and covariance there",
        "Cohen's d in F",
        _reversal,
    ),
)
