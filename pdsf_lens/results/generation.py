"""Generated texts beside their baselines, and what kind of change each shows."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.outcomes import OUTCOMES, UNLABELLED, Judge, classify, degenerate
from pdsf_lens.outcomes.fluency import scorer_name
from pdsf_lens.plots import behaviour, markup
from pdsf_lens.results import statistics
from pdsf_lens.results.comparison import Comparison
from pdsf_lens.results.result import Result

DISPLAYED_PROMPTS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Comparison):
    """Outputs by condition, with `"baseline"` first, and a list entry for each prompt.

    `tokens` end at the first stop token, which is kept; `texts` leave it out. `pushes` has the
    size of the push at each step, and `marks` the characters of the first changed token. `frame`
    has a row per prompt and edit, with the `prompt_text`, its `baseline` and the `output`.

    >>> run = lens.generate(prompts, {"D": pdsf.Rotate("D")}, max_new_tokens=6)
    >>> len(run.tokens["baseline"]) == len(run.texts["D"]) == len(prompts)
    True
    >>> shares = run.outcomes().summary()
    """

    tokens: dict[str, list[list[int]]]
    texts: dict[str, list[str]]
    pushes: dict[str, list[list[float]]]
    marks: dict[str, list[list[int] | None]]

    def outcomes(self, *, judge: Judge | None = None) -> Outcomes:
        """Label each output against its baseline, automatically or with `judge`."""
        baselines, outputs = self.frame["baseline"].tolist(), self.frame["output"].tolist()
        labels, flagged = classify(baselines, outputs, judge=judge), degenerate(baselines)
        provenance = self.provenance | {"labels": "automatic" if judge is None else "judge"}
        provenance["scorer"] = scorer_name()
        return Outcomes(self.frame.assign(outcome=labels, flagged=flagged), provenance)

    def browse(self, *, outcomes: Outcomes | None = None, limit: int | None = None) -> str:
        """Static HTML in which to browse the outputs by prompt and condition."""
        prompts = self.prompts[:limit]
        cards = {"baseline": [markup.Output(text) for text in self.texts["baseline"]]}
        for row in (self if outcomes is None else outcomes).frame.itertuples():
            changed = pd.notna(row.first_divergence)
            caption = f"changes at token {row.first_divergence}" if changed else "unchanged"
            caption += f" · push {row.push:.2f}"
            if outcomes is not None:
                caption += " · baseline degenerate" if row.flagged else f" · {row.outcome}"
            mark = self.marks[row.condition][row.prompt]
            cards.setdefault(row.condition, []).append(markup.Output(row.output, mark, caption))
        return markup.outputs(prompts, cards, len(self.prompts))

    def _repr_html_(self) -> str:
        summary = "" if self.frame.empty else super()._repr_html_()
        return summary + self.browse(limit=DISPLAYED_PROMPTS)


@dataclass(frozen=True, eq=False, repr=False)
class Outcomes(Result):
    """A generation's frame with each pair's `outcome`, `flagged` if its baseline is degenerate.

    >>> figure = lens.generate(prompts, max_new_tokens=6).outcomes().plot()
    """

    title = "What kind of change each edit makes"

    @property
    def reading(self) -> str:
        source = "automatic" if self.provenance["labels"] == "automatic" else "those of your judge"
        return (
            f"The labels are {source}, and pairs whose baseline is already degenerate are flagged "
            "and left out of the shares; compare conditions only at a similar push."
        )

    def shares(self) -> pd.DataFrame:
        """Each outcome's share by condition, with Wilson's 95% interval."""
        found, unread = [], [UNLABELLED] * bool((self.frame["outcome"] == UNLABELLED).any())
        for condition, rows in self.frame.groupby("condition", sort=False):
            counted = rows.loc[~rows["flagged"], "outcome"]
            for outcome in (*OUTCOMES, *unread):
                share = (counted == outcome).mean()
                found.append((condition, outcome, share, *statistics.wilson(share, len(counted))))
        return pd.DataFrame(found, columns=["condition", "outcome", "value", "low", "high"])

    def summary(self) -> pd.DataFrame:
        """A row per condition: the push, how many pairs were flagged, and the shares."""
        counts = {"pairs": ("flagged", "size"), "flagged": ("flagged", "sum")}
        table = self.frame.groupby("condition", sort=False).agg(push=("push", "mean"), **counts)
        shares = self.shares().pivot(index="condition", columns="outcome", values="value")
        return table.join(
            shares.reindex(columns=[*dict.fromkeys([*OUTCOMES, *shares])])
        ).reset_index()

    def plot(self) -> go.Figure:
        """Stacked shares by condition."""
        pushes = self.frame.groupby("condition", sort=False)["push"].mean().to_dict()
        return behaviour.outcome_shares(self.shares(), pushes)
