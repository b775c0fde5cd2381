"""A fit with its model, which supplies new prompts' states and anchors, and F-dynamic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import whole_number
from pdsf_lens.decomposition.dynamic import dynamic_basis
from pdsf_lens.decomposition.fit_and_split import Anchors, States, split
from pdsf_lens.decomposition.pca import stack_padded
from pdsf_lens.decomposition.subspaces import Subspaces
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.live.anchoring import anchors_of
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture
from pdsf_lens.models.engine.batching import Indices, row_limit
from pdsf_lens.models.engine.decode import decode
from pdsf_lens.models.engine.passes import Recorder
from pdsf_lens.models.engine.streams import Batch, BatchReader
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.tokenizing import Encoding, Ids
from pdsf_lens.prompts import Prompts, PromptSet

# The paper's length of generation, and enough prompts for 16,000 steps against a rank of 64.
DYNAMIC_STEPS = 64
DYNAMIC_PROMPTS = 256
T = TypeVar("T")


@dataclass(eq=False)
class FittedModel:
    """What a lens holds. Fitting F-dynamic puts a new `fit` in the place of the old."""

    fit: Fit
    module: Any = None

    def model(self) -> Model:
        """The model's adapter, to read its tokenizer and its head."""
        if self.module is None:
            raise Refusal(
                "This lens has no model, and this call runs one. Use Lens.load(path, model) or "
                "fit(model, residuals)."
            )
        return wrap(self.module)

    def running(self) -> AbstractContextManager[Model]:
        """The model, ready for passes."""
        return running(self.model())

    def encode(self, model: Model, prompts: PromptSet, steps: int = 1) -> list[Ids]:
        """Tokenize as the fit did, leaving room for `steps` new tokens."""
        source, steps = self.fit.residuals.source, whole_number("max_new_tokens", steps)
        encoding = Encoding.choose(model, source.get("chat", False), source.get("prepend_bos"))
        return encoding.encode(model, prompts, new_tokens=steps)

    def observe(self, prompts: Prompts | None, blocks: Sequence[int]) -> tuple[States, Anchors]:
        """Clean states and anchors: of the fitted prompts if `prompts` is None."""
        if prompts is None:
            return self.fit.residuals.states[self.fit.rows(blocks)], self.fit.directions
        prompts = PromptSet.of(prompts)
        with self.running() as model:
            states, final = capture(model, self.encode(model, prompts), blocks)
            return states, anchors_of(self.fit, model, final, prompts.texts)

    def each_batch(
        self,
        model: Model,
        prompts: PromptSet,
        work: Callable[[Batch, Anchors], T],
        title: str,
        *,
        steps: int,
        copies: int = 1,
    ) -> Iterator[tuple[Indices, T]]:
        """Run `work` on anchored batches that leave room for `copies` rows of each prompt."""

        def anchored(batch: Batch) -> T:
            texts = [prompts.texts[i] for i in batch.prompts]
            return work(batch, anchors_of(self.fit, model, batch.final, texts))

        reader = BatchReader(model, self.encode(model, prompts, steps))
        return reader.each(anchored, lambda n: row_limit(model, n + steps) // copies, title)

    def subspaces(self, blocks: Sequence[int]) -> Subspaces:
        """These blocks' bases. Asking for F-dynamic fits it where it is missing."""

        @cache
        def dynamic() -> Float[Tensor, "layer d_model rank"]:
            if missing := [block for block in blocks if block not in self.fit.dynamic]:
                self.fit_dynamic(missing, None, None)
            return stack_padded([self.fit.dynamic[block][None] for block in blocks])

        return replace(self.fit.subspaces(blocks), dynamic=dynamic)

    def fit_dynamic(self, blocks: Sequence[int], given: Prompts | None, steps: int | None) -> None:
        """Fit F-dynamic at these blocks on clean generation, by default from the fitted prompts."""
        with self.running() as model:
            prompts = self._some_fitted_prompts() if given is None else PromptSet.of(given)
            if steps is None:
                room = model.cfg.n_ctx - max(map(len, self.encode(model, prompts))) + 1
                steps = min(DYNAMIC_STEPS, room) if model.cfg.n_ctx > 0 else DYNAMIC_STEPS

            def record(batch: Batch, anchors: Anchors) -> tuple[Tensor, ...]:
                recorder = Recorder(model, blocks, len(batch), steps)
                decoded = decode(batch, 1, steps, recorder.after({}))
                return anchors, decoded.live(), *recorder.states.values()

            batches = self.each_batch(model, prompts, record, "Fitting F-dynamic", steps=steps)
            anchors, live, *states = in_prompt_order(batches)
        bases, anchors = dict(self.fit.dynamic), rearrange(anchors, "prompt d -> prompt 1 d")
        for block, recorded in zip(blocks, states, strict=True):
            fitted = self.fit.subspaces([block]).at(0)
            bases[block] = dynamic_basis(split(recorded, fitted, anchors).F, live, fitted)
        how = {block: {"prompts": len(prompts), "max_new_tokens": steps} for block in blocks}
        self.fit = replace(self.fit, dynamic=bases, dynamic_fits={**self.fit.dynamic_fits, **how})

    def _some_fitted_prompts(self) -> PromptSet:
        if (fitted := self.fit.residuals.prompts) is None:
            raise Refusal("These residuals came without prompts: call lens.fit_dynamic(prompts).")
        return fitted[:: -(-len(fitted) // DYNAMIC_PROMPTS)]


def in_prompt_order(batches: Iterator[tuple[Indices, tuple[Tensor, ...]]]) -> list[Tensor]:
    """Join the tensors that each batch gave, with their rows in the order of the call's prompts."""
    indices, found = zip(*batches, strict=True)
    order = np.argsort(np.concatenate(indices))
    return [torch.cat(pieces)[order] for pieces in zip(*found, strict=True)]
