"""The fitted bases of one layer or of many, and the names of the bins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry.draws import gaussian, generator, haar, paper_draw
from pdsf_lens.geometry.pca import centre, fix_signs, rank_of

PARTS = ("P", "D", "S", "F")
BINS = (*PARTS, "F-topK", "F-dynamic", "F-static", "random")
# The paper's bounds on each rank, in the order in which the bins are cut.
RANK_BOUNDS = {"D": (2, 12), "S": (4, 16), "F-topK": (2, 64)}
RANDOM_RANK = 12

Bin = str | Tensor
"""A bin's name, or the user's own directions as the columns of a `[d_model, rank]` tensor."""


def check_bin(bin: Bin) -> None:
    """Refuse anything that is neither a bin's name nor a tensor of directions."""
    if not isinstance(bin, Tensor) and not (isinstance(bin, str) and bin in BINS):
        raise ValueError(
            f"Unknown bin {bin!r}. Choose from {', '.join(BINS)}, "
            "or pass your own directions as a [d_model, rank] tensor."
        )


def visible(states: Float[Tensor, "*batch d"], *, centred: bool) -> Float[Tensor, "*batch d"]:
    """States in at least float32 and, if `centred`, without the mean that LayerNorm discards."""
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    return states - states.mean(dim=-1, keepdim=True) if centred else states


@lru_cache(maxsize=32)
def _random_basis(seed: int, d_model: int, exact: bool, centred: bool) -> Float[Tensor, "d k"]:
    rank = min(RANDOM_RANK, d_model - 2)
    if not exact:
        return paper_draw(seed, d_model, rank)
    drawn = gaussian(generator(seed, "random bin"), d_model, rank)
    return fix_signs(haar(centre(drawn) if centred else drawn))


@dataclass(frozen=True)
class Subspaces:
    """Orthonormal bases for D, S and F-topK, before any tilt towards one prompt's anchor.

    With a leading layer axis, each basis is padded with zero columns to the widest rank.
    `dynamic` supplies the basis of F-dynamic, which needs a model and is fitted on first use.
    """

    bases: Mapping[str, Float[Tensor, "*layer d_model rank"]]
    mean: Float[Tensor, "*layer d_model"]
    exact: bool
    centred: bool
    anchored: bool
    dynamic: Callable[[], Float[Tensor, "*layer d_model rank"]] | None = None

    @property
    def d_model(self) -> int:
        """The width of the states."""
        return self.mean.shape[-1]

    def at(self, index: int) -> Subspaces:
        """One layer's bases, without padding."""

        def trim(basis: Tensor) -> Tensor:
            return basis[index, :, : int(rank_of(basis[index]))]

        dynamic = self.dynamic
        return replace(
            self,
            bases={name: trim(basis) for name, basis in self.bases.items()},
            mean=self.mean[index],
            dynamic=dynamic and (lambda: trim(dynamic())),
        )

    def to(self, like: Tensor) -> Subspaces:
        """The same bases with the dtype and device of `like`."""
        if (self.mean.dtype, self.mean.device) == (like.dtype, like.device):
            return self
        bases = {name: basis.to(like) for name, basis in self.bases.items()}
        return replace(self, bases=bases, mean=self.mean.to(like))

    def basis(self, bin: Bin, seed: int) -> Float[Tensor, "*layer d_model rank"]:
        """The stored basis of a bin, or the user's directions made orthonormal."""
        check_bin(bin)
        if isinstance(bin, Tensor):
            return self._orthonormal(bin)
        if bin == "random":
            return _random_basis(seed, self.d_model, self.exact, self.centred).to(self.mean)
        if bin == "F-dynamic":
            if self.dynamic is None:
                raise ValueError("F-dynamic is fitted on generated text, so it needs a model.")
            return self.dynamic().to(self.mean)
        if bin not in self.bases:
            raise ValueError(
                f"{bin} differs from prompt to prompt, so it has no single basis. Choose from "
                f"{', '.join(self.bases)}, F-dynamic or random, or use parts.project(v, {bin!r})."
            )
        return self.bases[bin]

    def rank(self, bin: Bin) -> int:
        """How many coordinates a bin has at this one layer."""
        name = bin if isinstance(bin, str) else None
        if name == "P":
            return int(self.anchored)
        if name == "F":
            outside = self.rank("D") + self.rank("S") + self.centred
            return self.d_model - outside - (self.exact and self.anchored)
        if name == "F-static":
            return self.rank("F") - self.rank("F-dynamic")
        return self.basis(bin, seed=0).shape[-1]

    def _orthonormal(self, directions: Tensor) -> Float[Tensor, "d_model rank"]:
        columns = directions.unsqueeze(-1) if directions.ndim == 1 else directions
        if columns.ndim != 2 or columns.shape[0] != self.d_model or not columns.shape[1]:
            raise ValueError(
                f"A basis has one direction per column, shape [{self.d_model}, rank]; "
                f"got {list(directions.shape)}."
            )
        columns = visible(columns.detach().T, centred=self.centred).T.to(self.mean)
        if not columns.isfinite().all() or torch.linalg.matrix_rank(columns) < columns.shape[1]:
            raise ValueError(
                "The basis has non-finite or linearly dependent columns. Drop the redundant ones."
            )
        return haar(columns)  # Gram-Schmidt: orthonormal columns come back as they are


def named_bins(bins: str | Iterable[str]) -> list[str]:
    """One bin or several, for a table that has to call each by a name."""
    names: list[Any] = [bins] if isinstance(bins, str | Tensor) else list(bins)
    if not names or not all(isinstance(name, str) and name in BINS for name in names):
        raise ValueError(
            f"Unknown bins {bins!r:.60}. Name some of {', '.join(BINS)}; for directions of your "
            "own, use lens.split(...)[directions]."
        )
    return list(dict.fromkeys(names))
