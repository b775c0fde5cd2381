"""HTML for notebooks and reports. It has no script, and all text in it is escaped."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd
lazy import jinja2

from .style import lines_for

MAX_TABLE_ROWS = 60


@cache
def _templates() -> Any:
    loader = jinja2.PackageLoader("pdsf_lens.plots")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # Every line break shows, and a run of them takes one line.
    pages.filters["breaks"] = lambda text: re.sub(
        r"\n+", lambda run: "↵" * len(run[0]) + "\n", text
    )
    return pages


def table(title: str, frame: pd.DataFrame, reading: str) -> str:
    """A titled table with a sentence on how to read it."""
    with pd.option_context("display.max_colwidth", 160):
        grid = frame.to_html(
            float_format=lambda value: f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}",
            na_rep="–",
            border=0,
            index=any(frame.index.names),
            max_rows=MAX_TABLE_ROWS,
            escape=True,
        )
    return _templates().get_template("table.html").render(title=title, grid=grid, reading=reading)


@dataclass(frozen=True)
class Output:
    """One generated text, with the characters of its first changed token, a caption and a label."""

    text: str
    mark: Sequence[int] | None = None
    caption: str = ""
    outcome: str = ""


def outputs(prompts: Sequence[str], conditions: Mapping[str, Sequence[Output]], total: int) -> str:
    """A browser: a fold for each prompt, and a tick box for each condition and outcome."""
    outcomes = sorted({each.outcome for some in conditions.values() for each in some} - {""})
    colours = [line["color"] for line in lines_for(list(conditions)[1:]).values()]
    return (
        _templates()
        .get_template("outputs.html")
        .render(
            prompts=prompts,
            conditions=conditions,
            colours=["#bbbbbb", *colours],
            outcomes=outcomes,
            total=total,
        )
    )
