"""Generated texts beside their baselines, and what kind of change each shows."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.arguments import Layer, as_list, block_of
from pdsf_lens.errors import Refusal
from pdsf_lens.outcomes import OUTCOMES, UNLABELLED, Judge, classify, degenerate
from pdsf_lens.outcomes.fluency import scorer_name
from pdsf_lens.plots import behaviour, markup
from pdsf_lens.results import statistics
from pdsf_lens.results.comparison import Comparison
from pdsf_lens.results.recorded import LENGTHS, Recorded, lengths
from pdsf_lens.results.result import Names, Result, pick

DISPLAYED_PROMPTS = 100


def run_name(condition: str, layer: object = None) -> str:
    """The key of a condition's outputs. Where layers are edited in turn, it names the layer."""
    return condition if layer is None else f"{condition}, layer {layer}"


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Comparison):
    """Outputs by condition, with `"baseline"` first, and a list entry for each prompt.

    `tokens` end at the first stop token, which is kept; `texts` leave it out. `pushes` has the
    size of the push at each step, and `marks` the characters of the first changed token. `frame`
    has a row per prompt and edit, with the `prompt_text`, its `baseline` and the `output`.

    With `record=True`, `before[condition][bin]` and `after[condition][bin]` are the parts, and the
    `"state"`, around the edit: `[layer, prompt, step, d_model]`, and missing after an output's end.

    >>> run = lens.generate(prompts, {"D": pdsf.Rotate("D")}, max_new_tokens=6)
    >>> len(run.tokens["baseline"]) == len(run.texts["D"]) == len(prompts)
    True
    >>> shares = run.outcomes().summary()
    """

    tokens: dict[str, list[list[int]]]
    texts: dict[str, list[str]]
    pushes: dict[str, list[list[float]]]
    marks: dict[str, list[list[int] | None]]
    before: Recorded | None = None
    after: Recorded | None = None

    def recorded(self) -> pd.DataFrame:
        """By step, each part's length `before` and `after` the edit and that of its `change`.

        All three are relative to the state's length before the edit.
        """
        if self.before is None or self.after is None:
            raise Refusal("This run kept no parts. Generate with record=True.")
        layers = sorted(
            {int(block) for stack in self.provenance["layers"] for block in as_list(stack)}
        )
        return lengths(self.before, self.after, layers)

    def plot_record(
        self, *, value: str = "change", layer: Layer | None = None, bins: Names = None
    ) -> go.Figure:
        """One column of `recorded()` by step, at one layer: by default the highest."""
        if value not in LENGTHS:
            raise Refusal(f"Unknown value {value!r}. Choose from {', '.join(LENGTHS)}.")
        frame = pick(self.recorded(), "bin", bins)
        block = (
            frame["layer"].max() if layer is None else block_of(layer, self.provenance["n_layers"])
        )
        return behaviour.curves(
            statistics.mean_curves(
                pick(frame, "layer", block), ["bin", "condition"], "step", value
            ),
            x="step",
            facet="bin",
            title=f"The parts around the edit at layer {block} (95% intervals)",
            x_axis="step",
            y_axis=LENGTHS[value],
        )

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
        in_turn = self.frame["layer"].nunique() > 1
        for row in (self if outcomes is None else outcomes).frame.itertuples():
            changed = pd.notna(row.first_divergence)
            caption = f"changes at token {row.first_divergence}" if changed else "unchanged"
            caption += f" · push {row.push:.2f}"
            label = (
                "" if outcomes is None else "Baseline degenerate" if row.flagged else row.outcome
            )
            name = run_name(row.condition, row.layer if in_turn else None)
            mark = self.marks[name][row.prompt]
            cards.setdefault(name, []).append(markup.Output(row.output, mark, caption, label))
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

    @property
    def _keys(self) -> list[str]:
        return ["condition", *["layer"] * (self.frame["layer"].nunique() > 1)]

    def shares(self) -> pd.DataFrame:
        """Each outcome's share by condition and layer, with Wilson's 95% interval."""
        found, unread = [], [UNLABELLED] * bool((self.frame["outcome"] == UNLABELLED).any())
        for keys, rows in self.frame.groupby(self._keys, sort=False):
            counted = rows.loc[~rows["flagged"], "outcome"]
            for outcome in (*OUTCOMES, *unread):
                share = (counted == outcome).mean()
                found.append((*keys, outcome, share, *statistics.wilson(share, len(counted))))
        return pd.DataFrame(found, columns=[*self._keys, "outcome", "value", "low", "high"])

    def summary(self) -> pd.DataFrame:
        """By condition and layer: the push, how many pairs were flagged, and the shares."""
        counts = {"pairs": ("flagged", "size"), "flagged": ("flagged", "sum")}
        table = self.frame.groupby(self._keys, sort=False).agg(push=("push", "mean"), **counts)
        shares = self.shares().pivot(index=self._keys, columns="outcome", values="value")
        return table.join(
            shares.reindex(columns=[*dict.fromkeys([*OUTCOMES, *shares])])
        ).reset_index()

    def compare(self, outcome: str, a: Any, b: Any) -> pd.DataFrame:
        """By condition, the outcome's share at layer `a` minus that at `b`, on the same prompts.

        The interval resamples prompts, and `p_value` is McNemar's exact test.
        """
        if outcome not in (*OUTCOMES, UNLABELLED):
            raise Refusal(f"Unknown outcome {outcome!r}. Choose from {', '.join(OUTCOMES)}.")
        ends = [self._at_layer(self.frame, layer) for layer in (a, b)]
        hits = [
            (e[~e["flagged"]].set_index(["condition", "prompt"])["outcome"] == outcome)
            for e in ends
        ]
        pushes, found = [end.groupby("condition")["push"].mean() for end in ends], []
        for condition, gaps in (1.0 * hits[0] - hits[1]).dropna().groupby("condition", sort=False):
            estimate = map(float, statistics.interval(statistics.resampled_mean(gaps.to_numpy())))
            push = pushes[0][condition] - pushes[1][condition]
            found.append((condition, push, *estimate, statistics.sign_test(gaps.to_numpy())))
        return pd.DataFrame(found, columns=["condition", "push", "value", "low", "high", "p_value"])

    def plot(self) -> go.Figure:
        """Stacked shares by condition or, for layers edited in turn, each outcome against depth."""
        pushes = self.frame.groupby("condition", sort=False)["push"].mean().to_dict()
        if "layer" not in self._keys:
            return behaviour.outcome_shares(self.shares(), pushes)
        figure = behaviour.curves(
            self.shares(),
            x="layer",
            facet="outcome",
            title=f"{self.title}, by depth (95% intervals)",
            x_axis="edited layer",
            y_axis="share of outputs",
            pushes=pushes,
        )
        return figure.update_yaxes(range=[-0.02, 1.02], tickformat=".0%")
