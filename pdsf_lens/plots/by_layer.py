"""Figures of the geometry: measures by layer, and along the spectrum."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from . import style
from .style import CONTROL, add_curve, add_layer_slider, colour_of, only_once, panels, whole_ticks

AXES = "principal axis of the states without P, by falling variance"
# A control looks the same in every figure. Those that share a look never share a measure.
_LOOKS = {
    (CONTROL, "dash"): ("null", "chance", "random bin"),
    ("#999933", "dot"): ("no anchor", "isotropic", "split-half", "variance", "typical difference"),
    ("#BB4466", "dashdot"): ("surrogate", "shifted PCA", "corrected"),
    ("#7766CC", "10px,3px"): ("held-out", "shuffled", "within groups"),
    ("#AA6633", "10px,3px,2px,3px"): ("equal rank", "between groups"),
}


def _control_line(variant: str) -> dict[str, Any]:
    looks = (look for look, variants in _LOOKS.items() if variant in variants)
    colour, dash = next(looks, (style.OTHER_COLOURS[2], "3px,2px"))
    return {"color": colour, "dash": dash, "width": 1.4}


def _legend_name(curve: pd.DataFrame) -> str:
    variant, interval = curve["variant"].iloc[0], curve["interval"].iloc[0]
    return variant if pd.isna(interval) else f"{variant} ({interval})"


def add_own_curve(
    figure: go.Figure, curve: pd.DataFrame, x: str, name: str, col: int, **trace: Any
) -> None:
    """Draw one bin's curve in its colour, with a legend entry of its own before the controls'."""
    bin = curve["bin"].iloc[0]
    line = {"color": colour_of(bin), "width": 2.5}
    add_curve(figure, curve, x, f"{name}: {bin}", line, col=col, legendrank=1, **trace)


def by_layer(
    frame: pd.DataFrame, *, title: str, axis: str, facet: str, share_y: bool, x: str = "layer"
) -> go.Figure:
    """A panel per bin or estimator: what was observed in the bin's colour, controls dashed."""
    figure = panels(title, [*frame[facet].unique()], x=x, y=axis, share_y=share_y)
    for col, (_, panel) in enumerate(frame.groupby(facet, sort=False), start=1):
        for variant, curve in panel.groupby("variant", sort=False):
            if variant == "observed":
                add_own_curve(figure, curve, x, variant, col, mode="lines+markers", marker_size=5)
            else:
                add_curve(figure, curve, x, _legend_name(curve), _control_line(variant), col=col)
    for interval in frame.loc[frame["variant"] == "observed", "interval"].dropna().unique():
        figure.update_layout(legend_title_text=f"observed: {interval}")
    figure.update_layout(legend=style.LEGEND_BELOW, showlegend=True)
    return only_once(figure.update_xaxes(**whole_ticks(frame[x], 4)))


def by_anchor(frame: pd.DataFrame, *, title: str, axis: str) -> go.Figure:
    """A panel per bin, with a curve per anchor. The first anchor has the bin's colour."""
    figure = panels(title, [*frame["bin"].unique()], x="layer", y=axis)
    anchors = list(frame["anchor"].unique())
    for col, (_, panel) in enumerate(frame.groupby("bin", sort=False), start=1):
        for anchor, curve in panel.groupby("anchor", sort=False):
            if k := anchors.index(anchor):
                colour = style.OTHER_COLOURS[(k - 1) % len(style.OTHER_COLOURS)]
                line = {"color": colour, "dash": style.DASHES[k % len(style.DASHES)], "width": 1.5}
                add_curve(figure, curve, "layer", anchor, line, col=col)
            else:
                add_own_curve(figure, curve, "layer", anchor, col)
    figure.update_layout(legend=style.LEGEND_BELOW, legend_title_text="anchor")
    return only_once(figure.update_xaxes(**whole_ticks(frame["layer"], 4)))


def along_axes(frame: pd.DataFrame, *, title: str, axis: str, shown: int, span: int) -> go.Figure:
    """A measure along the principal axes, with the cuts marked and a slider over layers.

    Each value covers `span` axes. Shares of single axes get a logarithmic scale.
    """
    figure = panels(title, [""], x=AXES, y=axis)
    frame = frame.assign(axis=frame["axis"] + (span - 1) / 2)
    frame = frame[frame["value"] > 0] if span == 1 else frame
    owners: list[int] = []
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
                name=label,
                cliponaxis=False,
                showlegend=False,
            )
        owners += [layer] * (len(figure.data) - len(owners))
    figure.update_layout(
        yaxis={"type": "log", "dtick": 1} if span == 1 else {},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False},
    )
    return add_layer_slider(figure, owners, shown if shown in owners else owners[0])
