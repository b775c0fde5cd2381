"""The exact method's tilt: the basis nearest to B that is orthogonal to a unit vector v.

    a = Bᵀv      r = v − B a      c = ‖r‖      w = r / c      g = (v + w) / (1 + c)
    B′ = B − g aᵀ

For D, v is the prompt's anchor. Each later bin takes the w of the one before as its v. The update
has rank one, so a prompt keeps the vectors a and g, and never a basis of its own.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.vectors import length, unit

# Below this length, what is left of v outside a basis is rounding error.
VANISHED = 1e-6


@dataclass(frozen=True)
class Tilt:
    """The term g aᵀ that a tilt takes from a basis, and the w for the next bin."""

    a: Float[Tensor, "*batch rank"]
    g: Float[Tensor, "*batch d_model"]
    w: Float[Tensor, "*batch d_model"]

    @classmethod
    def away_from(
        cls,
        v: Float[Tensor, "*batch d_model"],
        B: Float[Tensor, "*layer d_model rank"],
        taken: Float[Tensor, "*layer d_model k"],
    ) -> Tilt:
        """Tilt B. `taken` holds B and the bases before it, all of which w must avoid."""

        def outside(x: Tensor) -> Tensor:
            return x - x @ taken @ taken.mT

        r = outside(outside(v))  # twice, as once leaves rounding error that a short r would show
        c = length(r)
        # If v lies inside the bases, any direction outside them will do for w.
        emptiest = taken.square().sum(dim=-1).argmin(dim=-1, keepdim=taken.ndim > 2)
        spare = outside(F.one_hot(emptiest, taken.shape[-2]).to(taken))
        w = unit(torch.where(c > VANISHED, r, spare))
        return cls(v @ B, (v + w) / (1 + c), w)
