"""Coordinates for F, which is nearly as wide as the model.

A basis for it would be a d × d matrix for each prompt. Householder reflections need only the few
directions that F leaves out: they turn those onto the first axes, and the other axes are F's.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.vectors import dot, unit
from pdsf_lens.errors import Refusal


class Complement:
    """Everything outside the `shared` columns and, if given, outside each prompt's `own` line."""

    def __init__(
        self, shared: Float[Tensor, "d_model k"], own: Float[Tensor, "*batch d_model"] | None
    ) -> None:
        if shared.ndim > 2:
            raise Refusal(
                "The rank of F differs between layers, so its coordinates need one layer: "
                "use lens.split(tensor, layer, tokens)."
            )
        self._reflectors, self._k, self._mirror = torch.geqrf(shared), shared.shape[-1], None
        if own is not None:
            inside = unit(self._turn(own, back=False)[..., self._k :])
            first = torch.ones_like(inside[..., :1]).copysign(inside[..., :1])
            self._mirror = unit(inside + F.pad(first, (0, inside.shape[-1] - 1)))

    def _turn(self, x: Tensor, *, back: bool) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        return torch.ormqr(*self._reflectors, rows, left=False, transpose=back).view(x.shape)

    def read(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch rank"]:
        c = self._turn(x, back=False)[..., self._k :]
        return c if self._mirror is None else (c - 2 * dot(c, self._mirror) * self._mirror)[..., 1:]

    def write(self, c: Float[Tensor, "*batch rank"]) -> Float[Tensor, "*batch d_model"]:
        if self._mirror is not None:
            c = F.pad(c, (1, 0))
            c = c - 2 * dot(c, self._mirror) * self._mirror
        return self._turn(F.pad(c, (self._k, 0)), back=True)
