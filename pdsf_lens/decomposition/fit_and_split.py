"""PDSF: fit the bins D, S and F to many states, then split any state h into P + D + S + F.

A prompt's anchor u is the unit direction of the token that it predicts. H has one state per row,
and PC(M) are the leading principal axes of a matrix M. The fit is

    X = H without each row's part along its own u      D      = PC(X)
    Y = X − X D Dᵀ                                     S      = PC(Y)
    Z = Y − Y S Sᵀ                                     F-topK = PC(Z)

and the split is

    h_P = u uᵀ h      h_D = D Dᵀ (h − h_P)      h_S = S Sᵀ (h − h_P)      h_F = what is left

The bases are shared by all prompts, but u is not. So the exact method first tilts each basis away
from the prompt's u (`tilt.py`), which makes the four parts orthogonal.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.arguments import SEED
from pdsf_lens.decomposition.householder import Complement
from pdsf_lens.decomposition.pca import Axes, after, rounded_ratio, window
from pdsf_lens.decomposition.subspaces import (
    BINS,
    CUT_AFTER,
    RANK_BOUNDS,
    Bin,
    Subspaces,
    check_bin,
)
from pdsf_lens.decomposition.tilt import Tilt
from pdsf_lens.decomposition.vectors import dot

States = Float[Tensor, "layer prompt d_model"]
Anchors = Float[Tensor, "prompt d_model"]
Vectors = Float[Tensor, "*batch d_model"]
Coordinates = Float[Tensor, "*batch rank"]
Ranks = Mapping[str, int | Int[Tensor, "layer"]]
Bases = dict[str, Float[Tensor, "layer d_model rank"]]


def fit_bases(H: States, u: Anchors, fixed: Ranks) -> Bases:
    """The bases of D, S and F-topK at every layer. `fixed` has any ranks that the user chose.

    Taking leading axes out of X leaves its other axes as they were. So the axes of Y and Z are
    the later axes of X, and one decomposition serves all three bins.
    """
    return bases_along(Axes.of(without_anchors(H, u)), fixed)


def bases_along(axes: Axes, fixed: Ranks) -> Bases:
    """The bases that are cut from the principal axes of X."""
    return cut_axes(axes, choose_ranks(axes, fixed))


def without_anchors(H: States, u: Anchors) -> States:
    """X, in float64."""
    along = einsum(H, u, "layer prompt d_model, prompt d_model -> layer prompt")
    along = rearrange(along, "layer prompt -> layer prompt 1")
    return H.to(torch.float64, copy=True).addcmul_(along, u, value=-1)  # H − along · u


def choose_ranks(axes: Axes, fixed: Ranks) -> dict[str, Int[Tensor, "layer"]]:
    """Each bin is as wide as the participation ratio of the variance that is left for it."""
    room = axes.rank.clamp_max(axes.rows.shape[-1] - 2)  # the anchor and the mean need one each
    used, ranks = torch.zeros_like(room), {}
    for bin, bounds in RANK_BOUNDS.items():
        wanted = fixed.get(bin, rounded_ratio(after(axes.variances, used), *bounds))
        ranks[bin] = (room - used).clamp_max(wanted)
        used = used + ranks[bin]
    return ranks


def cut_axes(axes: Axes, ranks: Mapping[str, Int[Tensor, "layer"]]) -> Bases:
    """The first axes go to D, the next to S, and the next to F-topK."""
    d, s, top = ranks["D"], ranks["S"], ranks["F-topK"]
    directions = axes.directions(int((d + s + top).max()))
    return {
        "D": window(directions, start=0, count=d),
        "S": window(directions, start=d, count=s),
        "F-topK": window(directions, start=d + s, count=top),
    }


def split(h: Vectors, subspaces: Subspaces, u: Vectors, seed: int = SEED) -> Parts:
    """The parts of states h under their anchors u. The seed draws the random bin."""
    h = subspaces.method.visible(h)
    return Parts(h, AnchoredBases(subspaces.to(h), u.to(h), seed))


class Parts:
    """States of shape `[..., d_model]` and their part in every bin, each computed on first use.

    A bin is one of `"P"`, `"D"`, `"S"`, `"F"`, `"F-topK"`, `"F-dynamic"`, `"F-static"` and
    `"random"`, or your own directions, by their name or as a `[d_model, rank]` tensor. Those that a
    lens hands out also have a `frame`, a `summary()` and a `plot()` of their shares by layer.

    >>> parts = lens.decompose("The capital of France is")
    >>> torch.allclose(parts.P + parts.D + parts.S + parts.F, parts.state, atol=1e-5)
    True
    >>> parts["F-topK"].shape == parts.state.shape
    True
    """

    P = property(lambda self: self["P"], doc="The part along the anchor token's direction.")
    D = property(lambda self: self["D"], doc="The part in the first cut of variance.")
    S = property(lambda self: self["S"], doc="The part in the second cut.")
    F = property(lambda self: self["F"], doc="The rest.")

    def __init__(self, state: Vectors, bases: AnchoredBases, *, copy: bool = True) -> None:
        # Parts are cut from a private copy and handed out as copies, so that changing one in place
        # cannot change another that is computed later.
        self.state, self._h, self._bases = state, state.clone() if copy else state, bases
        self._parts: dict[Bin, Tensor] = {}
        self._handed_out: dict[Bin, Tensor] = {}

    def __getitem__(self, bin: Bin) -> Vectors:
        """The part of the state that lies in `bin`."""
        if check_bin(bin) not in self._handed_out:
            self._handed_out[bin] = self._part(bin).clone()
        return self._handed_out[bin]

    def _part(self, bin: Bin) -> Vectors:
        if bin not in self._parts:
            if bin == "F":
                part = self._h - self._part("P") - self._part("D") - self._part("S")
            elif bin == "F-static":
                part = self._part("F") - self._part("F-dynamic")
            else:
                part = self.from_coordinates(self.coordinates(bin), bin)
            self._parts[bin] = part
        return self._parts[bin]

    def coordinates(self, bin: Bin) -> Coordinates:
        """The part's coordinates. Over several layers, narrower ones are padded with zeros."""
        basis, h = self._bases[bin], self._h
        return basis.read(h - self._part("P") if self._bases.comes_after_p(bin) else h)

    def from_coordinates(self, coordinates: Coordinates, bin: Bin) -> Vectors:
        """The vectors in `bin` that have these coordinates."""
        return self._bases[bin].write(coordinates)

    def project(self, vector: Float[Tensor, "*#batch d_model"], bin: Bin) -> Vectors:
        """The part of `vector` in each row's `bin`."""
        seen = self._bases.subspaces.method.visible(vector.to(self.state))
        return self.of(seen.expand_as(self.state))[bin]

    def of(self, state: Vectors) -> Parts:
        """The parts of other states under the same anchors."""
        return Parts(state, self._bases)

    def __repr__(self) -> str:
        return f"Parts(state, P, D, S, F: each {list(self.state.shape)})"


