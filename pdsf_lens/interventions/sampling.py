"""Choosing the next token."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdsf_lens.decomposition.draws import generator
from pdsf_lens.errors import Refusal
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.passes import Chooser, greedy


def chooser(texts: Sequence[str], batch: Indices, temperature: float, seed: int) -> Chooser:
    """Greedy at temperature 0; otherwise Gumbel-max, with one draw per prompt and step.

    All conditions of a prompt get the same noise, so they part only where an edit parts them.
    """
    if not (math.isfinite(temperature) and temperature >= 0):
        raise Refusal(f"temperature is 0 for greedy decoding, or above; got {temperature!r}.")

    def sample(logits: Tensor, prompts: Indices, steps: Indices) -> Tensor:
        pairs, inverse = np.unique(np.stack([prompts, steps]), axis=1, return_inverse=True)
        streams = [generator(seed, "sampling", texts[batch[p]], int(t)) for p, t in pairs.T]
        waits = np.stack([s.standard_exponential(logits.shape[-1], np.float32) for s in streams])
        noise = torch.from_numpy(waits).to(logits).clamp_min(1e-30).log()
        return (logits / temperature - noise[inverse.ravel()]).argmax(dim=-1)

    return sample if temperature > 0 else greedy
