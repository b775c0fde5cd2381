"""Figures of what lies inside the bins."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from .style import GROUP_COLOURS, add_layer_slider, colour_of, panels, plain, whole_ticks

# A hover label has to fit beside a point in the middle of a narrow page.
HOVER_WIDTH = 40
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross")
# More groups than this cannot be told apart, and would each cost a trace per layer and bin.
MAX_GROUPS = 30
MAX_TOKEN_LABELS = 80


def prompts_in_bins(frame: pd.DataFrame, shown: int) -> go.Figure:
    """Each prompt on a bin's first two axes, coloured by group, with a slider over layers."""
    bins, groups = [*frame["bin"].unique()], [*frame["group"].unique()[:MAX_GROUPS], "other groups"]
    title = "Prompts inside each bin"
    figure = panels(title, bins, x="first axis", y="second axis", share_y=False, height=460)
    frame = frame.assign(
        group=frame["group"].where(frame["group"].isin(groups), groups[-1]),
        text=frame["text"].map({text: plain(text, HOVER_WIDTH) for text in frame["text"].unique()}),
    )
    traces, owners = [], []
    for (layer, bin, group), rows in frame.groupby(["layer", "bin", "group"], sort=False):
        shape, colour = divmod(groups.index(group), len(GROUP_COLOURS))
        axis = bins.index(bin) + 1
        traces.append(
            {
                "type": "scatter",
                "x": rows["x"].to_numpy("float32"),
                "y": rows["y"].to_numpy("float32"),
                "xaxis": f"x{axis}",
                "yaxis": f"y{axis}",
                "hovertext": rows["text"].tolist(),
                "hovertemplate": "<b>%{fullData.name}</b><br>%{hovertext}<extra></extra>",
                "mode": "markers",
                "marker": {"color": GROUP_COLOURS[colour], "symbol": SYMBOLS[shape], "size": 7},
                "name": plain(group),
                "legendgroup": plain(group),
                "showlegend": axis == 1,
            }
        )
        owners.append(layer)
    figure.add_traces(traces).update_layout(legend={"title_text": "group", "tracegroupgap": 0})
    return add_layer_slider(figure, owners, shown if shown in owners else owners[0])


def token_map(frame: pd.DataFrame) -> go.Figure:
    """A token × layer heat map of each bin's share."""
    bins = [*frame["bin"].unique()]
    figure = panels("Each bin's share of the state, by token and layer", [""], x="", y="")
    layout, tokens = figure.layout, frame.drop_duplicates("position")
    figure = make_subplots(rows=len(bins), shared_xaxes=True, vertical_spacing=0.03)
    figure.update_layout(template=layout.template, title=layout.title, margin=layout.margin)
    pairs = zip(tokens["token"], tokens["prediction"], strict=True)
    hover = [plain(f"{token!r} → {prediction!r}") for token, prediction in pairs]
    for row, bin in enumerate(bins, start=1):
        grid = frame[frame["bin"] == bin].pivot(index="layer", columns="position", values="value")
        low, high = figure.get_subplot(row, 1).yaxis.domain
        figure.add_heatmap(
            z=grid.to_numpy(),
            x=grid.columns,
            y=grid.index,
            text=[hover] * len(grid),
            hovertemplate="%{text}<br>layer %{y}: %{z:.3f}<extra></extra>",
            colorscale=["#ffffff", colour_of(bin)],
            zmin=0,
            zmax=grid.max(axis=None),
            colorbar={"y": (low + high) / 2, "len": high - low, "thickness": 12, "ypad": 4},
            colorbar_title={"text": plain(f"share in {bin}"), "side": "right"},
            row=row,
            col=1,
        )
    labelled = tokens[:: -(-len(tokens) // MAX_TOKEN_LABELS)]
    figure.update_yaxes(title_text="layer", **whole_ticks(frame["layer"], 4))
    figure.update_xaxes(
        title_text="token",
        tickvals=labelled["position"],
        ticktext=[plain(token[:14]) for token in labelled["token"]],
        tickangle=-60,
        automargin=True,
        row=len(bins),
    )
    return figure.update_layout(height=160 + 140 * len(bins))


def labelled_bars(frame: pd.DataFrame, *, title: str, label: str, axis: str) -> go.Figure:
    """A panel of horizontal bars for each bin, highest first, each named by its `label`."""
    bins, tallest = [*frame["bin"].unique()], frame["bin"].value_counts().max()
    figure = panels(title, bins, x=axis, y="", share_y=False, height=180 + 22 * tallest)
    for col, (bin, rows) in enumerate(frame.groupby("bin", sort=False), start=1):
        rows, room = rows.sort_values("value"), 55 // len(bins)
        figure.add_bar(
            x=rows["value"],
            y=list(range(len(rows))),
            orientation="h",
            marker={"color": colour_of(bin), "opacity": 0.45},
            hovertext=[plain(text, HOVER_WIDTH) for text in rows[label]],
            hoverinfo="text+x",
            showlegend=False,
            row=1,
            col=col,
        )
        labels = [text if len(text) < room else text[:room] + "…" for text in rows[label]]
        figure.add_scatter(
            x=[0] * len(rows),
            y=list(range(len(rows))),
            text=[plain(repr(text)) for text in labels],
            textposition=["middle left" if x > 0 else "middle right" for x in rows["value"]],
            mode="text",
            hoverinfo="skip",
            showlegend=False,
            cliponaxis=False,
            row=1,
            col=col,
        )
        reach = 1.05 * rows["value"].abs().max()
        figure.update_xaxes(range=[-reach, reach], col=col)
    figure.update_yaxes(showticklabels=False, showgrid=False, zeroline=False)
    return figure.update_yaxes(title_text=label, col=1)
