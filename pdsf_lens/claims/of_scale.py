"""The one claim that needs several models: D and S do not widen with the model."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pdsf_lens.claims.claim import Evidence, claim
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.of_geometry import widths
from pdsf_lens.errors import Refusal

BINS = ("D", "S")
MIN_WIDTHS = 3
MIN_RANGE = 2
# Halfway between a constant width, 0, and one in proportion to the model's, 1.
FLAT = 0.5


def widths_frame(runs: Sequence[Findings]) -> pd.DataFrame:
    """The effective dimension of D and S and of their null in each run, averaged over layers."""
    rows = []
    for findings in runs:
        info = findings.info
        with suppress(Refusal):
            value, null = widths(findings).mean(), widths(findings, "null").mean()
            rows += [(info.model, info.d_model, info.set_name, b, value[b], null[b]) for b in BINS]
    columns = ["model", "d_model", "prompts", "bin", "value", "null"]
    return pd.DataFrame(rows, columns=columns).dropna()


@claim(
    "Constant width",
    section="widths",
    statement="D and S stay narrow as models widen.",
    published=["No relation to model width, over a 2.8× range"],
    seen_if=f"the slope of log effective dimension on log model width is under {FLAT} for both",
    holds_if=f"the slope for uncorrelated coordinates is at least {FLAT} for both",
    quantity="slope",
)
def constant_width(frame: pd.DataFrame) -> Evidence:
    by_bin = [frame[frame["bin"] == bin] for bin in BINS]
    sizes = set.intersection(*(set(rows["d_model"]) for rows in by_bin))
    if len(sizes) < MIN_WIDTHS or max(sizes) < MIN_RANGE * min(sizes):
        raise Refusal(f"A trend needs {MIN_WIDTHS} model widths, over a range of {MIN_RANGE}×.")
    own, null = (
        np.array([np.polyfit(np.log(r["d_model"]), np.log(r[column]), 1)[0] for r in by_bin])
        for column in ("value", "null")
    )
    return Evidence(
        "Slope D {:+.2f}, S {:+.2f}".format(*own) + f", over {len(by_bin[0])} models",
        "Uncorrelated coordinates: D {:+.2f}, S {:+.2f}".format(*null),
        own.max(),
        null.min(),
        bool((own < FLAT).all()),
        bool((null >= FLAT).all()),
    )
