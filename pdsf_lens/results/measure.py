"""The results of measures, and the captions that they are shown with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.arguments import Layer
from pdsf_lens.errors import Refusal
from pdsf_lens.plots.by_layer import along_axes, by_anchor, by_layer
from pdsf_lens.results.result import Names, Result, layer_table, pick, some_layers

CAPTIONS: dict[str, type[Caption]] = {}


class Caption:
    """How a measure is shown. Results find theirs by `name`, so files need not hold it.

    Attributes:
        key: its name in `--skip` and in a study's folder; by default `name` with hyphens.
        estimators, variants: those that are shown unless more are asked for; if empty, all.
        span: how many principal axes each value covers.
    """

    name: ClassVar[str]
    key: ClassVar[str]
    title: ClassVar[str]
    axis: ClassVar[str]
    reading: ClassVar[str]
    estimators: ClassVar[tuple[str, ...]] = ()
    variants: ClassVar[tuple[str, ...]] = ()
    share_y: ClassVar[bool] = True
    span: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            CAPTIONS[cls.name], cls.key = cls, vars(cls).get("key", cls.name.replace(" ", "-"))


def _narrow(frame: pd.DataFrame, column: str, wanted: Names, usual: Sequence[str]) -> pd.DataFrame:
    """The wanted rows, every row for `"all"`, and by default the usual ones that are there."""
    if wanted is None:
        return (
            frame[frame[column].isin(usual)] if usual and frame[column].isin(usual).any() else frame
        )
    return frame if wanted == "all" else pick(frame, column, wanted)


def _noted(figure: go.Figure, note: str) -> go.Figure:
    return figure.update_layout(title_subtitle_text=note) if note else figure


@dataclass(frozen=True, eq=False, repr=False)
class Measure(Result):
    """A geometry measure by layer, with its controls.

    `frame` has `layer`, `bin`, `variant` and `value`; `low`, `high` and the kind of `interval`;
    and `estimator` where the measure has several. `note` says if prompts were subsampled.

    >>> result = lens.discrimination()
    >>> sorted(result.frame["variant"].unique())
    ['held-out', 'no anchor', 'null', 'observed', 'surrogate']
    >>> figure = result.plot(variants="all")
    """

    name: str
    note: str

    @property
    def title(self) -> str:
        return CAPTIONS[self.name].title

    @property
    def reading(self) -> str:
        return f"{CAPTIONS[self.name].reading} {self.note}".strip()

    def _shown(self, estimator: Names, variants: Names) -> pd.DataFrame:
        caption = CAPTIONS[self.name]
        frame = _narrow(self.frame, "estimator", estimator, caption.estimators)
        return _narrow(frame, "variant", variants, caption.variants)

    def summary(self, *, estimator: Names = None, variants: Names = None) -> pd.DataFrame:
        """Values at a few layers. `"all"` shows every estimator or variant."""
        frame = some_layers(self._shown(estimator, variants))
        return layer_table(frame, [c for c in ("estimator", "bin", "variant") if c in frame])

    def plot(
        self, *, estimator: Names = None, variants: Names = None, bins: Names = None
    ) -> go.Figure:
        """The measure against depth, with its intervals and controls. `"all"` draws every one.

        `bins` keeps the panels of those bins alone.
        """
        caption, frame = CAPTIONS[self.name], self._shown(estimator, variants)
        estimators = frame["estimator"].unique() if "estimator" in frame else []
        one_bin = frame["bin"].nunique() == 1 and len(estimators) > 0
        if len(estimators) > 1 and not one_bin:
            raise Refusal(f"Draw one estimator at a time. Choose from {list(estimators)}.")
        figure = by_layer(
            pick(frame, "bin", bins),
            title=caption.title,
            axis=estimators[0] if len(estimators) == 1 and not one_bin else caption.axis,
            facet="estimator" if one_bin else "bin",
            share_y=caption.share_y,
        )
        return _noted(figure, self.note)


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Measure):
    """A measure along the principal axes. `frame` also has the `axis`, `rank_D` and `rank_S`.

    >>> figure = lens.spectrum().plot(layer=1)
    """

    def summary(self) -> pd.DataFrame:  # type: ignore[override]
        """The mean value within each bin, at a few layers."""
        keys = ["layer", "bin", "variant"]
        means = some_layers(self.frame).groupby(keys, sort=False, as_index=False)["value"].mean()
        return layer_table(means, keys[1:])

    def plot(  # type: ignore[override]
        self, *, layer: Layer | None = None, slider: bool = True
    ) -> go.Figure:
        """The curve at `layer` with the cuts marked, and a `slider` to reach the other layers."""
        caption, shown = CAPTIONS[self.name], self._block(layer)
        frame = pick(self.frame, "layer", None if slider else shown)
        figure = along_axes(
            frame, title=caption.title, axis=caption.axis, shown=shown, span=caption.span
        )
        return _noted(figure, self.note)


@dataclass(frozen=True, eq=False, repr=False)
class AnchorComparison(Result):
    """Measures under several anchors. `frame` is a measure's, with `anchor` and `measure` added.

    >>> figure = lens.compare_anchors(["predicted", "none"]).plot("basis angle")
    """

    notes: dict[str, str]

    title = "Measures under other anchors, averaged over layers"

    @property
    def reading(self) -> str:
        notes = "".join(f" {key.capitalize()}: {note}" for key, note in self.notes.items() if note)
        return (
            "A pattern belongs to the prediction only where the predicted column differs from the "
            "others; the basis angle is how far each bin turns, in degrees, from the lens's."
            + notes
        )

    def _observed(self, measure: str) -> pd.DataFrame:
        frame = pick(pick(self.frame, "measure", measure), "variant", "observed")
        if "estimator" in frame and frame["estimator"].notna().any():
            return pick(frame, "estimator", frame["estimator"].iloc[0])
        return frame

    def summary(self) -> pd.DataFrame:
        """Each measure's mean over layers, with a column per anchor."""
        frame = pd.concat(map(self._observed, self.frame["measure"].unique()))
        table = frame.pivot_table("value", ["measure", "bin"], "anchor", sort=False)
        return table.reindex(pd.MultiIndex.from_frame(frame[["measure", "bin"]].drop_duplicates()))

    def plot(self, measure: str | None = None, *, bins: Names = None) -> go.Figure:
        """One measure against depth, with a curve per anchor: complexity, if it was measured."""
        held = self.frame["measure"].unique()
        measure = measure or ("complexity" if "complexity" in held else held[-1])
        frame, caption = pick(self._observed(measure), "bin", bins), CAPTIONS[measure]
        figure = by_anchor(frame, title=f"{caption.title}, by anchor", axis=caption.axis)
        return _noted(figure, self.notes.get(measure, ""))
