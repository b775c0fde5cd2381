"""The explorer's table of one state's parts."""

from html import escape
from typing import Any

import pandas as pd

from pdsf_lens.arguments import SEED
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import length
from pdsf_lens.plots.style import BIN_COLOURS

PROMOTED = 6
_TABLE = """<div class="pdsf-parts tex2jax_ignore mathjax_ignore"><style>
.pdsf-parts table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; }}
.pdsf-parts th, .pdsf-parts td {{ padding: 2px 12px 2px 0; text-align: left; }}
.pdsf-parts tr {{ border-bottom: 1px solid #8883; }}
.pdsf-parts .pdsf-number {{ text-align: right; }}
.pdsf-parts .pdsf-bar {{ width: 7em; height: 0.8em; background: #8882; }}
.pdsf-parts code {{ display: inline-block; white-space: pre; background: #8882; padding: 0 3px; }}
</style><p><b>The prompt's last state at layer {layer}, before the edit</b></p>
<table><tr><th>bin</th><th>rank</th><th colspan="2">share of ‖h‖²</th><th>chance</th>
<th>promotes</th></tr>{rows}</table><p>A bin's rank is its number of directions, and chance is the
share of as many random ones. Tokens are read straight through the unembedding. The random bin, here
always that of seed {seed}, shows what arbitrary directions promote.</p></div>"""
_ROW = """<tr><th>{bin}</th><td class="pdsf-number">{rank}</td>
<td class="pdsf-number">{share:.1%}</td><td><div class="pdsf-bar">
<div style="height: 100%; width: {share:.1%}; background: {colour}"></div></div></td>
<td class="pdsf-number">{chance:.1%}</td><td>{tokens}</td></tr>"""


def parts_of(lens: Any, prompt: str, layer: int) -> pd.DataFrame:
    """By bin: its `rank`, `share` of the last state, `chance` share, and what it `promotes`.

    >>> parts_of(lens, "Once upon a time", 1).index.tolist()
    ['P', 'D', 'S', 'F', 'random']
    """
    bins = [*PARTS, "random"]
    parts = lens.decompose(prompt, layers=layer)
    bases = lens._fit.subspaces([layer])
    read = lens.readout(prompt, layer=layer, bins=bins, top=PROMOTED).frame
    read = read[read["effect"] == "promotes"]
    columns = {
        "rank": [int(bases.rank(bin)) for bin in bins],
        "share": [float(length(parts[bin]) / length(parts.state)) ** 2 for bin in bins],
        "chance": [float(bases.chance(bin)) for bin in bins],
        "promotes": [read.loc[read["bin"] == bin, "token"].tolist() for bin in bins],
    }
    return pd.DataFrame(columns, pd.Index(bins, name="bin"))


def table(frame: pd.DataFrame, layer: int) -> str:
    """The frame from `parts_of` as HTML, with every token escaped.

    >>> "at layer 1" in table(parts_of(lens, "Once upon a time", 1), 1)
    True
    """

    def chip(token: str) -> str:
        return "<code>{}</code>".format(escape(token.replace("\n", "↵")))

    rows = [
        _ROW.format(
            bin=row.Index,
            rank=row.rank,
            share=row.share,
            chance=row.chance,
            colour=BIN_COLOURS[row.Index],
            tokens=" ".join(map(chip, row.promotes)),
        )
        for row in frame.itertuples()
    ]
    return _TABLE.format(layer=layer, seed=SEED, rows="".join(rows))
