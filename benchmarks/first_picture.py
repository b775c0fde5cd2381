"""Draw docs/first-picture.png, which opens the README. It needs the `paper` extra and Chrome.

python benchmarks/first_picture.py
"""

from pathlib import Path

import kaleido

import pdsf_lens as pdsf

lens = pdsf.fit(pdsf.load("gpt2"), pdsf.prompts.diverse())
figure = lens.plot("Once upon a", layer=-2)
figure.update_layout(paper_bgcolor="white", font={"color": "#1c2126", "size": 13})
path = Path(__file__).parents[1] / "docs" / "first-picture.png"
size = {"width": 900, "height": figure.layout.height, "scale": 1.5}
kaleido.write_fig_sync(figure, path, size, kopts={"mathjax": False})
