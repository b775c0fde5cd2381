"""An edit as ordinary TransformerLens hooks, for the model's own `generate` or forward pass."""

from typing import Any

import numpy as np

from pdsf_lens.arguments import Layers
from pdsf_lens.interventions.cohort import Cohort
from pdsf_lens.interventions.conditions import arms_of
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.engine.hook_points import PassFollower
from pdsf_lens.prompts import PromptSet


def hooks_for(
    live: FittedModel, edit: Any, prompts: PromptSet, layer: Layers, seed: int, site: str | None
) -> PassFollower:
    """Hooks that apply one edit to these prompts, anchored on a clean pass made now."""
    if edit is None or isinstance(edit, dict):
        raise TypeError("Hooks apply one edit. To compare several, use lens.generate.")
    layers = live.fit.blocks(layer)
    with live.running(site) as model:
        call = EditingCall(live, model, prompts, layers)
        arms = arms_of(edit, call.bases, [tuple(layers)], [seed])
        anchors = live.observe_in(model, prompts, layers[:1])[1]
        cohort = Cohort(call, arms, np.arange(len(prompts)), anchors)
        EditHook(cohort, arms)  # which refuses a bad edit now, and reads donors under no hook
    return PassFollower(model, call.ids, layers, lambda: EditHook(cohort, arms).callbacks)
