"""The claims about the shape of the residual stream.

Figures are means over layers, and a test passes if it does at more than half of the layers.
"""

import pandas as pd

from pdsf_lens.claims.claim import Evidence, Published, claim, listed
from pdsf_lens.claims.findings import Findings
from pdsf_lens.errors import Refusal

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
    return effect.iloc[-2:].head(1) if findings.info.settings["replicate"] else effect


def _mean_angle(findings: Findings, _: str) -> float:
    return curves(findings, "angle", estimator="pooled")["P"].mean()


def _width(bin: str, **figures: str) -> Published:
    return Published(f"Width of {bin}", figures, ".2f", lambda f, _: widths(f)[bin].mean())


def _means(values: pd.DataFrame, style: str) -> str:
    return listed(values.mean(), values, style)


def _filled(values: pd.DataFrame) -> pd.DataFrame:
    """D, S and F at the layers where none is empty."""
    if (filled := values[BINS].dropna()).empty:
        raise Refusal("S or F is empty at every layer. About 40 prompts fill every bin.")
    return filled


def _most(passes: pd.Series) -> bool:
    return bool(passes.mean() > 0.5)


def _at(passes: pd.Series) -> str:
    if len(passes) == 1:
        return f"at layer {passes.index[0]}: {'yes' if passes.iloc[0] else 'no'}"
    return f"at {passes.sum()} of {len(passes)} layers"


@claim(
    "Thin shell",
    section="shell",
    statement="States vary in direction far more than in length.",
    published=["Thin, though thicker than an isotropic Gaussian's"],
    seen_if=f"length is under {RADIAL_SHARE:.0%} of the variance at most layers",
    holds_if="the shell is thinner than the 95% band of a Gaussian with the states' mean and "
    "covariance at most layers",
    quantity="coefficient of variation of ‖h‖",
)
def thin_shell(findings: Findings) -> Evidence:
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


@claim(
    "Orthogonal prediction",
    section="angle",
    statement="The prediction is nearly orthogonal to the main axes of variance.",
    published=[Published("Angle to the main axes, degrees", "84 to 87", ".1f", _mean_angle)],
    seen_if=f"the angle is at least {NEARLY_ORTHOGONAL}° at most layers",
    holds_if="it is above the 95% band of random subspaces at most layers",
    quantity="mean principal angle, degrees",
)
def orthogonal_prediction(findings: Findings) -> Evidence:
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


@claim(
    "Narrow D and S",
    section="dimension",
    statement="Few directions carry the variance nearest the prediction.",
    published=[
        _width("D", factual="3.97 ± 0.75", narrative=f"13.6 (5.9 to {WIDEST_PUBLISHED})"),
        _width("S", factual="10.5 ± 1.5"),
    ],
    seen_if=f"D's effective dimension is no more than {WIDEST_PUBLISHED}, the widest published, at "
    "most layers",
    holds_if="D and S are both below the 95% band of uncorrelated coordinates at most layers",
    quantity="effective dimension of D",
)
def narrow_d_and_s(findings: Findings) -> Evidence:
    width = _filled(widths(findings))[["D", "S"]]
    null, low = (widths(findings, "null", c).loc[width.index, ["D", "S"]] for c in ("value", "low"))
    narrower = (width < low).all(axis=1)
    return Evidence(
        f"Effective dimension: {_means(width, '.1f')}, in a width of {findings.info.d_model}",
        f"Uncorrelated coordinates: {_means(null, '.1f')}; both narrower {_at(narrower)}",
        width["D"].mean(),
        null["D"].mean(),
        _most(width["D"] <= WIDEST_PUBLISHED),
        _most(narrower),
    )


@claim(
    "Folding",
    section="complexity",
    statement="D is more folded than S, and S more than F.",
    published=["In that order on every model"],
    seen_if="neighbour / pair distance rises from D to S to F at most layers",
    holds_if="at most layers D is below the 95% band of a Gaussian cloud of its shape, and the "
    "rise from D to F exceeds the Gaussian clouds'",
    quantity="rise in neighbour / pair distance, D to F",
)
def folding_order(findings: Findings) -> Evidence:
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


@claim(
    "Anchoring adds folding",
    section="complexity",
    statement="Anchoring on the prediction makes that gradient steeper.",
    published=[
        Published(
            "Complexity gradient that shifted PCA recovers",
            {"factual": "80%", "narrative": "71%", "diverse": "46%"},
            ".0%",
            lambda findings, _: recovered(findings, "shifted PCA"),
        )
    ],
    seen_if="the rise from D to F is positive and exceeds shifted PCA's at most layers",
    holds_if=f"the same cut with no anchor gives under {RECOVERED:.0%} of it at most layers",
    quantity="rise in neighbour / pair distance, D to F",
)
def anchoring_adds_folding(findings: Findings) -> Evidence:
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


@claim(
    "Reversal in F",
    section="discrimination",
    statement="Discrimination between groups falls from D to S, and reverses in F.",
    published=[
        Published("Cohen's d in F", "below 0", "+.2f", lambda f, _: discrimination(f)["F"].mean()),
        "At ranks 12 and 16 and the last block but one",
    ],
    seen_if="Cohen's d falls from D to S to F and is negative in F at most layers (in a "
    "replication, at the last block but one)",
    holds_if="F is below the 95% band of a surrogate with the same group means and covariance",
    quantity="Cohen's d in F",
)
def reversal_in_f(findings: Findings) -> Evidence:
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
