"""Heat maps of signed values by layer: of patched positions, and of writers."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import diverging
from plotly.subplots import make_subplots

from .style import panels, plain

SIDE_BY_SIDE = 3
HEAD_LABELS = 6


def signed_map(
    frame: pd.DataFrame, *, panel: str, x: str, title: str, x_axis: str, scale: str
) -> go.Figure:
    """A map of `value` by layer and `x` for each `panel`, all on one scale about zero."""
    names, layers, columns = (frame[key].unique().tolist() for key in (panel, "layer", x))
    across = 2 if len(names) == 4 else min(len(names), SIDE_BY_SIDE)
    down, styled = -(-len(names) // across), panels(title, names[:1], x="", y="").layout
    height = max(180, min(18 * len(layers), 420)) + 110
    figure = make_subplots(
        down,
        across,
        subplot_titles=[plain(name, 40) for name in names],
        shared_yaxes=True,
        horizontal_spacing=0.03,
        vertical_spacing=min(120 / height, 0.9) / down,
    )
    for index, name in enumerate(names):
        grid = frame[frame[panel] == name].pivot(index="layer", columns=x, values="value")
        row, col = divmod(index, across)
        figure.add_heatmap(
            z=grid.reindex(index=layers, columns=columns).to_numpy(float),
            x=[plain(column) for column in columns],
            y=[str(layer) for layer in layers],
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            hovertemplate="layer %{y}, %{x}: %{z:.3g}<extra></extra>",
            row=row + 1,
            col=col + 1,
        )
    colours = {"colorscale": "RdBu", "cmid": 0, "colorbar": {"thickness": 12, "len": 1 / down}}
    figure.update_layout(template=styled.template, title=styled.title, margin=styled.margin)
    figure.update_layout(height=60 + down * height, coloraxis=colours)
    figure.update_coloraxes(colorbar_title={"text": plain(scale), "side": "right"})
    figure.update_xaxes(type="category", title_text=x_axis, automargin=True, showgrid=False)
    figure.update_yaxes(type="category", showgrid=False).update_annotations(font_size=13)
    return figure.update_yaxes(title_text="layer", col=1)


def writer_map(frame: pd.DataFrame, title: str) -> go.Figure:
    """Each bin's shares, with heads by their number and the other writers after them."""
    short = {"attention bias": "bias", "embedding": "embed"}
    frame = frame.sort_values("writer", key=lambda names: names == "embedding", kind="stable")
    frame = frame.assign(writer=frame["writer"].str.removeprefix("head ").replace(short))
    axis = "head, or other writer"
    figure = signed_map(frame, panel="bin", x="writer", title=title, x_axis=axis, scale="share")
    heads = [name for name in frame["writer"].unique() if name.isdigit()]
    named = [name for name in frame["writer"].unique() if name not in heads]
    figure.update_xaxes(tickvals=heads[:: len(heads) // HEAD_LABELS or 1] + named, tickangle=-90)
    # An MLP writes far more than a head, so the colours change fastest near zero.
    even = np.linspace(-1, 1, len(diverging.RdBu))
    stops = zip((1 + even * abs(even)) / 2, diverging.RdBu, strict=True)
    return figure.update_coloraxes(colorscale=list(stops))
