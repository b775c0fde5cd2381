"""Attention that reads a prompt's keys and values once, for all the rows that continue it."""

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.models.engine.cache import Heads, KeyValues
from pdsf_lens.models.engine.streams import Batch

Groups = Float[Tensor, "row head query width"]

# If fewer keys than this would be repeated, regrouping the queries costs more than it saves.
MIN_SHARED = 1024


class SharedPrompts(KeyValues):
    """The first `known` positions of each row stay in its owner's row of the `prompts`' cache."""

    drop_share = 0.02  # there is little to copy

    def __init__(
        self, prompts: KeyValues, owners: Int[Tensor, "row"], known: int, capacity: int, room: int
    ) -> None:
        super().__init__(capacity, known)
        self._prompts, self._known = prompts, known
        self._own = KeyValues(capacity - known, room=room)
        self._place(owners)

    def _place(self, owners: Int[Tensor, "row"]) -> None:
        copies = pd.Series(owners.numpy()).groupby(owners.numpy()).cumcount()
        self._places, self._copies = (owners, torch.tensor(copies.to_numpy())), copies.max() + 1

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """Store a pass's keys and values, and return only those since the prompt.

        The keys carry this cache to `fusing.attention`, as not all blocks pass arguments on.
        """
        self._own.length = self.length - self._known
        keys, values = self._own.write(layer, keys, values)
        vars(keys)["shared_prompts"] = self
        return keys, values

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        self._own.length = self.length - self._known
        self._own.keep(rows)
        self._place(self._places[0][rows])

    def attend(
        self, layer: int, query: Heads, keys: Heads, values: Heads, mask: Tensor
    ) -> Float[Tensor, "row pos head d_head"]:
        """Attention by scaled queries, over the prompt and then the rows' own positions."""
        known, new = self._known, query.shape[2]
        first_keys, first_values = (held[:, :, :known] for held in self._prompts.buffers[layer])
        query = rearrange(query, "row (head g) pos d -> row head (g pos) d", head=keys.shape[1])
        scores = torch.cat([self._product(query, first_keys.mT), query @ keys.mT], dim=-1)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0, torch.finfo(scores.dtype).min)
        scores.unflatten(2, (-1, new)).add_(mask[:, :, None])
        weights = scores.softmax(dim=-1)
        z = self._product(weights[..., :known], first_values).add_(weights[..., known:] @ values)
        return rearrange(z, "row head (g pos) d -> row pos (head g) d", pos=new).contiguous()

    def _product(self, rows: Groups, shared: Float[Tensor, "prompt head width other"]) -> Groups:
        """Each row times its owner's matrix, as one product for each prompt and head."""
        stacked = rows.new_zeros(len(shared), rows.shape[1], self._copies, *rows.shape[2:])
        stacked.transpose(1, 2)[self._places] = rows
        found = (stacked.flatten(2, 3) @ shared).unflatten(2, (self._copies, -1))
        return found.transpose(1, 2)[self._places]


def sharing(
    batch: Batch, owners: Int[Tensor, "row"], known: int, capacity: int, room: int
) -> SharedPrompts | None:
    """A cache that reads the first `known` positions from the batch's, where that pays."""
    pays = (max(len(owners), room) - len(batch)) * known >= MIN_SHARED
    if batch.cache is None or not (pays and batch.model.ignores_gaps(capacity)):
        return None
    return SharedPrompts(batch.cache, owners, known, capacity, room)
