"""Edits as callbacks: which rows each arm owns, what the edit is shown, and how hard it pushed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens.edits.protocol import EditFunction, Run, Step, start
from pdsf_lens.experiments.conditions import Arm
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.splitting import directions_of, observe, split, subspaces
from pdsf_lens.geometry.frames import Frames
from pdsf_lens.geometry.parts import Parts
from pdsf_lens.geometry.subspaces import visible
from pdsf_lens.models.base import Model, Resid
from pdsf_lens.models.batching import Indices
from pdsf_lens.models.head import Head
from pdsf_lens.models.passes import Callbacks, Pass
from pdsf_lens.prompts import PromptSet


class Setting:
    """What all batches and arms of one call share."""

    def __init__(
        self,
        fit: Fit,
        model: Model,
        prompts: PromptSet,
        blocks: Sequence[int],
        anchor: str = "fixed",
    ) -> None:
        if anchor not in ("fixed", "follow"):
            raise ValueError(f'anchor must be "fixed" or "follow" here; got {anchor!r}.')
        self.follow = anchor == "follow"
        if self.follow and fit.anchor != "predicted":
            raise ValueError(
                'anchor="follow" follows the prediction, so fit with anchor="predicted".'
            )
        self.fit, self.model, self.prompts, self.head = fit, model, prompts, Head(model)
        stacked, like = (
            subspaces(fit, blocks),
            torch.empty(0, dtype=torch.float32, device=model.device),
        )
        self.bases = {block: stacked.at(row).to(like) for row, block in enumerate(blocks)}
        self._observed: dict[PromptSet, tuple[Tensor, Tensor]] = {}

    def _decompose(self, layer: int, seed: int, prompts: Any) -> Parts:
        prompts = PromptSet.of(prompts)
        if prompts not in self._observed:
            self._observed[prompts] = observe(self.fit, prompts, list(self.bases))
        states, anchors = self._observed[prompts]
        return split(states[list(self.bases).index(layer)], self.bases[layer], anchors, seed)

    def start(self, arm: Arm, layer: int) -> EditFunction:
        """A fresh function for this arm at this layer."""
        decompose = partial(self._decompose, layer, arm.seed)
        return start(
            arm.edit, Run(self.prompts.texts, layer, arm.seed, self.bases[layer], decompose)
        )


@dataclass(frozen=True)
class _Share:
    """An arm's unfinished rows: their places in the stream, the run and the call's prompts."""

    slots: Int[Tensor, "row"]
    ids: Int[Tensor, "row"]
    prompts: Int[Tensor, "row"]
    frames: Frames


class Intervention:
    """Applies arms to a batch. Row r is prompt r mod n under arm r // n; `None` edits nothing."""

    def __init__(
        self,
        setting: Setting,
        arms: Sequence[Arm | None],
        layers: Sequence[int],
        batch: Indices,
        anchors: Float[Tensor, "prompt d_model"],
        steps: int = 0,
    ) -> None:
        self._setting, self._batch, self._anchors, self._layers = setting, batch, anchors, layers
        self._arms = {index: arm for index, arm in enumerate(arms) if arm is not None}
        self._functions = {
            (index, layer): setting.start(arm, layer)
            for index, arm in self._arms.items()
            for layer in layers
        }
        self._shares: dict[tuple[int, int], tuple[Indices, Indices, _Share]] = {}
        self._pushes = anchors.new_zeros(len(arms) * len(batch), steps)

    @property
    def callbacks(self) -> Callbacks:
        """One callback for each edited layer."""
        return {layer: partial(self._edit, layer) for layer in self._layers}

    @property
    def whole_prompt(self) -> bool:
        """Whether any arm edits the whole prompt."""
        return any(arm.whole_prompt for arm in self._arms.values())

    def pushes(self) -> NDArray[np.float32]:
        """‖new − state‖/‖state‖ by row and step, averaged over the edited layers."""
        pushes = self._pushes.cpu().numpy() / len(self._layers)
        for row, step in np.argwhere(~np.isfinite(pushes))[:1]:
            raise self._non_finite(row, step)
        return pushes

    def _non_finite(self, row: int, step: int) -> ValueError:
        arm, prompt = divmod(row, len(self._batch))
        return ValueError(
            f"The edit {self._arms[arm].condition!r} gave a non-finite state for prompt "
            f"{self._batch[prompt]} at step {step}. Look for a division by zero or an overflow."
        )

    def _share(self, index: int, layer: int, at: Pass, step: int) -> _Share | None:
        n, rows = len(self._batch), at.rows
        slots = np.flatnonzero((rows.ids // n == index) & (rows.ends > step))
        if not len(slots):
            return None
        ids, known = rows.ids[slots], self._shares.get((index, layer))
        if known is None or not (np.array_equal(known[0], slots) and np.array_equal(known[1], ids)):
            places = np.stack([slots, ids, self._batch[ids % n]])
            place, row, prompt = torch.from_numpy(places).to(self._anchors.device)
            frames = self._frames(index, layer, self._anchors[row % n])
            known = self._shares[index, layer] = slots, ids, _Share(place, row, prompt, frames)
        return known[2]

    def _frames(self, index: int, layer: int, anchors: Float[Tensor, "row d_model"]) -> Frames:
        return Frames(self._setting.bases[layer], anchors, self._arms[index].seed)

    def _edit(self, layer: int, resid: Resid, at: Pass) -> Resid:
        if not self._arms:
            return resid
        edited, setting = resid.to(self._anchors.device, copy=True), self._setting
        for column, step in enumerate(at.steps, start=resid.shape[1] - len(at.steps)):
            for index, arm in self._arms.items():
                if (share := self._share(index, layer, at, step)) is None:
                    continue
                frames = share.frames
                if setting.follow and at.clean is not None:
                    tokens = at.clean[share.slots, step - at.steps.start]
                    frames = self._frames(
                        index, layer, directions_of(setting.fit, setting.head, tokens)
                    )
                place = Step(step, share.prompts, layer, arm.seed)
                push = self._apply(index, edited, (share.slots, column), frames, place)
                if step == 0 and arm.whole_prompt and at.prompt_mask is not None:
                    push = self._over_prompt(index, edited, at.prompt_mask, share, place, push)
                if step < self._pushes.shape[1]:
                    self._pushes[share.ids, step] += push
                elif len(broken := share.ids[~push.isfinite()]):  # no later look at the pushes
                    raise self._non_finite(int(broken[0]), step)
        return edited.to(resid.device)

    def _over_prompt(
        self, index: int, edited: Resid, mask: Tensor, share: _Share, place: Step, last: Tensor
    ) -> Float[Tensor, "row"]:
        """Edit the prompt's earlier positions, and average the push over all of them."""
        mask = mask[share.slots]
        row, column = mask.nonzero(as_tuple=True)
        if not len(row):
            return last
        frames = self._frames(index, place.layer, share.frames.anchors[row])
        place = Step(0, share.prompts[row], place.layer, place.seed)
        pushes = self._apply(index, edited, (share.slots[row], column), frames, place)
        return last.index_add(0, row, pushes) / (mask.sum(dim=1) + 1)

    def _apply(
        self, index: int, edited: Resid, where: tuple[Tensor, Any], frames: Frames, step: Step
    ) -> Float[Tensor, "row"]:
        """Write h + (new − state) in the activation's dtype, and return the size of the push."""
        old = edited[where].float()
        state = visible(old, centred=frames.subspaces.centred)
        # The edit gets a copy, so that one which works in place still shows as a change.
        new = self._functions[index, step.layer](Parts(state.clone(), frames), step)
        if not isinstance(new, Tensor) or new.shape != state.shape:
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"The edit {self._arms[index].condition!r} must return the new state, of shape "
                f"{list(state.shape)} like parts.state; got {got}."
            )
        change = new.to(state) - state
        edited[where] = (old + change).to(edited.dtype)
        seen = visible(change, centred=frames.subspaces.centred)
        return (seen.norm(dim=-1) / state.norm(dim=-1)).detach()
