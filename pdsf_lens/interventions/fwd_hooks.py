"""An edit as ordinary TransformerLens hooks, for the model's own `generate` or forward pass."""

from typing import Any

import numpy as np

from pdsf_lens.arguments import Layers
from pdsf_lens.interventions.conditions import arms_of
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.engine.hook_points import PassFollower
from pdsf_lens.prompts import PromptSet


def hooks_for(
    live: FittedModel, edit: Any, prompts: PromptSet, layer: Layers, seed: int
) -> PassFollower:
    """Hooks that apply one edit to these prompts, anchored on a clean pass made now."""
    if edit is None or isinstance(edit, dict):
        raise TypeError("Hooks apply one edit. To compare several, use lens.generate.")
    layers, arms = live.fit.blocks(layer), arms_of(edit, [], [seed])
    with live.running() as model:
        call = EditingCall(live, model, prompts, layers)
        anchors = live.observe_in(model, prompts, layers[:1])[1]

    def begin() -> Any:
        return EditHook(call, arms, layers, np.arange(len(prompts)), anchors).callbacks

    begin()  # so that a bad edit is refused here, and donors are read while no hook is attached
    return PassFollower(model, live.encode(model, prompts), layers, begin)
