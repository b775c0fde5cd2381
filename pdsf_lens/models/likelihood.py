"""How likely a text is under a small language model, which tells garbage from language."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from pdsf_lens.models.fast.kernels import matmuls
from pdsf_lens.models.loading import name_and_revision, no_bars_left

VARIABLE, NO_SCORER = "PDSF_LENS_SCORER", "none"
SCORER = "distilbert/distilgpt2@2290a62682d06624634c1f46a6ad5be0f47f38aa"
# Tokens that are read of each text, and of all texts in one pass.
TEXT_TOKENS, PASS_TOKENS = 128, 1024


def scorer_name() -> str:
    """The model that scores texts, or `NO_SCORER`."""
    return os.environ.get(VARIABLE) or SCORER


@cache
def _load(name: str) -> tuple[Any, Any]:
    place, revision = name_and_revision(name)
    try:
        with no_bars_left():
            model: Any = AutoModelForCausalLM.from_pretrained(place, revision=revision)
            return model.float().eval(), AutoTokenizer.from_pretrained(place, revision=revision)
    except OSError as error:
        raise OSError(
            f"Outcome labels need {place}, which cannot be loaded. Run once with a network, or set "
            f"{VARIABLE} to a folder that holds distilgpt2. With {VARIABLE}={NO_SCORER}, labels "
            "come from rules alone, and miss most garbage."
        ) from error


def scorer() -> tuple[Any, Any] | None:
    """The scorer and its tokenizer, loaded on first use. It stays on the CPU."""
    return None if scorer_name() == NO_SCORER else _load(scorer_name())


@torch.no_grad()
def losses(texts: Sequence[str]) -> dict[str, float]:
    """Each text's mean loss per token, in nats; none if there is no scorer.

    The first token, which may fall anywhere in a sentence, only serves as context.
    """
    if not texts or (loaded := scorer()) is None:
        return {}
    (model, tokenizer), found = loaded, dict[str, float]()
    distinct = list(dict.fromkeys(texts))
    readable = [text.encode(errors="replace").decode() for text in distinct]
    ids = tokenizer(readable, truncation=True, max_length=TEXT_TOKENS)["input_ids"]
    lengths = np.array([len(row) for row in ids])
    for length in np.unique(lengths[lengths > 1]):  # texts of one length need no padding
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, -(-len(alike) * length // PASS_TOKENS)):
            tokens = torch.tensor([ids[row] for row in rows], device=model.device)
            with matmuls(True):
                logits = model(tokens[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
            means = loss.view(len(rows), -1).mean(dim=1).tolist()
            found |= {distinct[row]: mean for row, mean in zip(rows, means, strict=True)}
    return found
