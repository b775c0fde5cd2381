"""All that differs between the methods "exact" and "paper"."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.draws import gaussian, generator, haar, per_text
from pdsf_lens.decomposition.pca import centre, fix_signs
from pdsf_lens.decomposition.vectors import widened
from pdsf_lens.errors import Refusal

METHODS = ("exact", "paper")
RANDOM_RANK = 12


@dataclass(frozen=True)
class Method:
    """A method's choices for one model.

    Args:
        raw_rows: P is the token's row of the unembedding, and not what raises its logit.
        centred: states lose their mean over `d_model`, which LayerNorm cannot see.
        tilts: bases are tilted away from each prompt's anchor.
        uniform: random rotations and the random bin are uniformly distributed.
    """

    name: str
    raw_rows: bool
    centred: bool
    tilts: bool
    uniform: bool

    @classmethod
    def named(cls, name: str, *, layer_norm: bool = False) -> Method:
        """The method of this name, for a model with LayerNorm or without."""
        if name == "exact":
            return cls(name, raw_rows=False, centred=layer_norm, tilts=True, uniform=True)
        if name == "paper":
            return cls(name, raw_rows=True, centred=False, tilts=False, uniform=False)
        raise Refusal(f'Unknown method {name!r}. Choose "exact" or "paper".')

    def visible(self, states: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """States as the method sees them, in at least float32."""
        states = widened(states)
        return states - states.mean(dim=-1, keepdim=True) if self.centred else states

    @lru_cache(maxsize=32)  # noqa: B019  (there are only three methods to keep alive)
    def random_basis(self, seed: int, d_model: int) -> Float[Tensor, "d_model rank"]:
        """The basis of the random bin."""
        rank = min(RANDOM_RANK, d_model - 2)
        if not self.uniform:
            return _paper_draw(seed, d_model, rank)
        drawn = gaussian(generator(seed, "random bin"), d_model, rank)
        return fix_signs(haar(centre(drawn) if self.centred else drawn))

    @lru_cache(maxsize=16)  # noqa: B019
    def rotations(
        self, texts: tuple[str, ...], indices: tuple[int, ...], seed: int, k: int
    ) -> Float[Tensor, "prompt k k"]:
        """An orthogonal matrix for each prompt: seeded by its text, or in the paper its index."""
        if not self.uniform:
            return torch.stack([_paper_draw(seed + i, k, k) for i in indices])
        return haar(per_text(gaussian, texts, seed, "rotation", k, k))


def _paper_draw(seed: int, rows: int, columns: int) -> Float[Tensor, "rows columns"]:
    """NumPy's QR of legacy normals, with no sign correction."""
    drawn = np.random.RandomState(seed).randn(rows, columns).astype(np.float32)
    return torch.from_numpy(np.linalg.qr(drawn)[0])
