"""Prompts that are edited together: their anchors at each position, and their donors' states."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors
from pdsf_lens.edits.in_prompt import AtPositions, InPrompt
from pdsf_lens.edits.protocol import EditFunction, Run, Step, start
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.sampling import chooser
from pdsf_lens.live.anchoring import anchors_of
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.baseline import Baseline, clean_run
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.streams import Batch, each_batch, in_prompt_order
from pdsf_lens.models.handle import running
from pdsf_lens.models.tokenizing import Ids
from pdsf_lens.positions import from_the_end
from pdsf_lens.prompts import PromptSet

Timelines = dict[int, Float[Tensor, "prompt time d_model"]]
"""States by layer: first at the prompt positions within reach, and then at each step."""


@dataclass(frozen=True)
class Places:
    """Prompt positions that an edit covers: whose they are in the cohort, and what is there."""

    members: Indices
    offsets: Indices
    tokens: Int[Tensor, "place"]
    anchors: Float[Tensor, "place d_model"]


class Cohort:
    """Some of a call's `prompts` under some arms, with their `baseline` if that has been run."""

    def __init__(
        self,
        call: EditingCall,
        arms: Sequence[Arm],
        prompts: Indices,
        anchors: Anchors,
        baseline: Baseline | None = None,
    ) -> None:
        self.call, self.prompts, self.anchors, self._arms = call, prompts, anchors, arms
        self.reach, self._baseline = call.reach(arms, prompts), baseline
        self._members = tuple(prompts.tolist())
        self._runs: dict[tuple[PromptSet, int], Timelines] = {}
        self._places: dict[InPrompt, Places] = {}

    def start(self, arm: Arm, layer: int) -> EditFunction:
        """A fresh function for this arm at this layer."""
        call = self.call
        sources = partial(call.decompose, layer, arm.seed), partial(self._follow, arm, layer)
        sizes: Any = call.lengths, call.model.n_layers, self._members
        return start(
            arm.edit, Run(call.prompts.texts, layer, arm.seed, call.bases[layer], *sources, *sizes)
        )

    def places(self, edit: InPrompt) -> Places:
        """Where the edit acts in the prompts."""
        if edit not in self._places:
            members, offsets = self._covered(edit)
            ids = [
                self.call.ids[p][o - 1] for p, o in zip(self.prompts[members], offsets, strict=True)
            ]
            own = edit.anchor != "last"
            anchors = self._own_anchors[members, offsets - 1] if own else self.anchors[members]
            tokens = torch.tensor(ids, dtype=torch.long, device=anchors.device)
            self._places[edit] = Places(members, offsets, tokens, anchors)
        return self._places[edit]

    def _covered(self, edit: InPrompt) -> tuple[Indices, Indices]:
        offsets = [self.call.offsets(edit)[p] for p in self.prompts]
        return np.repeat(np.arange(len(offsets)), list(map(len, offsets))), np.concatenate(offsets)

    @cached_property
    def _own_anchors(self) -> Float[Tensor, "prompt pos d_model"]:
        """Each position's anchor as the fit would choose it, where some arm needs that."""
        call, needed = self.call, np.zeros((len(self.prompts), self.reach + 1), bool)
        for edit in {arm.edit for arm in self._arms if isinstance(arm.edit, InPrompt)}:
            members, offsets = self._covered(edit)
            needed[members, offsets - 1] |= edit.anchor != "last"
        anchors = self.anchors[:, None].repeat(1, self.reach + 1, 1)
        members, columns = torch.from_numpy(needed[:, :-1]).nonzero().T
        if len(members):
            final = self._clean(call.prompts[self.prompts], 0, 1)[call.model.top][members, columns]
            texts = [call.prompts.texts[p] for p in self.prompts[members.numpy()]]
            anchors[members, columns] = anchors_of(call.live.fit, call.model, final, texts)
        return anchors

    def _follow(self, arm: Arm, layer: int, donors: Any) -> Callable[[Step], Tensor]:
        """What gives the donors' clean states at a step's place."""
        call, donors = self.call, self._checked(arm, PromptSet.of(donors))
        seed, members = arm.seed * bool(call.temperature), torch.zeros_like(call.lengths)
        members[self.prompts] = torch.arange(len(self.prompts)).to(members)
        held = self._clean(donors, seed, 1 if isinstance(arm.edit, AtPositions) else call.steps)

        def states(step: Step) -> Float[Tensor, "batch d_model"]:
            nonlocal held
            if self.reach + step.index >= held[layer].shape[1]:  # hooks are not told how far to go
                held = self._further(donors, step.index)
            time = self.reach + 1 + step.position - call.lengths[step.prompts]
            return call.bases[layer].method.visible(held[layer][members[step.prompts], time])

        return states

    def _checked(self, arm: Arm, donors: PromptSet) -> PromptSet:
        """The cohort's donors, if each has the positions that the arm covers."""
        call, edit = self.call, arm.edit
        if len(donors) not in (1, len(call.prompts)):
            raise Refusal(
                f"Give one donor for all prompts, or one for each of {len(call.prompts)}; got "
                f"{len(donors)}."
            )
        ids, numbers = call.donor_ids(donors), self.prompts % len(donors)
        for p, d in zip(self.prompts, numbers, strict=True) if isinstance(edit, InPrompt) else ():
            assert isinstance(edit, InPrompt)
            own, theirs = len(call.ids[p]), len(ids[d])
            within = from_the_end(edit.covered) and (-call.offsets(edit)[p] < theirs).all()
            if own != theirs and not within:
                raise Refusal(
                    f"Prompt {p} has {own} tokens and its donor has {theirs}, so their positions "
                    "do not match. Use donors of the same length, or AtPositions with positions "
                    f"counted from the end, from -{min(own, theirs)} to -1."
                )
        return donors[numbers]

    def _further(self, donors: PromptSet, step: int) -> Timelines:
        """The donors' runs to twice this step, without the hooks that have been added since."""
        call = self.call
        room = min(call.model.room(len(ids)) for ids in call.donor_ids(donors))
        with call.live.running(call.model.site) as now:
            model = running(now if call.model.hooks or call.model.spliced else now.unhooked())
            return self._clean(donors, 0, max(step + 1, min(2 * step + 8, room)), model)

    def _clean(
        self,
        prompts: PromptSet,
        seed: int,
        steps: int | Sequence[Ids],
        other: AbstractContextManager[Model] | None = None,
    ) -> Timelines:
        """The clean run of one prompt for each of the cohort's, which goes on as the call's do."""
        call, key = self.call, (prompts, seed)
        if self._baseline is not None and prompts == call.prompts[self.prompts]:
            return _timelines(self._baseline, self._baseline.decoded.tokens.shape[1])
        own = [steps[p] for p in self.prompts] if isinstance(steps, Sequence) else steps
        count = max(map(len, own)) if isinstance(own, Sequence) else own
        if key in self._runs and self._runs[key][call.model.top].shape[1] >= self.reach + count:
            return self._runs[key]

        def work(batch: Batch) -> tuple[Tensor, ...]:
            choose = chooser(prompts.texts, batch, own, call.temperature, seed)
            run = clean_run(batch, call.bases, own, reread=self.reach, choose=choose)
            return tuple(map(_timelines(run, count).__getitem__, layers))

        layers = list({*call.bases, call.model.top})
        with other or running(call.model) as model:
            ids = call.live.encode(model, prompts, own, "Donor")
            found = in_prompt_order(each_batch(model, ids, own, work, "Running donors"))
        self._runs[key] = dict(zip(layers, found, strict=True))
        return self._runs[key]


def _timelines(run: Baseline, steps: int) -> Timelines:
    """A run's states up to this many steps, with NaN after each row's end."""
    live = run.decoded.live()[..., None]
    return {
        layer: F.pad(
            torch.cat([run.earlier[layer], torch.where(live, states, torch.nan)], dim=1),
            (0, 0, 0, steps - states.shape[1]),
            value=torch.nan,
        )
        for layer, states in run.states.items()
    }
