"""A figure at the size at which a paper prints it."""

import textwrap

import plotly.graph_objects as go

from pdsf_lens.errors import Refusal

from .style import LEGEND_BELOW

# Pixels per inch and per point, as browsers count them, and a letter's width over its height.
INCH, POINT, LETTER = 96, 96 / 72, 0.52
# About this share of a figure's side is left for an axis and its title.
PLOTTED = 0.65


def for_paper(
    figure: go.Figure, *, width: float = 3.3, height: float = 3, points: float = 8
) -> go.Figure:
    """A copy that is `width` by `height` inches, with black text of so many `points` on white.

    It has no title, since a paper has a caption, and no slider. Long axis titles are wrapped.

    >>> for_paper(lens.energy().plot(bins=["D", "S"])).layout.width
    317
    """
    if min(width, height) < 1 or points < 1:
        raise Refusal(f"Give at least 1 inch and 1 point; got {width} × {height} and {points}.")
    small, size = go.Figure(figure), points * POINT
    small.layout.title = small.layout.sliders = None
    small.update_layout(
        width=round(width * INCH),
        height=round(height * INCH),
        font={"size": size, "color": "black", "family": "Helvetica, Arial, sans-serif"},
        paper_bgcolor="white",
        margin={"l": 4, "r": 8, "t": 2 * size if small.layout.annotations else 6, "b": 4},
        legend=LEGEND_BELOW | {"font_size": size, "title_font_size": size, "tracegroupgap": 0},
    )
    small.update_annotations(font_size=size)
    per_inch = PLOTTED * INCH / (LETTER * size)
    row_names = max(map(len, small.layout.yaxis.ticktext or [""]))
    entries = sum(bool(trace.showlegend) for trace in small.data)
    across = max(1, len({axis.domain for axis in small.select_xaxes()}))
    for axes, letters in (
        (small.select_xaxes(), (width * per_inch - row_names / 2) / across),
        (small.select_yaxes(), height * per_inch - entries),
    ):
        for axis in axes:
            lines = textwrap.wrap(
                axis.title.text or "", max(8, int(letters)), break_long_words=False
            )
            axis.update(title={"text": "<br>".join(lines), "font_size": size, "standoff": 4})
    return small
