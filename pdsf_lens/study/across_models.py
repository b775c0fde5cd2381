"""Figures that set models side by side."""

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.plots.style import BIN_COLOURS, CONTROL, OTHER_COLOURS, panels, plain


def against_width(widths: pd.DataFrame) -> go.Figure:
    """The effective dimension of D and S against model width, with a panel per prompt set."""
    title, names = "Widths of D and S against model width", [*widths["prompts"].unique()]
    figure = panels(title, names, x="model width", y="mean effective dimension")
    for (name, bin), rows in widths.sort_values("d_model").groupby(["prompts", "bin"]):
        for column, label, symbol, dash in (
            ("value", bin, "circle", "solid"),
            ("null", f"{bin}, uncorrelated coordinates", "circle-open", "dot"),
        ):
            figure.add_scatter(
                x=rows["d_model"],
                y=rows[column],
                text=rows["model"].map(plain),
                name=label,
                legendgroup=label,
                showlegend=name == names[0],
                mode="lines+markers",
                line={"color": BIN_COLOURS[bin], "dash": dash, "width": 1.2},
                marker={"symbol": symbol, "size": 9},
                hovertemplate="%{text}: %{y:.1f}",
                row=1,
                col=names.index(name) + 1,
            )
    figure.update_layout(legend={"orientation": "h", "y": -0.32, "yanchor": "top"})
    figure.update_xaxes(type="log", tickvals=sorted(widths["d_model"].unique()), tickangle=-60)
    return figure.update_yaxes(type="log", tickvals=[1, 2, 5, 10, 20, 50, 100, 200, 500, 1000])


def by_model(claim: pd.DataFrame) -> go.Figure:
    """One claim's number and its control's, with a row per model and a panel per prompt set."""
    models, names = [*claim["model"].unique()], [*claim["prompts"].unique()]
    title, quantity = claim["claim"].iloc[0], claim["quantity"].iloc[0]
    figure = panels(title, names, x=quantity, y="model", height=190 + 28 * len(models))
    for col, name in enumerate(names, start=1):
        rows = claim[claim["prompts"] == name]
        for column, label, marker in (
            ("value", "observed", {"color": OTHER_COLOURS[0], "size": 9}),
            (
                "control_value",
                "nearest control",
                {"color": CONTROL, "size": 14, "symbol": "circle-open"},
            ),
        ):
            figure.add_scatter(
                x=rows[column],
                y=rows["model"].map(models.index),
                name=label,
                legendgroup=label,
                showlegend=col == 1,
                mode="markers",
                marker=marker,
                hovertemplate="%{x:.3g}",
                row=1,
                col=col,
            )
    ticks = {"tickvals": list(range(len(models))), "ticktext": [plain(m, 40) for m in models]}
    for col in range(2, len(names) + 1):
        figure.update_xaxes(matches="x", col=col)
    figure.update_xaxes(title_font_size=12)
    return figure.update_yaxes(**ticks, range=[len(models) - 0.5, -0.5], zeroline=False)
