"""The PDSF fit: one cloud of states per layer, cut along its principal axes.

X is the states without each row's part along its own anchor. D spans X's first axes, S those of
Y = X − XDDᵀ, and F-topK those of Z = Y − YSSᵀ. Removing principal axes leaves the others as they
were, so one eigendecomposition of X gives all three.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.arguments import SEED
from pdsf_lens.geometry.frames import Frames
from pdsf_lens.geometry.parts import Parts
from pdsf_lens.geometry.pca import NOISE, Axes, centre, dot, rounded_ratio, window
from pdsf_lens.geometry.subspaces import RANK_BOUNDS, Subspaces
from pdsf_lens.geometry.threads import lazy


@dataclass(frozen=True)
class Cloud:
    """States with their anchors and labels. What is derived from them is computed once.

    `fixed` holds ranks that are not to follow the participation ratio.
    """

    states: Float[Tensor, "layer prompt d_model"]
    anchors: Float[Tensor, "prompt d_model"]
    exact: bool = True
    centred: bool = False
    fixed: Mapping[str, int | Int[Tensor, "layer"]] = field(default_factory=dict)
    groups: Int[Tensor, "prompt"] | None = None
    tokens: Int[Tensor, "prompt"] | None = None
    factors: Mapping[str, Int[Tensor, "prompt"]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.states.shape[1]

    @lazy
    def rest(self) -> Float[Tensor, "layer prompt d_model"]:
        """X, in float64."""
        along = dot(self.states, self.anchors).double()
        rest = self.states.to(torch.float64, copy=True)
        return rest.addcmul_(along, self.anchors.double(), value=-1)

    @lazy
    def axes(self) -> Axes:
        """The principal axes of X."""
        return Axes.of(self.rest)

    @lazy
    def ranks(self) -> dict[str, Int[Tensor, "layer"]]:
        """The ranks of D, S and F-topK. They leave room for an anchor and for the mean."""
        room = self.axes.rank.clamp_max(self.states.shape[-1] - 2)
        used = torch.zeros_like(room)
        ranks = {}
        for name, bounds in RANK_BOUNDS.items():
            adaptive = rounded_ratio(after(self.axes.variances, used), *bounds)
            ranks[name] = (room - used).clamp_max(self.fixed.get(name, adaptive))
            used = used + ranks[name]
        return ranks

    @property
    def starts(self) -> dict[str, Int[Tensor, "layer"]]:
        """The index of the principal axis at which D, S and F begin."""
        d, s = self.ranks["D"], self.ranks["S"]
        return {"D": torch.zeros_like(d), "S": d, "F": d + s}

    @lazy
    def bases(self) -> dict[str, Float[Tensor, "layer d_model rank"]]:
        """The padded bases of D, S and F-topK, in float64."""
        directions = self.axes.directions(int((self.starts["F"] + self.ranks["F-topK"]).max()))
        pairs = zip(self.ranks.items(), self.starts.values(), strict=True)
        return {name: window(directions, start, rank) for (name, rank), start in pairs}

    @lazy
    def subspaces(self) -> Subspaces:
        """The result of the fit."""
        bases = {name: basis.to(self.states) for name, basis in self.bases.items()}
        anchored = bool(self.anchors.any())
        return Subspaces(bases, self.states.mean(dim=1), self.exact, self.centred, anchored)

    @lazy
    def parts(self) -> Parts:
        """The states, split."""
        return Parts(self.states, Frames(self.subspaces, self.anchors, SEED))

    @lazy
    def unanchored(self) -> Cloud:
        """The same states cut to the same ranks by plain PCA, with no anchor removed."""
        return replace(self, anchors=torch.zeros_like(self.anchors), fixed=self.ranks)

    @lazy
    def plain_axes(self) -> Axes:
        """The principal axes of the states themselves."""
        return Axes.of(self.states)

    @lazy
    def anchor_axes(self) -> Axes:
        """The principal axes of the P parts."""
        return Axes.of(dot(self.states, self.anchors).double() * self.anchors)

    @lazy
    def pooled(self) -> Float[Tensor, "layer d_model rank"]:
        """Pooled P: the main axes of the P parts, as many as their participation ratio."""
        axes = self.anchor_axes
        return axes.basis(rounded_ratio(axes.variances, 1, len(self)).clamp_max(axes.rank))

    def cut(self, rest: Float[Tensor, "layer row d_model"]) -> dict[str, Tensor]:
        """XD, YS and Z of any rows: the untilted coordinates that the measures use."""
        d, s = self.bases["D"], self.bases["S"]
        in_d, in_s = rest @ d, rest @ s
        both = torch.cat([d, s], dim=-1)
        remainder = rest.baddbmm(torch.cat([in_d, in_s], dim=-1), both.mT, alpha=-1)
        # Where D and S hold all of the rows' variance, F is one vector and its cosines are noise.
        varies = centre(remainder).norm(dim=(-2, -1)) > NOISE * rest.norm(dim=(-2, -1))
        return {"D": in_d, "S": in_s, "F": remainder.mul_(varies[:, None, None])}

    def subset(self, rows: Int[Tensor, "kept"]) -> Cloud:
        """Some of the prompts, to be fitted anew at the same ranks."""
        rows = rows.to(self.states.device)
        return replace(
            self,
            states=self.states[:, rows],
            anchors=self.anchors[rows],
            fixed=self.ranks,
            groups=None if self.groups is None else self.groups[rows],
            tokens=None if self.tokens is None else self.tokens[rows],
            factors={name: levels[rows] for name, levels in self.factors.items()},
        )


def after(values: Float[Tensor, "layer k"], start: Int[Tensor, "layer"]) -> Float[Tensor, "l k"]:
    """Each layer's values from `start` on; earlier ones become zero."""
    return values * (torch.arange(values.shape[-1], device=values.device) >= start[:, None])


def group_means(
    rows: Float[Tensor, "*layer prompt d"], labels: Int[Tensor, "prompt"]
) -> Float[Tensor, "*layer prompt d"]:
    """Each row replaced by the mean of the rows that share its label."""
    _, index, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = rows.new_zeros(*rows.shape[:-2], len(sizes), rows.shape[-1]).index_add_(-2, index, rows)
    return (sums / sizes[:, None]).index_select(-2, index)
