"""Colours, layout and the pieces that every figure is built from."""

import html
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb, qualitative
from plotly.subplots import make_subplots

# The bins have Okabe and Ito's palette, which stays apart in colour blindness. Every colour is a
# middle tone and the background is clear, so that one figure suits a light page and a dark one.
BIN_COLOURS = {
    "P": "#CC79A7",
    "D": "#D55E00",
    "S": "#0072B2",
    "F": "#009E73",
    "F-topK": "#56B4E9",
    "F-dynamic": "#E69F00",
    "F-static": "#999933",
    "random": "#777777",
    "state": "#7766CC",
}
OTHER_COLOURS = ("#7766CC", "#BB4466", "#44AA99", "#AA6633", "#AA4499", "#BBAA44")
GROUP_COLOURS = qualitative.Safe
CONTROL = "#808080"
INK, FAINT, CLEAR = "#787878", "rgba(128, 128, 128, 0.2)", "rgba(0, 0, 0, 0)"
_AXIS = {"gridcolor": FAINT, "zerolinecolor": "#999999", "automargin": True, "ticks": ""}
TEMPLATE = go.layout.Template(
    layout={
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font_color": INK,
        "legend_title_side": "top",
        "colorway": OTHER_COLOURS,
        "xaxis": _AXIS | {"title_standoff": 8},
        "yaxis": _AXIS | {"title_standoff": 8, "ticklabelstandoff": 3},
        "modebar": {"bgcolor": CLEAR, "color": "#999999", "activecolor": BIN_COLOURS["S"]},
    }
)
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0}
DASHES = ("solid", "dash", "dot", "dashdot", "16px,4px", "16px,4px,3px,4px")
_BIN_NAME = re.compile(r"(?<![\w-])(F-topK|F-dynamic|F-static|random|[PDSF])(?![\w-])")


def colour_of(bin: str) -> str:
    """A bin's colour. The user's own directions share one."""
    return BIN_COLOURS.get(bin, OTHER_COLOURS[1])


def plain(text: object, width: int | None = None) -> str:
    """Text that Plotly will not read as markup, nor MathJax as a formula between dollar signs.

    With a `width`, it is wrapped to a few lines. A Chinese or Japanese character counts twice.
    """
    lines = [str(text).replace("\n", "↵")]
    if width:
        padded = "".join(c + "\0" * (unicodedata.east_asian_width(c) in "WF") for c in lines[0])
        lines = textwrap.wrap(padded, width, max_lines=8, placeholder=" …")
    escaped = (html.escape(line.replace("\0", ""), quote=False) for line in lines)
    return "<br>".join(filter(None, escaped)).replace("$", "&#36;")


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
        template=TEMPLATE,
        title={"text": plain(title), "x": 0.02, "font": {"size": 16}},
        height=height,
        margin={"l": 70, "r": 20, "t": 80 if any(names) else 60, "b": 60},
        legend={"font": {"size": 12}},
        hoverlabel={"namelength": -1, "align": "left"},
    )
    figure.update_annotations(font_size=13)
    figure.update_xaxes(title_text=plain(x), zeroline=False)
    return figure.update_yaxes(title_text=plain(y), col=1)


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


def only_once(figure: go.Figure) -> go.Figure:
    """Keep the first legend entry of each name."""
    seen = set()
    for trace in figure.data:
        if trace.showlegend:
            trace.showlegend = trace.name not in seen
            seen.add(trace.name)
    return figure


def add_layer_slider(figure: go.Figure, owners: Sequence[int], shown: int) -> go.Figure:
    """Show one layer at a time. `owners` has each trace's layer.

    The layers share one set of traces, and the slider swaps their points. So a series that the
    reader has hidden stays hidden.
    """
    if len(layers := list(dict.fromkeys(owners))) == 1:
        return figure.update_layout(title_text=f"{figure.layout.title.text}, at layer {shown}")
    series: dict[Any, dict[int, Any]] = {}
    seen = Counter[Any]()  # a curve's band and the curve itself have one legend group
    for trace, layer in zip(figure.data, owners, strict=True):
        role = trace.legendgroup, trace.xaxis, trace.name
        seen[layer, role] += 1
        series.setdefault((role, seen[layer, role]), {})[layer] = trace

    def points(layer: int) -> dict[str, list[Any]]:
        held = [traces.get(layer, go.Scatter()) for traces in series.values()]
        return {
            key: [[] if trace[key] is None else np.asarray(trace[key]).tolist() for trace in held]
            for key in ("x", "y", "hovertext", "error_y.array", "error_y.arrayminus")
            if any(trace[key] is not None for trace in figure.data)
        }

    steps = [{"label": str(at), "method": "restyle", "args": [points(at)]} for at in layers]
    slider = {"steps": steps, "active": layers.index(shown), "pad": {"t": 60}}
    slider["currentvalue"] = {"prefix": "layer "}
    first = [
        traces.get(shown) or go.Scatter(next(iter(traces.values())), x=[], y=[])
        for traces in series.values()
    ]
    drawn = go.Figure(first, figure.layout)
    return drawn.update_layout(sliders=[slider], height=figure.layout.height + 90)
