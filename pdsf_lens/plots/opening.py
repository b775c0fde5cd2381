"""The first picture: one state cut into its parts, beside the spectrum that the cuts go through."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from .style import BIN_COLOURS, CONTROL, FAINT, panels, plain

# So much of a prompt's end is shown.
PROMPT_CHARACTERS = 44


def state_and_spectrum(
    parts: pd.DataFrame, spectrum: pd.DataFrame, *, title: str, prompt: str, anchor: str
) -> go.Figure:
    """`parts` has the `rank` and `value` of P, D, S and F. `anchor` says what P lies along."""
    names = ["One state is the sum of four parts", "D, S and F are cuts through one spectrum"]
    figure = panels(title, names, x="", y="", share_y=False, height=390)
    figure.update_layout(showlegend=False, margin={"l": 16, "t": 66, "b": 45}, bargap=0.15)
    figure.update_layout(xaxis_domain=[0, 0.5], xaxis2_domain=[0.6, 1])
    for heading, start in zip(figure.layout.annotations, (0, 0.6), strict=True):
        heading.update(x=start, xanchor="left", text=f"<b>{heading.text}</b>")
    _add_state(figure, parts.set_index("bin"), prompt, anchor)
    _add_spectrum(figure, spectrum)
    return figure


def _add_state(figure: go.Figure, parts: pd.DataFrame, prompt: str, anchor: str) -> None:
    """The whole state as a stacked bar, and under it each part in its own place."""
    rank, share = parts["rank"], parts["value"]
    start = share.cumsum() - share
    meanings = {
        "P": anchor,
        "D": f"the {rank['D']} directions in which prompts differ most",
        "S": f"the next {rank['S']} such directions",
        "F": f"all the other {rank['F']:,} directions",
    }
    shown = prompt if len(prompt) <= PROMPT_CHARACTERS else f"…{prompt[-PROMPT_CHARACTERS:]}"
    label: dict[str, Any] = {"x": 0, "xanchor": "left", "yanchor": "bottom", "align": "left"}
    label |= {"showarrow": False, "row": 1, "col": 1, "yshift": 7}
    bar: dict[str, Any] = {"orientation": "h", "width": 0.32, "marker_line_width": 0}
    figure.add_bar(x=[1] * 4, y=[1, 2, 3, 4], marker_color=FAINT, hoverinfo="skip", **bar)
    figure.add_annotation(text=plain(f"The state after {shown}", 62), y=0, **label)
    for row, (bin, meaning) in enumerate(meanings.items(), start=1):
        figure.add_bar(
            x=[share[bin]] * 2,
            y=[0, row],
            base=start[bin],
            name=bin,
            marker_color=BIN_COLOURS[bin],
            hovertemplate=f"{share[bin]:.1%}",
            **bar,
        )
        text = f"{_lettered(bin)} {share[bin]:.1%}: {plain(meaning)}"
        figure.add_annotation(text=text, y=row, **label)
    figure.update_layout(barmode="overlay")
    axis = {"title_text": "share of the state's squared length", "tickformat": ".0%"}
    figure.update_xaxes(**axis, range=[0, max(1, share.sum())], showgrid=False, col=1)
    figure.update_yaxes(range=[4.3, -1], visible=False, title_text="part", col=1)


def _add_spectrum(figure: go.Figure, spectrum: pd.DataFrame) -> None:
    """A bar for each principal axis, in the colour of its bin."""
    for bin, axes in spectrum.groupby("bin", sort=False):
        place, first = {"row": 1, "col": 2}, axes["axis"].min() + 1
        figure.add_bar(
            x=axes["axis"] + 1,
            y=axes["value"],
            name=bin,
            marker={"color": BIN_COLOURS[bin], "line_width": 0},
            hovertemplate="axis %{x}: %{y:.2%}",
            **place,
        )
        if bin != "D":
            figure.add_vline(
                first - 0.5, line={"color": CONTROL, "width": 1, "dash": "dot"}, **place
            )
        middle = {"x": first + (len(axes) - 1) / 2, "xref": "x2", "y": 1, "yref": "y2 domain"}
        figure.add_annotation(text=_lettered(bin), showarrow=False, yanchor="top", **middle)
    figure.update_xaxes(title_text="directions, from most variance to least", col=2)
    shares = [digit / 10**power for power in range(7) for digit in (3, 1)]
    ticks = {"tickvals": shares, "ticktext": [f"{100 * share:g}%" for share in shares]}
    figure.update_yaxes(type="log", title_text="variance across prompts, without P", **ticks, col=2)


def _lettered(bin: str) -> str:
    return f'<span style="color:{BIN_COLOURS[bin]};font-size:16px"><b>{bin}</b></span>'
