"""Caching states, and ranking the tokens that follow."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.batching import Indices, in_batches, pass_tokens, plan, row_limit
from pdsf_lens.models.engine.streams import BatchReader, check_finite
from pdsf_lens.models.taps import Resid
from pdsf_lens.models.tokenizing import Ids, pad
from pdsf_lens.progress import progress

# The most logits that exist at once: 24 MB in float32, which an allocator still reuses.
LOGITS_AT_ONCE = 6 * 2**20
# The rounding error of a logit summed in float32, relative to its size.
TIE = 1e-5


def logit_rows(model: Model) -> int:
    """How many positions' logits to compute at once."""
    scale = 1 if model.device.type == "cpu" else 16
    return max(1, scale * LOGITS_AT_ONCE // model.cfg.d_vocab)


def capture(
    model: Model, ids: Sequence[Ids], layers: Sequence[int]
) -> tuple[Float[Tensor, "layer prompt d_model"], Float[Tensor, "prompt d_model"]]:
    """Each prompt's last position at `layers`, and at the last block. Duplicates run once."""
    distinct = {row: index for index, row in enumerate(dict.fromkeys(ids))}
    reader, kept = BatchReader(model, list(distinct)), [*layers, model.top]
    shape = len(kept), len(distinct), model.d_model
    states = torch.empty(shape, dtype=torch.float32, device=model.device)

    def limit(length: int) -> int:
        return min(row_limit(model, length), max(1, pass_tokens(model) // (length - reader.shared)))

    for prompts, found in reader.each(lambda batch: batch.states, limit, "Capturing", layers):
        states[:, prompts] = torch.stack([found[layer] for layer in kept]).float()
    if len(distinct) < len(ids):
        states = states[:, [distinct[row] for row in ids]]
    return states[:-1], states[-1]


def capture_positions(
    model: Model, ids: Sequence[Ids], positions: Sequence[Indices], layers: Sequence[int]
) -> Iterator[tuple[Indices, Float[Tensor, "layer row d_model"], Float[Tensor, "row d_model"]]]:
    """The given positions of each prompt at `layers`, and at the last block, a batch at a time.

    Rows are numbered through all prompts in order, and each batch comes with its rows' numbers.
    """
    counts = np.array([len(chosen) for chosen in positions])
    starts, wanted = counts.cumsum() - counts, np.flatnonzero(counts)

    def read(batch: Indices) -> tuple[Indices, Tensor, Tensor]:
        prompts, states = wanted[batch], dict[int, Tensor]()
        rows = np.repeat(np.arange(len(prompts)), counts[prompts])
        columns = np.concatenate([positions[p] - len(ids[p]) for p in prompts.tolist()])
        places = torch.from_numpy(np.stack([rows, columns]))

        def keep(layer: int, resid: Resid) -> Resid:
            states[layer] = resid[*places].to(model.device, torch.float32)
            return resid

        taps = {layer: partial(keep, layer) for layer in {*layers, model.top}}
        tokens, mask = pad(model, [ids[p] for p in prompts.tolist()])
        model.run(tokens, mask, model.new_cache(tokens.shape[1], forgets=True), taps)
        check_finite(states, prompts[rows])
        numbers = np.concatenate([starts[p] + np.arange(counts[p]) for p in prompts])
        return numbers, torch.stack([states[layer] for layer in layers]), states[model.top]

    lengths = [len(ids[p]) for p in wanted.tolist()]
    kinds = list(map(model.past_switch, lengths))
    batches = plan(lengths, lambda length: max(1, pass_tokens(model) // length), kinds)
    with progress(len(wanted), "Capturing", "prompt") as bar:
        for batch, found in in_batches(batches, read):
            bar.update(len(batch))
            yield found


def _untie(
    model: Model, final: Tensor, top: Int[Tensor, "row 2"], logits: Float[Tensor, "row d_vocab"]
) -> Int[Tensor, "row 2"]:
    """Order the top two in float64 where float32 rounding, and so the batch, would decide."""
    first, second = logits.gather(-1, top).T
    tied = first - second <= TIE * first.abs()
    exact = model.shortcuts.share_passes and model.dtype == torch.float32 and not logits.is_mps
    if not (exact and model.head.stores_rows and tied.any()):
        return top
    first, second = model.head.precise_logits(final, top).T
    return torch.where((tied & (second > first))[:, None], top.flip(-1), top)


def rank_tokens(model: Model, final: Float[Tensor, "row d_model"]) -> Int[Tensor, "3 row"]:
    """The most likely, the second most likely and the least likely next token of each row."""
    ranked = []
    for rows in final.split(logit_rows(model)):
        logits = model.logits(rows)
        best, worst = (
            logits.max(dim=-1).indices,
            logits[:, : len(model.tokenizer)].min(dim=-1).indices,
        )
        second = logits.scatter(-1, best[:, None], -torch.inf).max(dim=-1).indices
        top = torch.stack([best, second], dim=-1)
        ranked.append(torch.cat([_untie(model, rows, top, logits), worst[:, None]], dim=-1).T)
    return torch.cat(ranked, dim=1)
