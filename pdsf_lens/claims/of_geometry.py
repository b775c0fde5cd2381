"""The claims about the shape of the residual stream. A trial is keyed as a measure's frame is."""

from typing import Any

import pandas as pd

from pdsf_lens.claims.claim import Need, Published, Quantity, claim
from pdsf_lens.claims.trial import Effect, Trial

CV, RATIO = "coefficient of variation", "participation ratio"
WIDEST_PUBLISHED = 23.4
OTHER_ANCHORS = {name: name for name in ("no anchor", "shuffled anchors")}
GAUSSIAN = {"null": "a Gaussian with the same mean and covariance"}


def _curves(findings: Any, measure: str, variant: str = "observed", **only: str) -> pd.DataFrame:
    """One variant of a measure, with a row per layer and a column per bin."""
    frame = findings[measure].frame
    rows = frame[(frame[["variant", *only]] == [variant, *only.values()]).all(axis=1)]
    return rows.pivot(index="layer", columns="bin", values="value")


def _width(bin: str, **figures: str) -> Published:
    def here(findings: Any, _: str) -> float:
        return _curves(findings, "dimension", estimator=RATIO)[bin].mean()

    return Published(f"Width of {bin}", figures, ".2f", here)


def _recovered(findings: Any, _: str) -> float:
    own, shifted = (_curves(findings, "complexity", v) for v in ("observed", "shifted PCA"))
    return (shifted["F"] - shifted["D"]).mean() / (own["F"] - own["D"]).mean()


def _with_room(trial: Trial, effect: Effect, beyond: str = "F") -> Effect:
    """The effect at the layers where the prompts leave F more axes than S has."""
    return effect.where(trial[beyond, "axes"] > trial["S", "axes"].iloc[0])


def _step(trial: Trial, first: str, then: str, variant: str = "observed") -> Effect:
    return _with_room(trial, trial[then, variant] - trial[first, variant])


@claim(
    "Thin shell",
    section="shell",
    statement="States vary in direction far more than in length.",
    published=["Most of the variation is in direction"],
    quantity=Quantity("length's share of the variance", ".1%", lower=True, ratio=True),
    bar=0.1,
    margin=1.25,
    controls=GAUSSIAN,
)
def thin_shell(trial: Trial, variant: str) -> Effect:
    return trial["state", variant, "radial share"]


@claim(
    "Thicker than isotropic",
    section="shell",
    statement="Lengths vary more than those of an isotropic Gaussian of the same width.",
    published=["On all seven models"],
    quantity=Quantity("the shell's thickness over an isotropic Gaussian's", ".2f", ratio=True),
    bar=1,
    margin=1.25,
    controls=GAUSSIAN | {"prompt length": "the prompts' lengths alone"},
)
def thicker_than_isotropic(trial: Trial, variant: str) -> Effect:
    return trial["state", variant, CV] / trial["state", "isotropic", CV]


@claim(
    "Orthogonal prediction",
    section="angle",
    statement="The prediction is nearly orthogonal to the main axes of variance.",
    published=[
        Published(
            "Angle to the main axes, degrees",
            "84 to 87",
            ".1f",
            lambda findings, _: _curves(findings, "angle", estimator="pooled")["P"].mean(),
        )
    ],
    quantity=Quantity("the mean principal angle in degrees", ".1f"),
    bar=80,
    margin=1,
    controls={"null": "random subspaces"},
)
def orthogonal_prediction(trial: Trial, variant: str) -> Effect:
    return trial["P", variant, "pooled"]


@claim(
    "Narrow D and S",
    section="dimension",
    statement="Few directions carry the variance nearest the prediction.",
    published=[
        _width("D", factual="3.97 ± 0.75", narrative=f"13.6 (5.9 to {WIDEST_PUBLISHED})"),
        _width("S", factual="10.5 ± 1.5"),
    ],
    quantity=Quantity("D's effective dimension", ".1f", lower=True, ratio=True),
    bar=WIDEST_PUBLISHED,
    needs=[
        Need(
            Quantity("S's over that of uncorrelated coordinates", ".2f", lower=True, ratio=True),
            0.8,
            lambda t: _with_room(t, t["S", "observed", RATIO] / t["S", "null", RATIO]),
        )
    ],
    margin=1.25,
    controls={"null": "uncorrelated coordinates", **OTHER_ANCHORS},
)
def narrow_d_and_s(trial: Trial, variant: str) -> Effect:
    return trial["D", variant, RATIO]


