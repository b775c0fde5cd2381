"""Decoding the baseline and every arm in one loop, which `generate` and `track` both do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors, Parts, split
from pdsf_lens.interventions.cohort import Cohort
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.sampling import chooser
from pdsf_lens.live.anchoring import directions_of
from pdsf_lens.models.engine.decode import decode
from pdsf_lens.models.engine.passes import Recorder
from pdsf_lens.models.engine.streams import Batch, in_prompt_order


@dataclass(frozen=True)
class DecodedArms:
    """Each prompt's baseline and then each arm. States are by recorded block."""

    call: EditingCall
    seed: int
    anchors: Anchors
    tokens: Int[Tensor, "prompt arm step"]
    live: Bool[Tensor, "prompt arm step"]
    pushes: Float[Tensor, "prompt arm step"]
    foreseen: Int[Tensor, "prompt arm step"]
    before: dict[int, Float[Tensor, "prompt arm step d_model"]]
    after: dict[int, Float[Tensor, "prompt arm step d_model"]]

    def anchors_by_step(self, arm: int) -> Float[Tensor, "prompt #step d_model"]:
        """The anchors that this arm's edit was given."""
        if not self.call.follow:
            return rearrange(self.anchors, "prompt d_model -> prompt 1 d_model")
        return directions_of(self.call.live.fit, self.call.model, self.foreseen[:, arm])

    def parts(self, states: dict[int, Tensor], arm: int, block: int) -> Parts:
        """The parts of the states `before` or `after`, each `[prompt, step, d_model]`."""
        bases = self.call.bases[block]
        return split(states[block][:, arm], bases, self.anchors_by_step(arm), self.seed)


def decode_arms(
    call: EditingCall,
    arms: Sequence[Arm],
    seed: int,
    title: str,
    before: Sequence[int] = (),
    after: Sequence[int] = (),
) -> DecodedArms:
    """Generate, and keep the states at some blocks `before` and `after` the edits."""
    copies, steps = len(arms) + 1, call.steps
    assert not isinstance(steps, Sequence)

    def work(batch: Batch, anchors: Anchors) -> tuple[Tensor, ...]:
        cohort, rows = Cohort(call, arms, batch.prompts, anchors), copies * len(batch)
        hook = EditHook(cohort, [None, *arms], steps)
        first, second = (Recorder(call.model, blocks, rows, steps) for blocks in (before, after))
        callbacks = second.after(first.before(hook.callbacks))
        choose = chooser(call.prompts.texts, batch, steps, call.temperature, seed)
        decoded = decode(
            batch, copies, steps, callbacks, choose=choose, reread=cohort.reach, foresee=call.follow
        )
        found = [decoded.tokens, decoded.live(), torch.from_numpy(hook.pushes())]
        found += [decoded.tokens if decoded.foreseen is None else decoded.foreseen]
        found += [*first.states.values(), *second.states.values()]
        return anchors, *(rearrange(f, "(arm n) ... -> n arm ...", arm=copies) for f in found)

    batches = call.each_batch(work, title, copies * (1 + call.follow))
    anchors, tokens, live, pushes, foreseen, *states = in_prompt_order(batches)
    kept = (
        dict(zip(before, states, strict=False)),
        dict(zip(after, states[len(before) :], strict=True)),
    )
    return DecodedArms(call, seed, anchors, tokens, live, pushes, foreseen, *kept)
