"""The claims about what edits do. A trial is keyed by condition and by what was measured."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pdsf_lens.claims.claim import Need, Published, Quantity, claim
from pdsf_lens.claims.trial import Effect, Trial

SHARE_MARGIN = 0.1
KL_MARGIN = 1.5
TOKEN_MARGIN = 1.5
# Two edits are alike if they differ by under half of the paper's gap from S to D or to F-dynamic.
ALIKE_TOKENS, ALIKE_SHIFTS, ALIKE_FAILURES = 2.2, 0.167, 0.25
SELDOM = 0.2
WITH_D = {
    "S at D's push": "S at D's push",
    "no anchor at D's push": "no anchor",
    "mean at D's push": "D's shared mean alone",
    "isotropic at D's push": "any direction at D's push",
}
AMONG_CHANGED = "These count only the outputs that changed, where the verdict counts all"
FIRST_TOKEN = {
    "section": "timing",
    "trial": "first-token",
    "subject": "D",
    "controls": WITH_D | {"covariance at D's push": "a direction shaped like the covariance"},
    "beside": ["D about the mean"],
}


def _summary(source: str, column: str) -> Callable[[Any, str], float]:
    return lambda f, name: f[source].summary().set_index("condition")[column].get(name, pd.NA)


def _shares(outcome: str, figures: dict[str, str]) -> Published:
    def here(findings: Any, condition: str) -> float:
        outcomes = findings.outcomes("temporal" if condition == "F-dynamic" else "generation")
        return outcomes.summary().set_index("condition")[outcome].get(condition, pd.NA)

    return Published(outcome, figures, ".1%", here)


def _from_s(trial: Trial, condition: str, measured: str) -> Effect:
    """How far a condition is from S. The sign is that on all prompts, for the jackknife's sake."""
    gap = trial[condition, measured] - trial["S", measured]
    return gap * np.where(gap.iloc[0] < 0, -1, 1)


@claim(
    "Direction over length",
    section="direction",
    statement="Turning a state matters more than changing its length by the same distance.",
    published=[
        Published("KL", {"F mixed": "2.85", "F halved": "0.047"}, ".3f", _summary("effects", "kl"))
    ],
    quantity=Quantity("a turn's KL over the larger KL of a change in length", ".2f", ratio=True),
    subject="turn",
    bar=KL_MARGIN,
    margin=KL_MARGIN,
    controls={},
)
def direction_over_length(trial: Trial, condition: str) -> Effect:
    length = np.maximum(trial["lengthen", "log KL"], trial["shorten", "log KL"])
    return np.exp(trial[condition, "log KL"] - length)


def _left(trial: Trial, condition: str, part: str) -> Effect:
    return trial[condition, f"{part} at the top"] / trial[condition, f"{part} at the edit"]


@claim(
    "Parts recover",
    section="effects",
    trial="recovery",
    statement="Later layers rebuild D and S after an early rotation.",
    published=["After rotations in early layers"],
    quantity=Quantity("what is left of the state's turn", ".2f", lower=True, ratio=True),
    subject="D",
    bar=None,
    needs=[
        Need(
            Quantity(f"what is left of {bin}'s turn", ".2f", lower=True, ratio=True),
            0.5,
            lambda trial, bin=bin: _left(trial, bin, bin),  # type: ignore[misc]
        )
        for bin in "DS"
    ],
    margin=1.25,
    controls={key: WITH_D[key] for key in ("no anchor at D's push", "isotropic at D's push")},
)
def parts_recover(trial: Trial, condition: str) -> Effect:
    return _left(trial, condition, "state")


@claim(
    "D acts at once",
    statement="Rotating D changes the first token more often than rotating S.",
    published=[
        Published(
            "Immediate divergence",
            {"D": "64.0%", "S": "28.2%", "F-topK": "23.1%", "random": "4.5%"},
            ".1%",
            _summary("generation", "paper_immediate"),
        ),
        AMONG_CHANGED,
    ],
    quantity=Quantity("the lead over S in first tokens changed", ".0%", share=True),
    bar=SHARE_MARGIN,
    margin=SHARE_MARGIN,
    **FIRST_TOKEN,
)
def d_acts_at_once(trial: Trial, condition: str) -> Effect:
    return trial[condition, "changed"] - trial["S", "changed"]


@claim(
    "D moves the prediction",
    statement="Rotating D moves the first token's probabilities more than rotating S.",
    published=["No figure"],
    quantity=Quantity("the first token's KL over S's", ".2f", ratio=True),
    bar=KL_MARGIN,
    margin=KL_MARGIN,
    **FIRST_TOKEN,
)
def d_moves_the_prediction(trial: Trial, condition: str) -> Effect:
    return np.exp(trial[condition, "log KL"] - trial["S", "log KL"])


FIRST_DIVERGENCE = Published(
    "Mean tokens before the first change",
    {"D": "1.17", "S": "5.63", "F-topK": "6.52", "random": "22.86"},
    ".2f",
    _summary("generation", "paper_mean"),
)


