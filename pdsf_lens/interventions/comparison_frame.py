"""The frame in which every call compares its edits with the baseline."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.replay import NEVER


def comparison_frame(
    arms: Sequence[Arm],
    prompts: Indices,
    first: Indices,
    lengths: Indices,
    pushes: NDArray[np.float32],
) -> pd.DataFrame:
    """A row per arm and prompt, from first divergences and the baselines' lengths.

    `in_order` finishes it. The push is the mean over the steps that were compared and that the edit
    moved.
    """
    observed = np.minimum(first, np.tile(lengths, len(arms)) - 1) + 1
    counted = (np.arange(pushes.shape[1]) < observed[:, None]) & (pushes > 0)

    def by_arm(name: str, dtype: Any = object) -> NDArray[Any]:
        return np.repeat(np.array([getattr(arm, name) for arm in arms], dtype), len(prompts))

    frame = pd.DataFrame(
        {
            "arm": by_arm("number", np.int64),
            "prompt": np.tile(prompts, len(arms)),
            "condition": by_arm("condition"),
            "layer": by_arm("layer"),
            "seed": by_arm("seed", np.int64),
            "first_divergence": pd.arrays.IntegerArray(first.copy(), first == NEVER),
            "steps_observed": observed,
            "push": (pushes * counted).sum(axis=1, dtype=float) / counted.sum(axis=1).clip(1),
        }
    )
    dosed = any(arm.dose is not None for arm in arms)
    return frame.assign(dose=by_arm("dose", float)) if dosed else frame


def in_order(frames: Iterable[pd.DataFrame]) -> tuple[pd.DataFrame, Indices]:
    """The frames as one, by arm and then by prompt, with the place that each row had."""
    frame = pd.concat(frames, ignore_index=True)
    together = any(isinstance(layer, str) for layer in frame["layer"].unique())
    frame["layer"] = frame["layer"].astype(str if together else np.int64)
    order = np.lexsort((frame["prompt"], frame.pop("arm")))
    return frame.iloc[order].reset_index(drop=True), order
