"""What the bins are, shown on one state: the picture that opens a report."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.arguments import Layer
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.live.derived import carried
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.parts_by_layer import PartsByLayer
from pdsf_lens.measures.spectrum import VarianceSpectrum
from pdsf_lens.measures.trace import one_prompt
from pdsf_lens.models.token_text import decode_text
from pdsf_lens.plots.opening import state_and_spectrum
from pdsf_lens.prompts import Prompts
from pdsf_lens.results.result import Result, pick

# D and S have 28 axes at most unless their ranks are fixed, and so many of F's show how it goes on.
AXES_OF_F = 24


def picture(live: FittedModel, prompt: Prompts | None, layer: Layer) -> Picture:
    """One prompt's parts, by default the first fitted one's, with the fit's spectrum."""
    block, fitted = live.fit.block(layer), live.fit.held
    own = live.fit if prompt is None else carried(live, one_prompt(prompt), "last", None).fit
    bases, held = own.subspaces([block]), own.held
    parts = split(own.states([block])[:, :1], bases, own.directions[:1])
    frame = pick(PartsByLayer(parts, [block]).frame, "variant", "observed")
    frame = frame.reset_index(drop=True).assign(rank=[int(bases.rank(bin)) for bin in PARTS])
    spectrum = VarianceSpectrum(live, block).run(controls=False).frame
    near = spectrum["axis"] < spectrum["rank_D"] + spectrum["rank_S"] + AXES_OF_F
    shares = live.fit.commonest_anchors()
    counts = [round(share * len(fitted.owners)) for share in shares.values()]
    anchors = pd.DataFrame({"token": [f"“{token}”" for token in shares], "rows": counts})
    subject = f"“{held.texts[0]}”" if held.texts else "the first prompt"
    if held.rows is not None:
        subject += f", at position {held.rows['position'].iloc[0]}"
    token = "" if held.tokens is None else _named(live, int(held.tokens[0]))
    spectrum = spectrum.loc[near, ["axis", "bin", "value"]].reset_index(drop=True)
    return Picture(frame, own.provenance(layers=[block]), spectrum, anchors, subject, token)


def _named(live: FittedModel, token: int) -> str:
    return f"no. {token}" if live.module is None else f"“{decode_text(live.wrapped(), [token])}”"


@dataclass(frozen=True, eq=False, repr=False)
class Picture(Result):
    """Each part's `rank` and share of the state after one `prompt`, which is anchored on `token`.

    `spectrum` has the leading principal axes, and `anchors` the fit's commonest anchor tokens with
    how many `rows` have each.
    """

    spectrum: pd.DataFrame
    anchors: pd.DataFrame
    prompt: str
    token: str

    title = "Each part's share of one state's squared length"
    reading = "P belongs to this prompt. D, S and F are found once, from how all prompts differ."

    def summary(self) -> pd.DataFrame:
        """Each part's rank and share."""
        return self.frame.set_index("bin")[["rank", "value"]]

    def plot(self) -> go.Figure:
        """The state's parts beside the spectrum."""
        model, anchor = self.provenance.get("model", "these states"), self.provenance["anchor"]
        along = f"along the {anchor} token, {self.token}" if self.token else "along its anchor"
        return state_and_spectrum(
            self.frame,
            self.spectrum,
            title=f"The bins of {model} at layer {self.provenance['layers'][0]}",
            prompt=self.prompt,
            anchor="empty, as there is no anchor" if anchor == "none" else along,
        )
