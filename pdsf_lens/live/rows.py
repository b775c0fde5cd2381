"""Capturing chosen positions of every prompt, of which a sample is kept."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from pdsf_lens.arguments import SEED
from pdsf_lens.decomposition.draws import generator
from pdsf_lens.decomposition.fit_and_split import States
from pdsf_lens.fitted.anchors import standard_tokens
from pdsf_lens.fitted.residuals import PROBES, Residuals
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture_positions
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.streams import in_prompt_order
from pdsf_lens.models.token_text import token_labels
from pdsf_lens.models.tokenizing import Encoding, Ids
from pdsf_lens.positions import as_plain, positions_in
from pdsf_lens.prompts import PromptSet

# Measures of this many rows take seconds, and their sampling error is about a percent.
KEPT_ROWS = 10_000
Watcher = Callable[[States, Mapping[str, Int[Tensor, "row"]], Indices], None]
"""Sees a batch's states, with their standard anchor tokens and the prompt of each."""


def _labels(model: Model, ids: Sequence[Ids], prompts: Indices, positions: Indices) -> pd.DataFrame:
    contexts = {
        p: list(accumulate(ids[p], lambda so_far, token: hash((so_far, token))))
        for p in set(prompts)
    }
    labels = {p: token_labels(model, ids[p]) for p in set(prompts)}
    return pd.DataFrame(
        {
            "prompt": prompts,
            "position": positions,
            "token": [labels[p][i] for p, i in zip(prompts, positions, strict=True)],
            "context": [contexts[p][i] for p, i in zip(prompts, positions, strict=True)],
        }
    )


def captured_rows(
    model: Model,
    prompts: PromptSet,
    blocks: list[int],
    encoding: Encoding,
    positions: Any,
    watch: Watcher | None = None,
) -> Residuals:
    """A row for each prompt and position. Where only a sample is kept, `watch` sees them all."""
    ids = encoding.encode(model, prompts)
    skips = [max(1, opening) for opening in encoding.opening(model, prompts, ids)]
    chosen = positions_in(positions, list(map(len, ids)), skips)
    owners, places = np.repeat(np.arange(len(ids)), list(map(len, chosen))), np.concatenate(chosen)
    total, watch = len(owners), watch if len(owners) > KEPT_ROWS else None
    kept = generator(SEED, "rows").permutation(total) < KEPT_ROWS
    read = np.arange(total) if watch else np.flatnonzero(kept)
    wanted = np.split(places[read], np.searchsorted(owners[read], np.arange(1, len(ids))))
    batches = []
    for numbers, states, final in capture_positions(model, ids, wanted, blocks):
        rows = read[numbers]
        named = standard_tokens(model, final, [prompts.texts[p] for p in owners[rows]])
        if watch:
            watch(states, named, owners[rows])
        found, some = (states.transpose(0, 1), final, *named.values()), torch.from_numpy(kept[rows])
        batches.append((rows[kept[rows]], tuple(values[some] for values in found)))
    states, final, *tokens = in_prompt_order(iter(batches))
    return Residuals.of_model(
        model,
        states.transpose(0, 1).contiguous(),
        dict(zip(named, tokens, strict=True)),
        source={**vars(encoding), "positions": as_plain(positions), "rows": total},
        layers=blocks,
        prompts=prompts,
        top=final[:PROBES].clone(),
        rows=_labels(model, ids, owners[kept], places[kept]),
    )
