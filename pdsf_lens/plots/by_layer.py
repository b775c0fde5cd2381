"""Figures of the geometry: measures by layer, and along the spectrum."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from . import style
from .style import CONTROL, add_curve, add_layer_slider, colour_of, panels, whole_ticks

# A control looks the same in every figure. Those that share a look never share a measure.
_LOOKS = {
    ("#555555", "dash"): ("null", "random bin"),
    ("#000000", "dot"): ("no anchor", "isotropic", "split-half", "variance", "typical difference"),
    ("#882255", "dashdot"): ("surrogate", "shifted PCA", "corrected"),
    ("#332288", "10px,3px"): ("held-out", "shuffled", "within groups"),
    ("#999933", "10px,3px,2px,3px"): ("equal rank", "between groups"),
}


def _control_line(variant: str) -> dict[str, Any]:
    looks = (look for look, variants in _LOOKS.items() if variant in variants)
    colour, dash = next(looks, (style.OTHER_COLOURS[2], "3px,2px"))
    return {"color": colour, "dash": dash, "width": 1.4}


def _legend_name(curve: pd.DataFrame) -> str:
    variant, interval = curve["variant"].iloc[0], curve["interval"].iloc[0]
    return variant if pd.isna(interval) else f"{variant} ({interval})"


def _only_once(figure: go.Figure) -> go.Figure:
    """Keep the first legend entry of each name."""
    seen = set()
    for trace in figure.data:
        if trace.showlegend:
            trace.showlegend = trace.name not in seen
            seen.add(trace.name)
    return figure


def by_layer(
    frame: pd.DataFrame, *, title: str, axis: str, facet: str, share_y: bool, x: str = "layer"
) -> go.Figure:
    """A panel per bin or estimator: what was observed in the bin's colour, controls dashed."""
    figure = panels(title, [*frame[facet].unique()], x=x, y=axis, share_y=share_y)
    for col, (_, panel) in enumerate(frame.groupby(facet, sort=False), start=1):
        for variant, curve in panel.groupby("variant", sort=False):
            line, marks = _control_line(variant), dict[str, Any]()
            if variant == "observed":
                line = {"color": colour_of(curve["bin"].iloc[0]), "width": 2.5}
                marks = {"mode": "lines+markers", "marker": {"size": 5}}
            add_curve(figure, curve, x, _legend_name(curve), line, col=col, **marks)
    figure.update_layout(legend={"orientation": "h", "y": -0.25, "yanchor": "top"})
    return _only_once(figure.update_xaxes(**whole_ticks(frame[x], 4)))


def by_anchor(frame: pd.DataFrame, *, title: str, axis: str) -> go.Figure:
    """A panel per bin, with a curve per anchor. The first anchor has the bin's colour."""
    figure = panels(title, [*frame["bin"].unique()], x="layer", y=axis)
    anchors = list(frame["anchor"].unique())
    for col, (bin, panel) in enumerate(frame.groupby("bin", sort=False), start=1):
        for anchor, curve in panel.groupby("anchor", sort=False):
            k = anchors.index(anchor)
            colour = (
                style.OTHER_COLOURS[(k - 1) % len(style.OTHER_COLOURS)] if k else colour_of(bin)
            )
            line = {
                "color": colour,
                "dash": style.DASHES[k % len(style.DASHES)],
                "width": 1.5 if k else 2.5,
            }
            add_curve(figure, curve, "layer", anchor, line, col=col)
    figure.update_layout(legend_title_text="anchor")
    return _only_once(figure.update_xaxes(**whole_ticks(frame["layer"], 4)))


def along_axes(frame: pd.DataFrame, *, title: str, axis: str, shown: int, span: int) -> go.Figure:
    """A measure along the principal axes, with the cuts marked and a slider over layers.

    Each value covers `span` axes. Shares of single axes get a logarithmic scale.
    """
    figure = panels(title, [""], x="principal axis of X, by falling variance", y=axis)
    frame = frame.assign(axis=frame["axis"] + (span - 1) / 2)
    frame = frame[frame["value"] > 0] if span == 1 else frame
    owners: list[int | None] = []
    for layer, rows in frame.groupby("layer"):
        for variant, curve in rows.groupby("variant", sort=False):
            if variant != "observed":
                add_curve(figure, curve, "axis", _legend_name(curve), _control_line(variant))
                continue
            add_curve(figure, curve, "axis", "observed", {"color": "#bbbbbb"}, legend=False)
            for bin, part in curve.groupby("bin", sort=False):
                dots: Any = {"mode": "markers", "marker": {"size": 7 if span == 1 else 10}}
                name = f"observed, {'in' if span == 1 else 'starting in'} {bin}"
                add_curve(figure, part, "axis", name, {"color": colour_of(bin)}, **dots)
        d, s = rows["rank_D"].iloc[0], rows["rank_S"].iloc[0]
        for cut, label in ((d - 0.5, "D | S"), (d + s - 0.5, "S | F")):
            figure.add_scatter(
                x=[cut, cut],
                y=[0, 0.94],
                yaxis="y2",
                mode="lines+text",
                text=["", label],
                textposition="top center",
                line={"color": CONTROL, "width": 1, "dash": "dot"},
                hoverinfo="skip",
                showlegend=False,
            )
        owners += [layer] * (len(figure.data) - len(owners))
    figure.update_layout(
        yaxis={"type": "log", "dtick": 1} if span == 1 else {},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False},
    )
    return add_layer_slider(figure, owners, shown if shown in owners else int(frame["layer"].min()))