@dataclass(frozen=True)
class Basis:
    """Orthonormal columns B. Reading gives coordinates c = Bᵀx, and writing gives vectors B c."""

    B: Float[Tensor, "*#batch d_model rank"]
    tilt: Tilt | None = None

    def read(self, x: Vectors) -> Coordinates:
        c = einsum(x, self.B, "... d_model, ... d_model rank -> ... rank")
        return c if (tilt := self.tilt) is None else c.addcmul(tilt.a, dot(tilt.g, x), value=-1)

    def write(self, c: Coordinates) -> Vectors:
        x = einsum(c, self.B, "... rank, ... d_model rank -> ... d_model")
        return x if (tilt := self.tilt) is None else x.addcmul(tilt.g, dot(tilt.a, c), value=-1)


@dataclass(frozen=True, eq=False)
class AnchoredBases:
    """Every bin's basis as it stands for prompts with the anchors u, each made on first use."""

    subspaces: Subspaces
    u: Vectors
    seed: int
    _made: dict[Bin, Basis | Complement] = field(default_factory=dict)

    def comes_after_p(self, bin: Bin) -> bool:
        """Whether h_P must be taken out before the bin is read. A tilted basis is blind to it."""
        cut = isinstance(bin, str) and bin in BINS and bin not in ("P", "random")
        return cut and not self.subspaces.method.tilts

    def __getitem__(self, bin: Bin) -> Basis | Complement:
        if check_bin(bin) not in self._made:
            self._made[bin] = self._make(bin)
        return self._made[bin]

    def _make(self, bin: Bin) -> Basis | Complement:
        if bin == "P":
            return Basis(rearrange(self.u, "... d_model -> ... d_model 1"))
        if bin in ("F", "F-static"):  # too wide to store a basis for
            last = CUT_AFTER[str(bin)]
            outside = self._anchor_after(last) if self.subspaces.reserves_anchor else None
            return Complement(self.subspaces.up_to(last, self.seed), outside)
        B, tilt = self.subspaces.basis(bin, self.seed), None
        if isinstance(bin, str) and bin in BINS and self.subspaces.method.tilts:
            v = self._anchor_after(CUT_AFTER[bin]) if bin in CUT_AFTER else self.u
            tilt = Tilt.away_from(v, B, self.subspaces.up_to(bin, self.seed))
        return Basis(B if B.ndim == 2 else rearrange(B, "layer d k -> layer 1 d k"), tilt)

    def _anchor_after(self, bin: str) -> Vectors:
        """The direction of what is left of u outside this bin and those before it."""
        return self[bin].tilt.w  # type: ignore[union-attr]
