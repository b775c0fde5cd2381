"""What all batches and edits of one call share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts, split
from pdsf_lens.edits.protocol import EditFunction, Run, start
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.adapter import Model
from pdsf_lens.prompts import PromptSet


class EditingCall:
    """The model, the prompts, and the bases at the blocks that one call edits or reads."""

    def __init__(
        self,
        live: FittedModel,
        model: Model,
        prompts: PromptSet,
        blocks: Sequence[int],
        anchor: str = "fixed",
    ) -> None:
        if anchor not in ("fixed", "follow"):
            raise Refusal(f'anchor must be "fixed" or "follow" here; got {anchor!r}.')
        if anchor == "follow" and live.fit.anchor != "predicted":
            raise Refusal('anchor="follow" follows the prediction, so fit with anchor="predicted".')
        self.live, self.model, self.prompts, self.follow = live, model, prompts, anchor == "follow"
        like = torch.empty(0, dtype=torch.float32, device=model.device)
        stacked = live.subspaces(blocks).to(like)
        self.bases = {block: stacked.at(row) for row, block in enumerate(blocks)}
        self.each_batch = partial(live.each_batch, model, prompts)
        self._observed: dict[PromptSet, tuple[Tensor, Tensor]] = {}

    def _decompose(self, layer: int, seed: int, prompts: Any) -> Parts:
        prompts = PromptSet.of(prompts)
        if prompts not in self._observed:
            self._observed[prompts] = self.live.observe(prompts, list(self.bases))
        states, anchors = self._observed[prompts]
        return split(states[list(self.bases).index(layer)], self.bases[layer], anchors, seed)

    def start(self, arm: Arm, layer: int) -> EditFunction:
        """A fresh function for this arm at this layer."""
        decompose = partial(self._decompose, layer, arm.seed)
        run = Run(self.prompts.texts, layer, arm.seed, self.bases[layer], decompose)
        return start(arm.edit, run)
