"""Which heads and MLPs write each bin."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.pca import centre
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import NOISE
from pdsf_lens.errors import Refusal
from pdsf_lens.live.anchoring import anchors_of
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.components import Components
from pdsf_lens.models.sites import POST
from pdsf_lens.plots.maps import writer_map
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.result import Result, pick, tidy

VARIANTS = ("observed", "variance")
STRONGEST = 5


def _shares(
    written: Float[Tensor, "writer prompt d_model"], part: Float[Tensor, "prompt d_model"]
) -> Float[Tensor, "variant writer"]:
    """Σ⟨written, part⟩/Σ‖part‖², for the part and for how it differs from its mean."""
    targets = torch.stack([part, centre(part)])
    totals = targets.square().sum(dim=(1, 2))[:, None]
    along = einsum(written, targets, "writer prompt d, variant prompt d -> variant writer")
    return torch.where(totals > NOISE**2 * totals[0], along / totals, torch.nan)


def writers(live: FittedModel, prompts: PromptSet, layer: Any) -> Writers:
    """Split what each component writes at the prompts' last token, under their anchors."""
    fit, block = live.fit, live.fit.block(layer)
    if fit.residuals.site != POST:
        raise Refusal(
            f"Writers add up to {POST}, and this lens is on {fit.residuals.site}. Fit one there."
        )
    bases, bins, frames = fit.subspaces([block]).at(0), [*PARTS, *fit.own_bins, "random"], []
    with live.running("attn_out") as model:
        live.check_site(model)
        components = Components.read(model, live.encode(model, prompts), block)
        anchors = anchors_of(fit, model, components.final, prompts.texts)
        state = split(components.state, bases, anchors)
        for source, names, written in components.writes():
            parts = state.of(bases.method.visible(written))
            shares = [
                _shares(parts.state, state.state),
                *(_shares(parts[b], state[b]) for b in bins),
            ]
            frame = tidy(torch.stack(shares), bin=["state", *bins], variant=VARIANTS, writer=names)
            frames.append(frame.assign(layer=source))
    frame = pd.concat(frames, ignore_index=True)[["layer", "writer", "bin", "variant", "value"]]
    return Writers(frame, fit.provenance({**model.provenance(), "site": POST}, layers=[block]))


@dataclass(frozen=True, eq=False, repr=False)
class Writers(Result):
    """Each `writer`'s share of each `bin`, by the `layer` that it is in. A bin's shares sum to one.

    The `variant` "observed" is a share of the part, and "variance" of how that differs between the
    prompts. The embedding is listed under layer 0.

    >>> found = lens.writers(prompts, layer=2)
    >>> round(float(found.frame.query("bin == 'D' and variant == 'observed'")["value"].sum()), 3)
    1.0
    >>> figure = found.plot(variant="variance", bins=["D", "random"])
    """

    title = "The strongest writers of each bin"
    reading = (
        "A share is negative where a writer works against the part. Observed shares mostly reflect "
        "what all prompts have in common, and those of the variance what sets them apart. A writer "
        "is particular to a bin only where its share exceeds that of the random bin."
    )

    def summary(self) -> pd.DataFrame:
        """Each bin's strongest writers of variance, or of the part if there is one prompt."""
        shares = self.frame.pivot_table("value", ["bin", "layer", "writer"], "variant", sort=False)
        key = "variance" if "variance" in shares else "observed"
        control = shares.loc["random", key].rename(f"{key}, random bin")
        bins = [bin for bin in shares.index.unique("bin") if bin not in ("state", "random")]
        top = {bin: shares.loc[bin].nlargest(STRONGEST, key).join(control) for bin in bins}
        return pd.concat(top, names=["bin"])

    def plot(self, *, variant: str = "observed", bins: Any = None) -> go.Figure:
        """A layer × head map for each bin, with the MLPs, biases and embedding beside the heads."""
        frame = pick(pick(self.frame, "variant", variant), "bin", bins)
        frame = frame if bins is not None else frame[frame["bin"] != "state"]
        whole = "each part" if variant == "observed" else "each part's variance across prompts"
        return writer_map(frame, f"Who writes {whole} at layer {self.provenance['layers'][0]}")
