"""The hook that applies edits to the residual stream.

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
from pdsf_lens.edits.in_prompt import AtPositions, InPrompt
from pdsf_lens.edits.protocol import BadResult, Step
from pdsf_lens.interventions.cohort import Cohort
from pdsf_lens.interventions.conditions import Arm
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
    last: Int[Tensor, "row"]  # the position of the prompt's last token
    bases: AnchoredBases


class EditHook:
    """Applies arms to a batch. Row r is prompt r mod n under arm r // n; `None` edits nothing."""

    def __init__(self, cohort: Cohort, arms: Sequence[Arm | None], steps: int = 0) -> None:
        self._cohort, self._call, self._batch = cohort, cohort.call, cohort.prompts
        self._arms = {index: arm for index, arm in enumerate(arms) if arm is not None}
        self._functions = {
            (index, layer): cohort.start(arm, layer)
            for index, arm in self._arms.items()
            for layer in arm.layers
        }
        self._places = {
            index: cohort.places(arm.edit)
            for index, arm in self._arms.items()
            if isinstance(arm.edit, InPrompt)
        }
        self._known: dict[tuple[int, int], tuple[Indices, Indices, _ArmRows]] = {}
        self._pushes = cohort.anchors.new_zeros(len(arms) * len(self._batch), steps)

    @property
    def callbacks(self) -> Callbacks:
        """One callback for each edited layer."""
        return {layer: partial(self._edit, layer) for _, layer in self._functions}

    def pushes(self) -> NDArray[np.float32]:
        """‖new − state‖/‖state‖ by row and step, averaged over the edited layers and positions."""
        pushes = self._pushes.cpu().numpy()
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
            place, row, prompt = torch.from_numpy(places).to(self._cohort.anchors.device)
            bases = self._bases(index, layer, self._cohort.anchors[row % n])
            own = _ArmRows(place, row, prompt, self._call.lengths[prompt] - 1, bases)
            known = self._known[index, layer] = slots, ids, own
        return known[2]

    def _bases(self, index: int, layer: int, u: Float[Tensor, "row d_model"]) -> AnchoredBases:
        return AnchoredBases(self._call.bases[layer], u, self._arms[index].seed)

    def _edit(self, layer: int, resid: Resid, at: Pass) -> Resid:
        edited = resid.to(self._cohort.anchors.device, copy=True)
        for column, step in enumerate(at.steps, start=resid.shape[1] - len(at.steps)):
            for index, arm in self._arms.items():
                over = step > 0 and isinstance(arm.edit, AtPositions)
                if (
                    over
                    or layer not in arm.layers
                    or not (own := self._rows_of(index, layer, at, step))
                ):
                    continue
                if step == 0 and index in self._places:
                    push = self._in_prompt(index, layer, edited, column, own)
                else:
                    bases, place = self._at_step(index, layer, at, step, own)
                    push = self._apply(index, edited, (own.slots, column), bases, place)
                if step < self._pushes.shape[1]:
                    self._pushes[own.ids, step] += push / len(arm.layers)
                elif len(broken := own.ids[~push.isfinite()]):  # no later look at the pushes
                    raise self._non_finite(int(broken[0]), step)
        return edited.to(resid.device)

    def _at_step(
        self, index: int, layer: int, at: Pass, step: int, own: _ArmRows
    ) -> tuple[AnchoredBases, Step]:
        call, bases, where = self._call, own.bases, (own.slots, step - at.steps.start)
        if call.follow and at.clean is not None:
            anchors = directions_of(call.live.fit, call.model, at.clean[where])
            bases = self._bases(index, layer, anchors)
        tokens = None if at.tokens is None else at.tokens.to(own.slots.device)[where]
        return bases, Step(
            step, own.prompts, layer, self._arms[index].seed, own.last + step, tokens
        )

    def _in_prompt(
        self, index: int, layer: int, edited: Resid, last: int, own: _ArmRows
    ) -> Float[Tensor, "row"]:
        """Edit the covered positions of the prompts, which end in the column `last`."""
        places, pushes = self._places[index], edited.new_zeros(len(own.ids), dtype=torch.float32)
        if not len(places.members):
            return pushes
        rows, offsets = torch.from_numpy(np.stack([places.members, places.offsets])).to(own.slots)
        seed, bases = self._arms[index].seed, self._bases(index, layer, places.anchors)
        step = Step(0, own.prompts[rows], layer, seed, own.last[rows] + offsets, places.tokens)
        found = self._apply(index, edited, (own.slots[rows], last + offsets), bases, step)
        return pushes.scatter_reduce(0, rows, found, "mean", include_self=False)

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
