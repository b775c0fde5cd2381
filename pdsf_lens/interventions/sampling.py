"""Choosing the next token.

Sampling takes the largest of logit / temperature + g, where g is Gumbel noise. A vocabulary of
fresh noise for each prompt and step would cost more than the model does. So each seed has one long
strip of noise on the device, and a prompt reads it from a random place at each step.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.draws import generator, uniform
from pdsf_lens.errors import Refusal
from pdsf_lens.models.engine.passes import Chooser, greedy
from pdsf_lens.models.engine.streams import Batch

# Places to start from. Two draws among k likely tokens share any noise about k² times in this many.
PLACES = 2**20


@lru_cache(maxsize=2)
def _noise(seed: int, d_vocab: int, device: torch.device) -> Float[Tensor, "place d_vocab"]:
    strip = uniform(generator(seed, "sampling"), PLACES + d_vocab, device)
    return (-(-strip.log()).log()).float().to(device).unfold(0, d_vocab, 1)


def chooser(
    texts: Sequence[str], batch: Batch, steps: Any, temperature: float, seed: int
) -> Chooser:
    """Greedy at temperature 0, and otherwise a sampler for this many steps of the batch.

    All conditions of a prompt get the same noise, so they part only where an edit parts them.
    """
    if not (math.isfinite(temperature) and temperature >= 0):
        raise Refusal(f"temperature is 0 for greedy decoding, or above; got {temperature!r}.")
    if temperature == 0:
        return greedy
    drawn = [
        generator(seed, "sampling", texts[p]).integers(PLACES, size=steps) for p in batch.prompts
    ]
    places = torch.from_numpy(np.stack(drawn)).to(batch.model.device)

    def sample(logits: Tensor, prompts: Tensor, step: Any) -> Tensor:
        noise = _noise(seed, logits.shape[-1], logits.device)[places[prompts, step]]
        return greedy(noise.add_(logits, alpha=1 / temperature), prompts, step)

    return sample
