"""The parts before and after an edit, as numbers by step."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.results.result import tidy

Recorded = Mapping[str, Mapping[str, Float[Tensor, "layer prompt step d_model"]]]
"""By condition, and then by bin or `"state"`."""
LENGTHS = {
    "change": "‖change of the part‖ / ‖state‖",
    "before": "‖part before the edit‖ / ‖state‖",
    "after": "‖part after the edit‖ / ‖state‖",
}


def lengths(before: Recorded, after: Recorded, layers: Sequence[int]) -> pd.DataFrame:
    """The lengths of each part and of its change, relative to the state's before the edit."""
    frames = []
    for condition, old in before.items():
        new, state = after[condition], old["state"].norm(dim=-1)
        axes = {"layer": layers, "prompt": range(state.shape[1]), "step": range(state.shape[2])}
        for bin in (bin for bin in old if bin != "state"):
            change, *sizes = (
                v.norm(dim=-1) / state for v in (new[bin] - old[bin], old[bin], new[bin])
            )
            frame = tidy(change, **axes).rename(columns={"value": "change"})
            frame["before"], frame["after"] = torch.stack(sizes).flatten(1).double().numpy()
            frames.append(frame.dropna().assign(condition=condition, bin=bin))
    return pd.concat(frames, ignore_index=True)