def _over_factual(trial: Trial, variant: str) -> Effect:
    return trial["D", variant, RATIO] / trial["factual", "D", "observed", RATIO]


@claim(
    "Narrow within groups",
    section="dimension",
    statement="Within groups, D is about as narrow as it is on the factual set.",
    published=["Roughly the same"],
    quantity=Quantity("D's width within groups over the factual set's", ".2f", True, ratio=True),
    subject="within groups",
    bar=1.5,
    needs=[
        Need(
            Quantity("the same ratio", ".2f", ratio=True),
            1 / 1.5,
            lambda trial: _over_factual(trial, "within groups"),
        )
    ],
    margin=1.25,
    controls={"observed": "no groups"},
)
def narrow_within_groups(trial: Trial, variant: str) -> Effect:
    return _over_factual(trial, variant)


@claim(
    "Folding",
    section="complexity",
    statement="The nearer a bin is to the prediction, the more folded it is.",
    published=["D, then S, then F, on every model"],
    quantity=Quantity("the rise in neighbour / pair distance from D to F", ".2f"),
    bar=0.05,
    needs=[
        Need(Quantity("its rise from D to S", ".2f"), 0, lambda trial: _step(trial, "D", "S")),
        Need(Quantity("its rise from S to F", ".2f"), 0, lambda trial: _step(trial, "S", "F")),
    ],
    margin=0.05,
    controls={"null": "Gaussian clouds of the same shape", **OTHER_ANCHORS},
)
def folding_order(trial: Trial, variant: str) -> Effect:
    return _step(trial, "D", "F", variant)


def _beyond_shifted(trial: Trial) -> Effect:
    gap = _step(trial, "D", "F") - _step(trial, "D", "F", "shifted PCA")
    return _with_room(trial, gap, "shifted F")


@claim(
    "Anchoring adds folding",
    section="complexity",
    statement="Anchoring on the prediction makes folding differ more between D and F.",
    published=[
        Published(
            "Complexity gradient that shifted PCA recovers",
            {"factual": "80%", "narrative": "71%", "diverse": "46%"},
            ".0%",
            _recovered,
        )
    ],
    quantity=Quantity("what the anchor adds to the rise", ".2f"),
    bar=None,
    needs=[Need(Quantity("the rise beyond shifted PCA's", ".2f"), 0.03, _beyond_shifted)],
    margin=0.03,
    controls=OTHER_ANCHORS,
)
def anchoring_adds_folding(trial: Trial, variant: str) -> Effect:
    return _step(trial, "D", "F", variant) - _step(trial, "D", "F", "no anchor")


@claim(
    "Reversal in F",
    section="discrimination",
    statement="Discrimination between groups falls from D to S, and reverses in F.",
    published=[
        Published(
            "Cohen's d in F",
            "below 0",
            "+.2f",
            lambda findings, _: _curves(findings, "discrimination")["F"].iloc[-2:].iloc[0],
        ),
        "At ranks 12 and 16 and the last block but one",
    ],
    quantity=Quantity("Cohen's d in F", ".2f", lower=True),
    bar=0,
    needs=[
        Need(Quantity("its fall from D to S", ".2f"), 0, lambda trial: _step(trial, "S", "D")),
        Need(Quantity("its fall from S to F", ".2f"), 0, lambda trial: _step(trial, "F", "S")),
    ],
    margin=0.05,
    controls={
        "surrogate": "a surrogate with the same group means and covariance",
        "null": "shuffled groups",
        **OTHER_ANCHORS,
    },
)
def reversal_in_f(trial: Trial, variant: str) -> Effect:
    return trial["F", variant]
