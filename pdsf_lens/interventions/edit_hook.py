"""The hook that applies edits to `resid_post`.

At each step it hands every edit the `Parts` of the rows that it owns, takes back a new state, and
writes h + (new − state) into the residual stream. It also keeps the size of each push.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import AnchoredBases, Parts
from pdsf_lens.edits.protocol import BadResult, Step
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.anchoring import directions_of
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.passes import Callbacks, Pass
from pdsf_lens.models.taps import Resid


@dataclass(frozen=True)
class _ArmRows:
    """An arm's unfinished rows: their places in the stream, the run and the call's prompts."""

    slots: Int[Tensor, "row"]
    ids: Int[Tensor, "row"]
    prompts: Int[Tensor, "row"]
    bases: AnchoredBases


class EditHook:
    """Applies arms to a batch. Row r is prompt r mod n under arm r // n; `None` edits nothing."""

    def __init__(
        self,
        call: EditingCall,
        arms: Sequence[Arm | None],
        layers: Sequence[int],
        batch: Indices,
        anchors: Float[Tensor, "prompt d_model"],
        steps: int = 0,
    ) -> None:
        self._call, self._batch, self._anchors, self._layers = call, batch, anchors, layers
        self._arms = {index: arm for index, arm in enumerate(arms) if arm is not None}
        self._functions = {
            (index, layer): call.start(arm, layer)
            for index, arm in self._arms.items()
            for layer in layers
        }
        self._known: dict[tuple[int, int], tuple[Indices, Indices, _ArmRows]] = {}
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

    def _non_finite(self, row: int, step: int) -> BadResult:
        arm, prompt = divmod(row, len(self._batch))
        return BadResult(
            f"The edit {self._arms[arm].condition!r} gave a non-finite state for prompt "
            f"{self._batch[prompt]} at step {step}. Look for a division by zero or an overflow."
        )

    def _rows_of(self, index: int, layer: int, at: Pass, step: int) -> _ArmRows | None:
        n, rows = len(self._batch), at.rows
        slots = np.flatnonzero((rows.ids // n == index) & (rows.ends > step))
        if not len(slots):
            return None
        ids, known = rows.ids[slots], self._known.get((index, layer))
        if known is None or not (np.array_equal(known[0], slots) and np.array_equal(known[1], ids)):
            places = np.stack([slots, ids, self._batch[ids % n]])
            place, row, prompt = torch.from_numpy(places).to(self._anchors.device)
            bases = self._bases(index, layer, self._anchors[row % n])
            known = self._known[index, layer] = slots, ids, _ArmRows(place, row, prompt, bases)
        return known[2]

    def _bases(self, index: int, layer: int, u: Float[Tensor, "row d_model"]) -> AnchoredBases:
        return AnchoredBases(self._call.bases[layer], u, self._arms[index].seed)

    def _edit(self, layer: int, resid: Resid, at: Pass) -> Resid:
        if not self._arms:
            return resid
        edited, call = resid.to(self._anchors.device, copy=True), self._call
        for column, step in enumerate(at.steps, start=resid.shape[1] - len(at.steps)):
            for index, arm in self._arms.items():
                if (own := self._rows_of(index, layer, at, step)) is None:
                    continue
                bases = own.bases
                if call.follow and at.clean is not None:
                    tokens = at.clean[own.slots, step - at.steps.start]
                    anchors = directions_of(call.live.fit, call.model, tokens)
                    bases = self._bases(index, layer, anchors)
                place = Step(step, own.prompts, layer, arm.seed)
                push = self._apply(index, edited, (own.slots, column), bases, place)
                if step == 0 and arm.whole_prompt and at.prompt_mask is not None:
                    push = self._over_prompt(index, edited, at.prompt_mask, own, place, push)
                if step < self._pushes.shape[1]:
                    self._pushes[own.ids, step] += push
                elif len(broken := own.ids[~push.isfinite()]):  # no later look at the pushes
                    raise self._non_finite(int(broken[0]), step)
        return edited.to(resid.device)

    def _over_prompt(
        self, index: int, edited: Resid, mask: Tensor, own: _ArmRows, place: Step, last: Tensor
    ) -> Float[Tensor, "row"]:
        """Edit the prompt's earlier positions, and average the push over all of them."""
        mask = mask[own.slots]
        row, column = mask.nonzero(as_tuple=True)
        if not len(row):
            return last
        bases = self._bases(index, place.layer, own.bases.u[row])
        place = Step(0, own.prompts[row], place.layer, place.seed)
        pushes = self._apply(index, edited, (own.slots[row], column), bases, place)
        return last.index_add(0, row, pushes) / (mask.sum(dim=1) + 1)

    def _apply(
        self, index: int, edited: Resid, where: tuple[Tensor, Any], bases: AnchoredBases, step: Step
    ) -> Float[Tensor, "row"]:
        """Write h + (new − state) in the activation's dtype, and return the size of the push."""
        old, visible = edited[where].float(), bases.subspaces.method.visible
        state = visible(old)
        try:
            change = self._functions[index, step.layer](Parts(state, bases), step) - state
        except BadResult as error:
            raise BadResult(f"In the condition {self._arms[index].condition!r}, {error}") from None
        edited[where] = (old + change).to(edited.dtype)
        return (visible(change).norm(dim=-1) / state.norm(dim=-1)).detach()
