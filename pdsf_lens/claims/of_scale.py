"""The one claim that needs several models: D and S do not widen with the model."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pdsf_lens.claims.claim import Need, Quantity, claim
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.judgement import Judgement, judge
from pdsf_lens.claims.of_geometry import RATIO
from pdsf_lens.claims.trial import Effect, Trial, kept_rows
from pdsf_lens.errors import Refusal

VARIANTS = {"value": "observed", "null": "null", "no anchor": "no anchor"}
MIN_WIDTHS = 3
MIN_RANGE = 2
# Halfway between a constant width, 0, and one in proportion to the model's, 1.
FLAT = 0.5


def widths_frame(runs: Sequence[Findings]) -> pd.DataFrame:
    """The effective dimension of D and S in each run and its controls, averaged over layers."""

    def width(trial: Trial | str | None, bin: str, variant: str = "observed") -> float:
        with suppress(Refusal):
            if isinstance(trial, Trial):
                return trial[bin, variant, RATIO].iloc[0].mean()
        return np.nan

    rows = [
        [run.info.model, run.info.d_model, run.info.set_name, bin]
        + [width(run.trials.get("dimension"), bin, variant) for variant in VARIANTS.values()]
        + [width(run.twin.get("dimension"), bin)]
        for run in runs
        for bin in "DS"
    ]
    frame = pd.DataFrame(rows, columns=["model", "d_model", "prompts", "bin", *VARIANTS, "twin"])
    return frame.dropna(subset=list(VARIANTS))


@claim(
    "Constant width",
    section="widths",
    statement="D and S stay narrow as models widen.",
    published=["No relation to model width, over a 2.8× range"],
    quantity=Quantity("the slope of D's log dimension on log model width", ".2f", lower=True),
    bar=FLAT,
    needs=[Need(Quantity("S's", ".2f", lower=True), FLAT, lambda trial: trial["S", "observed"])],
    margin=FLAT / 2,
    controls={"null": "uncorrelated coordinates", "no anchor": "no anchor"},
    unit="models",
)
def constant_width(trial: Trial, variant: str) -> Effect:
    return trial["D", variant]


def _slope(sizes: np.ndarray, widths: pd.Series) -> float:
    return float(np.polyfit(np.log(sizes), np.log(widths), 1)[0])


def _slopes(frame: pd.DataFrame, variants: dict[str, str]) -> Trial | str:
    """Each model is a fold."""
    table = frame.pivot(index=["model", "d_model"], columns="bin", values=list(variants)).dropna()
    sizes = table.index.get_level_values("d_model").to_numpy(float)
    if len(set(sizes)) < MIN_WIDTHS or max(sizes) < MIN_RANGE * min(sizes):
        return f"A trend needs {MIN_WIDTHS} model widths, over a range of {MIN_RANGE}×."
    rows = [
        (f"{bin}, {variants[column]}", 0, fold, _slope(sizes[kept], widths[kept]))
        for (column, bin), widths in table.items()
        for fold, kept in kept_rows(np.arange(len(sizes))).items()
    ]
    return Trial.of_rows(rows, len(sizes))


def judge_widths(frame: pd.DataFrame) -> Judgement:
    """The verdict on one prompt set's rows of `widths_frame`."""
    whole = frame["twin"].notna().all()
    twin = _slopes(frame, {"twin": "observed"}) if whole else "Some models have none."
    return judge(constant_width, _slopes(frame, VARIANTS), twin)
