"""The bins: their names, their fitted bases, their ranks, and the share that chance gives them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.draws import haar
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import rank_of, stack_padded
from pdsf_lens.errors import Refusal

PARTS = ("P", "D", "S", "F")
BINS = (*PARTS, "F-topK", "F-dynamic", "F-static", "random")
# The paper's bounds on each rank, in the order in which the bins are cut.
RANK_BOUNDS = {"D": (2, 12), "S": (4, 16), "F-topK": (2, 64)}
# Each of these bins is cut from what the other one, and those before that, have left.
CUT_AFTER = {"S": "D", "F": "S", "F-topK": "S", "F-dynamic": "S", "F-static": "F-dynamic"}
# Columns with no larger error than this are spared a factorisation, which is slow for wide bases.
ORTHONORMAL = 1e-5

Bin = str | Tensor
"""A bin's name, or the user's own directions as the columns of a `[d_model, rank]` tensor."""


def check_bin(bin: Bin) -> Bin:
    """The bin, if it is a name or a tensor of directions. Only a lens knows which names it has."""
    if not isinstance(bin, Tensor | str):
        raise _unknown(bin, BINS)
    return bin


def _unknown(bin: object, names: Iterable[str]) -> Refusal:
    return Refusal(
        f"Unknown bin {bin!r:.60}. Choose from {', '.join(names)}, or pass your own directions as "
        "a [d_model, rank] tensor, which lens.with_bins can name."
    )


@dataclass(frozen=True)
class Subspaces:
    """Orthonormal bases for D, S and F-topK, before any tilt towards one prompt's anchor.

    With a leading layer axis, each basis is padded with zero columns to the widest rank.
    `dynamic` supplies the basis of F-dynamic, which needs a model and is fitted on first use.
    `own` has the user's named directions at each layer, or None where they gave none.
    """

    bases: Mapping[str, Float[Tensor, "*layer d_model rank"]]
    mean: Float[Tensor, "*layer d_model"]
    method: Method
    anchored: bool
    dynamic: Callable[[], Float[Tensor, "*layer d_model rank"]] | None = None
    own: Mapping[str, Sequence[Tensor | None]] = field(default_factory=dict)

    def named(self, bins: str | Iterable[str]) -> list[str]:
        """One bin or several, for a table that has to call each by a name."""
        names: list[Any] = [bins] if isinstance(bins, str | Tensor) else list(bins)
        for name in names or [bins]:
            if not isinstance(name, str) or name not in (*BINS, *self.own):
                raise Refusal(
                    f"Unknown bins {bins!r:.60}. Name some of {', '.join([*BINS, *self.own])}, or "
                    "name directions of your own with lens.with_bins."
                )
        return list(dict.fromkeys(names))

    @property
    def d_model(self) -> int:
        """The width of the states."""
        return self.mean.shape[-1]

    @property
    def reserves_anchor(self) -> bool:
        """Whether P has a line of its own. Without the tilt, that line overlaps the other bins."""
        return self.anchored and self.method.tilts

    def at(self, index: int) -> Subspaces:
        """One layer's bases, without padding."""

        def trim(basis: Tensor) -> Tensor:
            return basis[index, :, : int(rank_of(basis[index]))]

        bases, dynamic = {bin: trim(basis) for bin, basis in self.bases.items()}, self.dynamic
        trimmed = dynamic and (lambda: trim(dynamic()))
        own = {name: [layers[index]] for name, layers in self.own.items()}
        return replace(self, bases=bases, mean=self.mean[index], dynamic=trimmed, own=own)

    def to(self, like: Tensor) -> Subspaces:
        """The same bases with the dtype and device of `like`."""
        bases = {bin: basis.to(like) for bin, basis in self.bases.items()}
        return replace(self, bases=bases, mean=self.mean.to(like))

    def basis(self, bin: Bin, seed: int) -> Float[Tensor, "*layer d_model rank"]:
        """The stored basis of a bin, or the user's directions made orthonormal."""
        if isinstance(bin := check_bin(bin), Tensor):
            return self._orthonormal(bin)
        if bin in self.own:
            return self._own(bin)
        if bin not in BINS:
            raise _unknown(bin, [*BINS, *self.own])
        if bin == "random":
            return self.method.random_basis(seed, self.d_model).to(self.mean)
        if bin == "F-dynamic":
            if self.dynamic is None:
                raise Refusal("F-dynamic is fitted on generated text, so it needs a model.")
            return self.dynamic().to(self.mean)
        if bin not in self.bases:
            raise Refusal(
                f"{bin} differs from prompt to prompt, so it has no single basis. Choose from "
                f"{', '.join(self.bases)}, F-dynamic or random, or use parts.project(v, {bin!r})."
            )
        return self.bases[bin]

    def up_to(self, bin: str, seed: int) -> Float[Tensor, "*layer d_model k"]:
        """A bin's basis after those cut before it, and last any direction that is not seen."""
        bases = [self.basis(bin, seed)]
        while bin := CUT_AFTER.get(bin, ""):
            bases.insert(0, self.basis(bin, seed))
        if self.method.centred:
            bases.append(bases[0].new_full((*bases[0].shape[:-1], 1), 1 / math.sqrt(self.d_model)))
        return torch.cat(bases, dim=-1)

    def rank(self, bin: Bin) -> Int[Tensor, "*layer"]:
        """How many coordinates a bin has."""
        if bin == "P":
            return self.mean.new_full(self.mean.shape[:-1], self.anchored, dtype=torch.long)
        if bin in ("F", "F-static"):
            taken = rank_of(self.up_to(CUT_AFTER[str(bin)], seed=0))
            return self.d_model - taken - int(self.reserves_anchor)
        return rank_of(self.basis(bin, seed=0))

    def chance(self, bin: Bin) -> Float[Tensor, "*layer"]:
        """The share of a state's energy that a random subspace of the bin's rank holds."""
        return self.rank(bin).double() / (self.d_model - self.method.centred)

    def _own(self, name: str) -> Float[Tensor, "*layer d_model rank"]:
        """Where the user gave no directions, the bin is empty."""
        empty = self.mean.new_zeros(self.d_model, 0)
        bases = [empty if given is None else self._orthonormal(given) for given in self.own[name]]
        return bases[0] if self.mean.ndim == 1 else stack_padded([basis[None] for basis in bases])

    def _orthonormal(self, directions: Tensor) -> Float[Tensor, "d_model rank"]:
        columns = directions.unsqueeze(-1) if directions.ndim == 1 else directions
        if columns.ndim != 2 or columns.shape[0] != self.d_model or not columns.shape[1]:
            raise Refusal(
                f"A basis has one direction per column, shape [{self.d_model}, rank]; "
                f"got {list(directions.shape)}. Transpose directions that are rows."
            )
        columns = self.method.visible(columns.T).T.to(self.mean)
        overlaps = columns.T @ columns - torch.eye(columns.shape[1]).to(columns)
        if not columns.requires_grad and overlaps.abs().max() < ORTHONORMAL:
            return columns
        if not columns.isfinite().all() or torch.linalg.matrix_rank(columns) < columns.shape[1]:
            raise Refusal(
                "The basis has non-finite or linearly dependent columns. Drop the redundant ones."
            )
        return haar(columns)  # Gram-Schmidt: orthonormal columns come back as they are
