"""How much of each part is the mean that all prompts share."""

import torch

from pdsf_lens.decomposition.pca import centre
from pdsf_lens.measures.cloud import Cloud, energy_of
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, points

SHOWN = ("D", "S", "F-topK", "F")


class SharedMean(Definition):
    """n‖mean part‖²/Σ‖part‖², beside the cut with no anchor and parts with no mean in common."""

    name = "shared mean"
    title = "Share of each part that all prompts have in common"
    axis = "share of the part's energy"
    reading = (
        "Near 1, the part is almost the same for every prompt, so rotating it mostly turns a "
        "constant, and not what sets a prompt apart."
    )
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        parts = {bin: cloud.parts[bin] for bin in SHOWN}
        return {bin: 1 - energy_of(centre(part)) / energy_of(part) for bin, part in parts.items()}

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from points("no anchor", self.formula(cloud.unanchored))
        chance = torch.full((len(cloud.blocks),), 1 / len(cloud))
        yield from points("null", dict.fromkeys(SHOWN, chance))