@claim(
    "S acts later",
    section="timing",
    statement="Rotating S changes the output some tokens later than rotating D.",
    published=[FIRST_DIVERGENCE, AMONG_CHANGED],
    quantity=Quantity("the delay after D in tokens", ".1f"),
    subject="S",
    bar=TOKEN_MARGIN,
    needs=[
        Need(
            Quantity("the share of outputs that S changes", ".0%", share=True),
            0.5,
            lambda trial: trial["S", "changed"],
        )
    ],
    margin=TOKEN_MARGIN,
    controls={
        "D at S's push": "D at S's push",
        "no anchor at S's push": "no anchor",
        "mean at S's push": "S's shared mean alone",
    },
)
def s_acts_later(trial: Trial, condition: str) -> Effect:
    return trial[condition, "tokens kept"] - trial["D", "tokens kept"]


@claim(
    "No boundary after S",
    section="timing",
    statement="Rotating F-topK changes the output as soon as rotating S does.",
    published=[FIRST_DIVERGENCE, AMONG_CHANGED],
    quantity=Quantity("the nearness to S in tokens", ".1f"),
    subject="F-topK",
    bar=None,
    needs=[
        Need(
            Quantity("the gap between F-topK and S in tokens", ".1f", lower=True),
            ALIKE_TOKENS,
            lambda trial: _from_s(trial, "F-topK", "tokens kept"),
        )
    ],
    margin=TOKEN_MARGIN,
    controls={"isotropic at S's push": "any direction at S's push"},
)
def no_boundary_after_s(trial: Trial, condition: str) -> Effect:
    anywhere, own = (_from_s(trial, c, "tokens kept") for c in ("isotropic at S's push", condition))
    return anywhere - own


SHIFTS = {"D": "42.3%", "S": "8.8%", "F-topK": "6.5%", "random": "1.5%", "F-dynamic": "2.2%"}


@claim(
    "D reframes",
    section="outcomes",
    statement="Rotating D changes the kind of reply more often than rotating S.",
    published=[_shares("Frame-shift", SHIFTS)],
    quantity=Quantity("the lead over S in Frame-shifts", ".0%", share=True),
    subject="D",
    bar=SHARE_MARGIN,
    margin=SHARE_MARGIN,
    controls=WITH_D,
)
def d_reframes(trial: Trial, condition: str) -> Effect:
    return trial[condition, "Frame-shift"] - trial["S", "Frame-shift"]


@claim(
    "F-topK changes like S",
    section="outcomes",
    statement="Rotating F-topK gives the same kinds of change as rotating S, and D does not.",
    published=[_shares("Frame-shift", {bin: SHIFTS[bin] for bin in ("S", "F-topK")})],
    quantity=Quantity("the drop in Frame-shifts from D", ".0%", share=True),
    subject="F-topK",
    bar=None,
    needs=[
        Need(
            Quantity(f"the gap between F-topK and S in {kind}s", ".0%", lower=True, share=True),
            bar,
            lambda trial, kind=kind: _from_s(trial, "F-topK", kind),  # type: ignore[misc]
        )
        for kind, bar in {"Frame-shift": ALIKE_SHIFTS, "Failure": ALIKE_FAILURES}.items()
    ],
    margin=0.07,
    controls={"D": "D"},
)
def f_top_changes_like_s(trial: Trial, condition: str) -> Effect:
    return trial["D", "Frame-shift"] - trial[condition, "Frame-shift"]


@claim(
    "D and S seldom fail",
    section="outcomes",
    statement="Rotating D or S leaves the output coherent.",
    published=[_shares("Failure", {"D": "6.1%", "S": "4.0%", "F-topK": "9.0%", "random": "2.1%"})],
    quantity=Quantity("the share of D's outputs that fail", ".0%", lower=True, share=True),
    subject="D",
    bar=SELDOM,
    needs=[
        Need(Quantity("that of S's", ".0%", True, share=True), SELDOM, lambda t: t["S", "Failure"])
    ],
    margin=SHARE_MARGIN,
    controls={key: WITH_D[key] for key in ("no anchor at D's push", "isotropic at D's push")},
)
def d_and_s_seldom_fail(trial: Trial, condition: str) -> Effect:
    return trial[condition, "Failure"]


@claim(
    "Static scaffold",
    section="decay",
    statement="Part of F stays the same throughout a generation.",
    published=["On every model"],
    quantity=Quantity("the mean cosine with the first step", ".2f"),
    subject="F",
    bar=0.1,
    margin=0.1,
    controls={"state": "the whole state"},
)
def static_scaffold(trial: Trial, part: str) -> Effect:
    return trial[part, "cosine"]


COLLAPSE = {
    "section": "temporal",
    "quantity": Quantity("the share of outputs that fail", ".0%", share=True),
    "bar": 0.5,
    "margin": SHARE_MARGIN,
}


@claim(
    "F-dynamic is essential",
    statement="Rotating the changing part of F makes generation fail.",
    published=[_shares("Failure", {"F-dynamic": "92.3%"})],
    subject="F-dynamic",
    controls={
        "plain step axes": "plain axes of step-to-step variation, at that rank and push",
        "random of its rank": "a random subspace, at that rank and push",
    },
    **COLLAPSE,
)
def f_dynamic_is_essential(trial: Trial, condition: str) -> Effect:
    return trial[condition, "Failure"]


@claim(
    "Frozen F collapses",
    statement="Holding F at its previous token's value makes generation fail.",
    published=["Collapse on every model"],
    subject="F frozen at the previous token",
    controls={"random, frozen alike": "a random subspace, frozen at that rank and push"},
    **COLLAPSE,
)
def frozen_f_collapses(trial: Trial, condition: str) -> Effect:
    return trial[condition, "Failure"]
