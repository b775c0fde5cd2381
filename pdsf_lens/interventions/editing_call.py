"""What all batches and edits of one call share."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors, Parts, split
from pdsf_lens.edits.in_prompt import InPrompt
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.live.anchoring import anchors_of
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.streams import Batch, each_batch
from pdsf_lens.models.tokenizing import Ids
from pdsf_lens.positions import positions_in
from pdsf_lens.prompts import PromptSet


class EditingCall:
    """The model, the prompts, how they go on, and the bases at the blocks that are edited or read.

    `steps` is how many tokens to generate, or each prompt's given continuation.
    """

    def __init__(
        self,
        live: FittedModel,
        model: Model,
        prompts: PromptSet,
        blocks: Sequence[int],
        steps: int | Sequence[Ids] = 1,
        temperature: float = 0.0,
        anchor: str = "fixed",
    ) -> None:
        if anchor not in ("fixed", "follow"):
            raise Refusal(f'anchor must be "fixed" or "follow" here; got {anchor!r}.')
        if anchor == "follow" and live.fit.anchor != "predicted":
            raise Refusal('anchor="follow" follows the prediction, so fit with anchor="predicted".')
        self.live, self.model, self.prompts, self.follow = live, model, prompts, anchor == "follow"
        self.steps, self.temperature = steps, temperature
        self.ids = live.encode(model, prompts, steps)
        like = torch.empty(0, dtype=torch.float32, device=model.device)
        stacked = live.subspaces(blocks).to(like)
        self.bases = {block: stacked.at(row) for row, block in enumerate(blocks)}
        self._observed: dict[PromptSet, tuple[Tensor, Tensor]] = {}
        self._donors: dict[PromptSet, list[Ids]] = {}
        self._offsets: dict[InPrompt, list[Indices]] = {}

    @cached_property
    def lengths(self) -> Tensor:
        """Each prompt's number of tokens."""
        return torch.tensor(list(map(len, self.ids)), device=self.model.device)

    def each_batch[T](
        self, work: Callable[[Batch, Anchors], T], title: str, copies: int
    ) -> Iterator[tuple[Indices, T]]:
        """Run `work` on anchored batches that leave room for `copies` rows of each prompt."""

        def anchored(batch: Batch) -> T:
            texts = [self.prompts.texts[i] for i in batch.prompts]
            return work(batch, anchors_of(self.live.fit, self.model, batch.final, texts))

        return each_batch(self.model, self.ids, self.steps, anchored, title, copies)

    def offsets(self, edit: InPrompt) -> list[Indices]:
        """The positions of each prompt that the edit covers, where 0 is the last."""
        if edit not in self._offsets:
            lengths, bos = list(map(len, self.ids)), self.model.tokenizer.bos_token_id
            skips = [int(len(ids) > 1 and ids[0] == bos) for ids in self.ids]
            chosen = positions_in(edit.covered, lengths, skips)
            self._offsets[edit] = [own - n + 1 for own, n in zip(chosen, lengths, strict=True)]
        return self._offsets[edit]

    def reach(self, arms: Sequence[Arm], prompts: Indices) -> int:
        """How far before these prompts' last positions the arms act."""
        placed = {arm.edit for arm in arms if isinstance(arm.edit, InPrompt)}
        firsts = (self.offsets(edit)[p][:1] for edit in placed for p in prompts)
        return -int(np.concatenate([[0], *firsts]).min())

    def donor_ids(self, donors: PromptSet) -> list[Ids]:
        """The donors' tokens."""
        if donors not in self._donors:
            self._donors[donors] = self.live.encode(self.model, donors, noun="Donor")
        return self._donors[donors]

    def decompose(self, layer: int, seed: int, prompts: Any) -> Parts:
        """The clean parts of any prompts' last states."""
        prompts = PromptSet.of(prompts)
        if prompts not in self._observed:
            with self.live.running(self.model.site) as model:
                self._observed[prompts] = self.live.observe_in(model, prompts, list(self.bases))
        states, anchors = self._observed[prompts]
        return split(states[list(self.bases).index(layer)], self.bases[layer], anchors, seed)

    def provenance(self, **settings: Any) -> dict[str, Any]:
        """Where the call's result comes from."""
        return self.live.fit.provenance(self.model.provenance(), **settings)
