"""Attention that reads a prompt's keys and values once, for all the rows that continue it."""

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.models.engine.cache import Heads, KeyValues

Groups = Float[Tensor, "row head group width"]


class SharedPrompts(KeyValues):
    """The first `known` positions of each row stay in its owner's row of the `prompts`' cache."""

    def __init__(
        self, prompts: KeyValues, known: int, steps: int, owners: Int[Tensor, "row"], room: int
    ) -> None:
        super().__init__(known + steps, known)
        self._prompts, self._known = prompts, known
        self._own = KeyValues(steps, room=room)
        self._place(owners)

    def _place(self, owners: Int[Tensor, "row"]) -> None:
        copies = pd.Series(owners.numpy()).groupby(owners.numpy()).cumcount()
        self._places, self._copies = (owners, torch.tensor(copies.to_numpy())), copies.max() + 1

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """Store a step's keys and values, and return only those since the prompt.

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

    def attend(self, layer: int, query: Groups, keys: Heads, values: Heads, mask: Tensor) -> Groups:
        """Attention by scaled queries, over the prompt and then the rows' own positions."""
        known = self._known
        first_keys, first_values = (held[:, :, :known] for held in self._prompts.buffers[layer])
        scores = torch.cat([self._product(query, first_keys.mT), query @ keys.mT], dim=-1)
        weights = scores.add_(mask).softmax(dim=-1)
        return self._product(weights[..., :known], first_values) + weights[..., known:] @ values

    def _product(self, rows: Groups, shared: Float[Tensor, "prompt head width other"]) -> Groups:
        """Each row times its owner's matrix, as one product for each prompt and head."""
        stacked = rows.new_zeros(len(shared), self._copies, *rows.shape[1:])
        stacked[self._places] = rows
        found = rearrange(stacked, "p copy head group w -> p head (copy group) w") @ shared
        found = rearrange(found, "p head (copy group) w -> p copy head group w", copy=self._copies)
        return found[self._places]
