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
from pdsf_lens.models.engine.passes import Callbacks, Pass
from pdsf_lens.models.taps import Resid


@dataclass(frozen=True)
class _Active:
    """The unfinished rows of some arms, arm after arm: their places in the stream and the run."""

    key: tuple[bytes, bytes]
    slots: Int[Tensor, "row"]
    ids: Int[Tensor, "row"]
    prompts: Int[Tensor, "row"]
    last: Int[Tensor, "row"]  # the position of the prompt's last token
    spans: dict[int, slice]
    bases: dict[int, AnchoredBases]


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
        self._known: dict[tuple[int, tuple[int, ...]], _Active] = {}
        self._pushes = cohort.anchors.new_zeros(len(arms) * len(self._batch), steps)

    @property
    def callbacks(self) -> Callbacks:
        """One callback for each edited layer."""
        return {layer: partial(self._edit, layer) for _, layer in self._functions}

    def pushes(self) -> NDArray[np.float32]:
        """‖new − state‖/‖state‖ by row and step, averaged over the edited layers and positions."""
        pushes = self._pushes.cpu().numpy()
        for row, step in np.argwhere(~np.isfinite(pushes))[:1].tolist():
            raise self._non_finite(row, step)
        counts, n = np.ones((len(pushes), 1), np.float32), len(self._batch)
        for index, arm in self._arms.items():
            counts[index * n : (index + 1) * n] = len(arm.layers)
        return pushes / counts

    def _non_finite(self, row: int, step: int) -> BadResult:
        arm, prompt = divmod(row, len(self._batch))
        return BadResult(
            f"The edit {self._arms[arm].condition!r} gave a non-finite state for prompt "
            f"{self._batch[prompt]} at step {step}. Look for a division by zero or an overflow."
        )

    def _active(self, arms: tuple[int, ...], layer: int, at: Pass, step: int) -> _Active | None:
        """The rows are sent to the device, and their bases made, only when they change."""
        n, rows, anchors = len(self._batch), at.rows, self._cohort.anchors
        slots = np.flatnonzero(np.isin(rows.ids // n, arms) & (rows.ends > step))
        if not len(slots):
            return None
        ids, known = rows.ids[slots], self._known.get((layer, arms))
        if known is None or known.key != (slots.tobytes(), ids.tobytes()):
            places = np.stack([slots, ids, self._batch[ids % n]])
            place, row, prompt = torch.from_numpy(places).to(anchors.device)
            found = zip(*np.unique(ids // n, return_index=True, return_counts=True), strict=True)
            spans = {int(arm): slice(first, first + count) for arm, first, count in found}
            bases, last = (
                self._bases(spans, layer, anchors[row % n]),
                self._call.lengths[prompt] - 1,
            )
            known = _Active(
                (slots.tobytes(), ids.tobytes()), place, row, prompt, last, spans, bases
            )
            self._known[layer, arms] = known
        return known

    def _bases(
        self, spans: dict[int, slice], layer: int, u: Float[Tensor, "row d_model"]
    ) -> dict[int, AnchoredBases]:
        fitted = self._call.bases[layer]
        return {i: AnchoredBases(fitted, u[span], self._arms[i].seed) for i, span in spans.items()}

    def _edit(self, layer: int, resid: Resid, at: Pass) -> Resid:
        edited = resid.to(self._cohort.anchors.device, copy=True)
        here = [index for index, arm in self._arms.items() if layer in arm.layers]
        later = tuple(i for i in here if not isinstance(self._arms[i].edit, AtPositions))
        for column, step in enumerate(at.steps, start=resid.shape[1] - len(at.steps)):
            placed = [index for index in here if index in self._places and step == 0]
            for index in placed:
                if own := self._active((index,), layer, at, step):
                    self._note(own, step, self._in_prompt(index, layer, edited, column, own))
            if own := self._active(tuple(i for i in later if i not in placed), layer, at, step):
                self._note(own, step, self._at_step(layer, edited, column, own, at, step))
        return edited.to(resid.device)

    def _note(self, own: _Active, step: int, push: Float[Tensor, "row"]) -> None:
        if step < self._pushes.shape[1]:
            self._pushes[:, step].index_add_(0, own.ids, push)
        elif len(broken := own.ids[~push.isfinite()]):  # no later look at the pushes
            raise self._non_finite(int(broken[0]), step)

    def _at_step(
        self, layer: int, edited: Resid, column: int, own: _Active, at: Pass, step: int
    ) -> Float[Tensor, "row"]:
        call, bases, where = self._call, own.bases, (own.slots, step - at.steps.start)
        if call.follow and at.clean is not None:
            anchors = directions_of(call.live.fit, call.model, at.clean[where])
            bases = self._bases(own.spans, layer, anchors)
        tokens = None if at.tokens is None else at.tokens.to(own.slots.device)[where]
        positions, tasks = own.last + step, []
        for index, span in own.spans.items():
            seed, read = self._arms[index].seed, None if tokens is None else tokens[span]
            place = Step(step, own.prompts[span], layer, seed, positions[span], read)
            tasks.append((index, span, bases[index], place))
        return self._apply(edited, (own.slots, column), tasks)

    def _in_prompt(
        self, index: int, layer: int, edited: Resid, last: int, own: _Active
    ) -> Float[Tensor, "row"]:
        """Edit the covered positions of the prompts, which end in the column `last`."""
        places, pushes = self._places[index], edited.new_zeros(len(own.ids), dtype=torch.float32)
        if not len(places.members):
            return pushes
        rows, offsets = torch.from_numpy(np.stack([places.members, places.offsets])).to(own.slots)
        seed, every = self._arms[index].seed, slice(None)
        bases = self._bases({index: every}, layer, places.anchors)[index]
        step = Step(0, own.prompts[rows], layer, seed, own.last[rows] + offsets, places.tokens)
        found = self._apply(
            edited, (own.slots[rows], last + offsets), [(index, every, bases, step)]
        )
        return pushes.scatter_reduce(0, rows, found, "mean", include_self=False)

    def _apply(
        self,
        edited: Resid,
        where: tuple[Tensor, Any],
        tasks: list[tuple[int, slice, AnchoredBases, Step]],
    ) -> Float[Tensor, "row"]:
        """Write h + (new − state) in the activation's dtype, and return the size of the push."""
        old, visible = edited[where].float(), self._call.live.fit.method.visible
        state, new = visible(old), []
        for index, span, bases, step in tasks:
            try:
                parts = Parts(state[span], bases, copy=False)  # a user's edit gets its own copy
                new.append(self._functions[index, step.layer](parts, step))
            except BadResult as error:
                name = self._arms[index].condition
                raise BadResult(f"In the condition {name!r}, {error}") from None
        change = torch.cat(new) - state
        edited[where] = (old + change).to(edited.dtype)
        return (visible(change).norm(dim=-1) / state.norm(dim=-1)).detach()
