"""Colours, layout and the pieces that every figure is built from."""

import html
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb, qualitative
from plotly.subplots import make_subplots

# Okabe and Ito's palette, with two colours of Paul Tol's, which stay apart in colour blindness.
BIN_COLOURS = {
    "P": "#CC79A7",
    "D": "#D55E00",
    "S": "#0072B2",
    "F": "#009E73",
    "F-topK": "#56B4E9",
    "F-dynamic": "#E69F00",
    "F-static": "#999933",
    "random": "#777777",
    "state": "#332288",
}
OTHER_COLOURS = ("#332288", "#882255", "#44AA99", "#661100", "#AA4499", "#DDCC77")
GROUP_COLOURS = qualitative.Safe
CONTROL = "#555555"
DASHES = ("solid", "dash", "dot", "dashdot", "16px,4px", "16px,4px,3px,4px")
_BIN_NAME = re.compile(r"(?<![\w-])(F-topK|F-dynamic|F-static|random|[PDSF])(?![\w-])")


def colour_of(bin: str) -> str:
    """A bin's colour. The user's own directions share one."""
    return BIN_COLOURS.get(bin, OTHER_COLOURS[1])


def plain(text: object, width: int | None = None) -> str:
    """Text that Plotly will not read as markup, wrapped to a few lines if a width is given."""
    shown = str(text).replace("\n", "↵")
    lines = textwrap.wrap(shown, width, max_lines=6, placeholder=" …") if width else [shown]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def lines_for(conditions: Iterable[str]) -> dict[str, dict[str, str]]:
    """A line for each condition: the colour of the first bin that it names, and its own dash."""
    lines: dict[str, dict[str, str]] = {}
    unnamed = 0
    for condition in dict.fromkeys(conditions):
        named = _BIN_NAME.search(condition)
        colour = BIN_COLOURS[named[1]] if named else OTHER_COLOURS[unnamed % len(OTHER_COLOURS)]
        unnamed += named is None
        alike = sum(line["color"] == colour for line in lines.values())
        lines[condition] = {"color": colour, "dash": DASHES[alike % len(DASHES)]}
    return lines


def panels(
    title: str, names: Sequence[str], *, x: str, y: str, share_y: bool = True, height: int = 420
) -> go.Figure:
    """An empty figure with one titled panel per name, side by side."""
    figure = make_subplots(
        cols=len(names),
        subplot_titles=[plain(name, 120 // len(names)) for name in names] if any(names) else None,
        shared_yaxes=share_y,
        horizontal_spacing=min(0.035 if share_y else 0.09, 0.9 / len(names)),
    )
    figure.update_layout(
        template="plotly_white",
        title={"text": plain(title), "x": 0.02, "font": {"size": 16}},
        height=height,
        margin={"l": 70, "r": 20, "t": 80 if any(names) else 60, "b": 60},
        legend={"font": {"size": 12}},
        hoverlabel={"namelength": -1, "align": "left"},
    )
    figure.update_annotations(font_size=13)
    figure.update_xaxes(title_text=x, automargin=True, zeroline=False)
    figure.update_yaxes(automargin=True, zerolinecolor="#bbbbbb")
    return figure.update_yaxes(title_text=y, col=1)


def whole_ticks(values: pd.Series, most: int = 6) -> dict[str, Any]:
    """Axis settings that put ticks on whole numbers only."""
    span = values.max() - values.min()
    return {"tick0": 0, "dtick": next((s for s in (1, 2, 5, 10, 20, 50) if span <= s * most), 100)}


def add_curve(
    figure: go.Figure,
    curve: pd.DataFrame,
    x: str,
    name: str,
    line: Mapping[str, Any],
    *,
    col: int = 1,
    legend: bool = True,
    **trace: Any,
) -> None:
    """Draw `value` against `x`, over a band from `low` to `high` where the curve has one."""
    common = {"legendgroup": plain(name), "row": 1, "col": col}
    if "low" in curve and len(band := curve.dropna(subset=["low", "high"])):
        edge = {"width": 0, "shape": line.get("shape", "linear"), "color": line["color"]}
        tint = "rgba({}, {}, {}, 0.14)".format(*hex_to_rgb(line["color"]))
        quiet = {"mode": "lines", "line": edge, "hoverinfo": "skip", "showlegend": False, **common}
        quiet["zorder"] = -1  # behind every curve, not only its own
        figure.add_scatter(x=band[x], y=band["low"], **quiet)
        figure.add_scatter(x=band[x], y=band["high"], fill="tonexty", fillcolor=tint, **quiet)
        if len(band) == 1:  # a band of no width would be invisible
            above, below = band["high"] - band["value"], band["value"] - band["low"]
            trace["error_y"] = {"array": above, "arrayminus": below, "color": line["color"]}
    trace.setdefault("mode", "lines" if len(curve) > 1 else "markers")
    figure.add_scatter(
        x=curve[x],
        y=curve["value"],
        name=plain(name),
        line=line,
        showlegend=legend,
        **common,
        **trace,
    )


def add_layer_slider(figure: go.Figure, owners: Sequence[int | None], shown: int) -> go.Figure:
    """Show one layer's traces at a time. `owners` has each trace's layer, or None for all."""
    layers = [layer for layer in dict.fromkeys(owners) if layer is not None]
    for trace, owner in zip(figure.data, owners, strict=True):
        trace.visible = owner in (shown, None)
    if len(layers) == 1:
        return figure
    steps = [
        {
            "label": str(at),
            "method": "restyle",
            "args": ["visible", [o in (at, None) for o in owners]],
        }
        for at in layers
    ]
    slider = {"steps": steps, "active": layers.index(shown), "pad": {"t": 60}}
    slider["currentvalue"] = {"prefix": "layer "}
    return figure.update_layout(sliders=[slider], height=figure.layout.height + 90)
