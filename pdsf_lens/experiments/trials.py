"""What generation, replay and tracking have in common: batches, sampling and their frame."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens.experiments.conditions import Arm
from pdsf_lens.experiments.intervention import Setting
from pdsf_lens.experiments.splitting import anchors_of
from pdsf_lens.geometry.draws import generator
from pdsf_lens.models.batching import Indices, in_batches, plan, row_limit
from pdsf_lens.models.passes import Chooser, greedy
from pdsf_lens.models.replay import NEVER
from pdsf_lens.models.streams import Context, Reader
from pdsf_lens.progress import progress

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Some of a call's prompts, read and anchored. `advance` moves the progress bar by a share."""

    prompts: Indices
    texts: Sequence[str]
    context: Context
    anchors: Float[Tensor, "prompt d_model"]
    advance: Callable[[float], object]

    def chooser(self, temperature: float, seed: int) -> Chooser:
        """Greedy at temperature 0; otherwise Gumbel-max, with one draw per prompt and step.

        All conditions of a prompt get the same noise, so they part only where an edit parts them.
        """
        if not (math.isfinite(temperature) and temperature >= 0):
            raise ValueError(
                f"temperature is 0 for greedy decoding, or above; got {temperature!r}."
            )

        def sample(logits: Tensor, prompts: Indices, steps: Indices) -> Tensor:
            pairs, inverse = np.unique(np.stack([prompts, steps]), axis=1, return_inverse=True)
            streams = [generator(seed, "sampling", self.texts[p], int(t)) for p, t in pairs.T]
            waits = np.stack(
                [s.standard_exponential(logits.shape[-1], np.float32) for s in streams]
            )
            noise = torch.from_numpy(waits).to(logits).clamp_min(1e-30).log()
            return (logits / temperature - noise[inverse.ravel()]).argmax(dim=-1)

        return sample if temperature > 0 else greedy


def each_batch(
    setting: Setting, steps: int, copies: int, title: str, work: Callable[[Batch], T]
) -> Iterator[tuple[Indices, T]]:
    """Run `work` on batches that leave room for `copies` rows of each prompt."""
    fit, model, prompts = setting.fit, setting.model, setting.prompts
    ids = fit.encode(model, prompts, steps)
    reader = Reader(model, ids)
    batches = plan([len(row) for row in ids], lambda n: row_limit(model, n + steps) // copies)

    def prepared(indices: Indices) -> T:
        context, texts = reader.read(indices), [prompts.texts[i] for i in indices]
        anchors = anchors_of(fit, setting.head, context.final, texts)

        def advance(share: float) -> None:
            bar.update(min(share * len(indices), len(ids) - bar.n))

        return work(Batch(indices, texts, context, anchors, advance))

    with progress(len(ids), title, "prompt") as bar:
        done = 0
        for indices, result in in_batches(batches, prepared):
            done += len(indices)
            bar.update(done - bar.n)
            yield indices, result


def layer_label(layers: Sequence[int]) -> int | str:
    """A block, or blocks edited together as in `"3+7"`."""
    return layers[0] if len(layers) == 1 else "+".join(map(str, layers))


def comparison_frame(
    arms: Sequence[Arm],
    layers: Sequence[int],
    prompts: Indices,
    first: Indices,
    lengths: Indices,
    pushes: NDArray[np.float32],
) -> pd.DataFrame:
    """A row per arm and prompt, from first divergences and the baselines' lengths.

    The push is the mean over the steps that were compared and that the edit moved.
    """
    observed = np.minimum(first, np.tile(lengths, len(arms)) - 1) + 1
    counted = (np.arange(pushes.shape[1]) < observed[:, None]) & (pushes > 0)

    def by_arm(name: str, dtype: Any = object) -> NDArray[Any]:
        return np.repeat(np.array([getattr(arm, name) for arm in arms], dtype), len(prompts))

    frame = pd.DataFrame(
        {
            "prompt": np.tile(prompts, len(arms)),
            "condition": by_arm("condition"),
            "layer": layer_label(layers),
            "seed": by_arm("seed", np.int64),
            "first_divergence": pd.arrays.IntegerArray(first.copy(), first == NEVER),
            "steps_observed": observed,
            "push": (pushes * counted).sum(axis=1, dtype=float) / counted.sum(axis=1).clip(1),
        }
    )
    dosed = any(arm.dose is not None for arm in arms)
    return frame.assign(dose=by_arm("dose", float)) if dosed else frame
