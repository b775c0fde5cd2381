"""Coordinate frames: how each prompt reads a bin's coordinates and writes them back.

A bin's basis is shared, but the anchor u belongs to one prompt. The exact method tilts the basis
B to the nearest one orthogonal to u, B′ = B − g aᵀ. That is a rank-one update, so a frame keeps
two vectors per prompt and never a basis per prompt.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry.pca import dot, length, unit
from pdsf_lens.geometry.subspaces import Bin, Subspaces, check_bin

# Below this length, what is left of an anchor outside a basis is rounding error.
VANISHED = 1e-6
# The bins that are cut before each bin, whose tilts it continues.
EARLIER = {"D": (), "S": ("D",), "F-topK": ("D", "S"), "F-dynamic": ("D", "S"), "random": ()}


class Frame(Protocol):
    """Coordinates inside one bin."""

    def read(self, vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch rank"]:
        """The coordinates of each vector's part."""

    def write(self, coordinates: Float[Tensor, "*batch rank"]) -> Float[Tensor, "*batch d"]:
        """The part that has these coordinates."""


@dataclass(frozen=True)
class Line:
    """P: one coordinate along each prompt's anchor."""

    anchor: Float[Tensor, "*batch d"]

    def read(self, vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch 1"]:
        return dot(vectors, self.anchor)

    def write(self, coordinates: Float[Tensor, "*batch 1"]) -> Float[Tensor, "*batch d"]:
        return coordinates * self.anchor


@dataclass(frozen=True)
class Span:
    """A shared basis B, read as B − lean·overlapᵀ, and written that way too if `tilted`."""

    basis: Float[Tensor, "*layer d rank"]
    overlap: Float[Tensor, "*batch rank"]
    lean: Float[Tensor, "*batch d"]
    tilted: bool

    def read(self, vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch rank"]:
        return vectors @ self.basis - dot(vectors, self.lean) * self.overlap

    def write(self, coordinates: Float[Tensor, "*batch rank"]) -> Float[Tensor, "*batch d"]:
        part = coordinates @ self.basis.mT
        return part - dot(coordinates, self.overlap) * self.lean if self.tilted else part


class Complement:
    """Everything outside a shared basis and one direction per prompt: F, or F-static.

    Householder reflections give it coordinates in O(d·rank), with no d × d matrix. If `drop` is
    false, the direction is projected out before reading but keeps its coordinate.
    """

    def __init__(
        self, taken: Float[Tensor, "d k"], direction: Float[Tensor, "*batch d"], *, drop: bool
    ) -> None:
        self._reflectors = torch.geqrf(taken)
        self._taken = taken.shape[-1]
        self._direction = direction
        self._mirror = None
        if drop:
            inside = unit(self._turn(direction, back=False)[..., self._taken :])
            first = torch.ones_like(inside[..., :1]).copysign(inside[..., :1])
            self._mirror = unit(inside + F.pad(first, (0, inside.shape[-1] - 1)))

    def _turn(self, vectors: Tensor, *, back: bool) -> Tensor:
        rows = vectors.reshape(-1, vectors.shape[-1])
        return torch.ormqr(*self._reflectors, rows, left=False, transpose=back).view(vectors.shape)

    def read(self, vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch rank"]:
        rest = vectors - dot(vectors, self._direction) * self._direction
        inside = self._turn(rest, back=False)[..., self._taken :]
        if self._mirror is None:
            return inside
        return (inside - 2 * dot(inside, self._mirror) * self._mirror)[..., 1:]

    def write(self, coordinates: Float[Tensor, "*batch rank"]) -> Float[Tensor, "*batch d"]:
        if self._mirror is not None:
            coordinates = F.pad(coordinates, (1, 0))
            coordinates = coordinates - 2 * dot(coordinates, self._mirror) * self._mirror
        return self._turn(F.pad(coordinates, (self._taken, 0)), back=True)


def _escape(
    vector: Float[Tensor, "*batch d"], taken: Float[Tensor, "*layer d k"]
) -> tuple[Float[Tensor, "*batch d"], Float[Tensor, "*batch 1"]]:
    """The direction and length of `vector` outside `taken`; any direction outside if none."""

    def outside(v: Tensor) -> Tensor:
        return v - v @ taken @ taken.mT

    rest = outside(outside(vector))
    emptiest = taken.square().sum(dim=-1).argmin(dim=-1, keepdim=taken.ndim > 2)
    spare = outside(F.one_hot(emptiest, taken.shape[-2]).to(taken))
    size = length(rest)
    return unit(torch.where(size > VANISHED, rest, spare)), size


@dataclass(eq=False)
class Frames:
    """Every bin's frame for some prompts, each built when first needed."""

    subspaces: Subspaces
    anchors: Float[Tensor, "*batch d_model"]
    seed: int
    _frames: dict[Bin, Frame] = field(default_factory=dict)
    _escapes: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, bin: Bin) -> Frame:
        check_bin(bin)
        if bin not in self._frames:
            self._frames[bin] = self._build(bin)
        return self._frames[bin]

    def _build(self, bin: Bin) -> Frame:
        if isinstance(bin, str) and bin == "P":
            return Line(self.anchors)
        if isinstance(bin, str) and bin in ("F", "F-static"):
            return self._complement(("D", "S") if bin == "F" else ("D", "S", "F-dynamic"))
        basis = self.subspaces.basis(bin, self.seed)
        if isinstance(bin, Tensor) or (bin == "random" and not self.subspaces.exact):
            return Span(basis, self.anchors @ basis, torch.zeros_like(self.anchors), tilted=False)
        if not self.subspaces.exact:
            return Span(basis, self.anchors @ basis, self.anchors, tilted=False)
        earlier = EARLIER[bin]
        start = self._after(earlier[-1]) if earlier else self.anchors
        self._escapes[bin], size = _escape(start, self._taken((*earlier, bin)))
        return Span(basis, start @ basis, (start + self._escapes[bin]) / (1 + size), tilted=True)

    def _after(self, bin: str) -> Float[Tensor, "*batch d_model"]:
        """Where the anchor's direction has gone once the bins up to `bin` are tilted."""
        self[bin]
        return self._escapes[bin]

    def _taken(self, bins: tuple[str, ...]) -> Float[Tensor, "*layer d_model k"]:
        """These bins' bases side by side, with the direction that LayerNorm cannot see."""
        bases = [self.subspaces.basis(bin, self.seed) for bin in bins]
        if self.subspaces.centred:
            shape = (*bases[0].shape[:-1], 1)
            bases.append(bases[0].new_full(shape, 1 / math.sqrt(self.subspaces.d_model)))
        return torch.cat(bases, dim=-1)

    def _complement(self, bins: tuple[str, ...]) -> Complement:
        if self.subspaces.mean.ndim > 1:
            raise ValueError(
                "The rank of F differs between layers, so its coordinates need one layer: "
                "use lens.split(tensor, layer, tokens)."
            )
        drop = self.subspaces.exact and self.subspaces.anchored
        direction = self._after(bins[-1]) if drop else self.anchors
        return Complement(self._taken(bins), direction, drop=drop)
