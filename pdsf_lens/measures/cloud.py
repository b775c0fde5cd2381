"""What a measure is given: a few layers' states with their labels, and the steps of their fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition import fit_and_split as pdsf
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import Axes, centre, rank_of, rounded_ratio
from pdsf_lens.decomposition.subspaces import PARTS, Subspaces
from pdsf_lens.decomposition.vectors import NOISE, dot
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.fit import Fit


@dataclass(frozen=True)
class Cloud:
    """States with their anchors and labels. Controls change some of them, and fit again.

    `fixed` holds the ranks that the user chose. A cloud that is made from a `whole` one, by leaving
    out prompts or anchors, is cut at the ranks of the whole. If the bases were `carried` over,
    nothing is fitted again, and the axes of their `origin` serve in place of the cloud's own.
    `owners` has each row's prompt, and `lengths` counts its characters and words, or its tokens.
    """

    blocks: Sequence[int]
    states: pdsf.States
    anchors: pdsf.Anchors
    method: Method
    fixed: pdsf.Ranks
    groups: Int[Tensor, "prompt"] | None
    tokens: Int[Tensor, "prompt"] | None
    factors: Mapping[str, Int[Tensor, "prompt"]]
    owners: Int[Tensor, "prompt"]
    lengths: Float[Tensor, "prompt k"] | None = None
    own_bins: Mapping[str, Any] = field(default_factory=dict)
    carried: pdsf.Bases | None = None
    origin: Cloud | None = None
    whole: Cloud | None = None

    @classmethod
    def of(cls, fit: Fit, blocks: Sequence[int]) -> Cloud:
        """A fit's states at these blocks."""
        held, device = fit.held, fit.residuals.states.device
        groups = None
        if held.groups is not None:
            groups = torch.tensor(pd.factorize(pd.Series(held.groups))[0], device=device)
        owners = torch.from_numpy(held.owners).to(device)
        levels = held.prompts.factors if held.prompts else {}
        factors = {name: torch.tensor(values).to(owners)[owners] for name, values in levels.items()}
        sizes = [(len(text), len(text.split())) for text in held.prompts or ()]
        sizes = sizes if held.rows is None else held.rows[["position"]].to_numpy().tolist()
        lengths = torch.tensor(sizes, dtype=torch.float64, device=device) if sizes else None
        fitted = fit.subspaces(blocks)
        fixed: pdsf.Ranks = fit.ranks
        if fit.extent:  # the residuals are a sample of those that set the ranks
            fixed = {bin: fitted.rank(bin) for bin in fitted.bases}
        labels = groups, held.tokens, factors, owners, lengths, fitted.own
        cloud = cls(blocks, fit.states(blocks), fit.directions, fit.method, fixed, *labels)
        if fit.origin is None:
            return cloud
        origin = None if fit.origin.bare else cls.of(fit.origin, blocks)
        return replace(
            cloud, carried={b: v.double() for b, v in fitted.bases.items()}, origin=origin
        )

    def __len__(self) -> int:
        return self.states.shape[1]

    @property
    def _origin(self) -> Cloud:
        if self.origin is None:
            raise Refusal(
                "This measure, or one of its controls, needs the residuals that the bases were "
                "fitted on, and the lens was saved without them. Use a lens that has them."
            )
        return self.origin

    @property
    def bins(self) -> tuple[str, ...]:
        """The four parts, and the user's named directions."""
        return (*PARTS, *self.own_bins)

    @cached_property
    def rest(self) -> pdsf.States:
        """X, in float64."""
        return pdsf.without_anchors(self.states, self.anchors)

    @cached_property
    def axes(self) -> Axes:
        """The principal axes of X."""
        return self._origin.axes.over(self.rest) if self.carried else Axes.of(self.rest)

    @cached_property
    def ranks(self) -> dict[str, Int[Tensor, "layer"]]:
        """The ranks of D, S and F-topK."""
        if self.carried:
            return {bin: rank_of(basis) for bin, basis in self.carried.items()}
        return pdsf.choose_ranks(self.axes, self.whole.ranks if self.whole else self.fixed)

    @cached_property
    def bases(self) -> pdsf.Bases:
        """The padded bases of D, S and F-topK, in float64."""
        return self.carried or pdsf.cut_axes(self.axes, self.ranks)

    @cached_property
    def subspaces(self) -> Subspaces:
        """The result of the fit."""
        mean, anchored = self.states.mean(dim=1), bool(self.anchors.any())
        return Subspaces(self.bases, mean, self.method, anchored, own=self.own_bins)

    @cached_property
    def parts(self) -> pdsf.Parts:
        """The states, split."""
        return pdsf.split(self.states, self.subspaces, self.anchors)

    @cached_property
    def unanchored(self) -> Cloud:
        """The same states cut to the same ranks by plain PCA, with no anchor removed."""
        plain = replace(self, anchors=torch.zeros_like(self.anchors), whole=self)
        if not self.carried:
            return plain
        origin = self._origin.unanchored
        return replace(
            plain, origin=origin, carried={b: v.to(self.rest) for b, v in origin.bases.items()}
        )

    @cached_property
    def plain_axes(self) -> Axes:
        """The principal axes of the states themselves."""
        return Axes.of(self.states)

    @cached_property
    def anchor_axes(self) -> Axes:
        """The principal axes of the P parts."""
        return Axes.of(dot(self.states, self.anchors).double() * self.anchors)

    @cached_property
    def pooled_rank(self) -> Int[Tensor, "layer"]:
        """The participation ratio of the P parts, rounded."""
        if self.whole:
            return self.whole.pooled_rank
        axes = self.anchor_axes
        return rounded_ratio(axes.variances, 1, len(self)).clamp_max(axes.rank)

    @cached_property
    def pooled(self) -> Float[Tensor, "layer d_model rank"]:
        """Pooled P: the main axes of the P parts."""
        return self.anchor_axes.basis(self.pooled_rank)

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
            whole=self,
            owners=self.owners[rows],
            groups=None if self.groups is None else self.groups[rows],
            tokens=None if self.tokens is None else self.tokens[rows],
            lengths=None if self.lengths is None else self.lengths[rows],
            factors={name: levels[rows] for name, levels in self.factors.items()},
        )


def group_means(
    rows: Float[Tensor, "*layer prompt d"], labels: Int[Tensor, "prompt"]
) -> Float[Tensor, "*layer prompt d"]:
    """Each row replaced by the mean of the rows that share its label."""
    _, index, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = rows.new_zeros(*rows.shape[:-2], len(sizes), rows.shape[-1]).index_add_(-2, index, rows)
    return (sums / sizes[:, None]).index_select(-2, index)


def energy_of(rows: Float[Tensor, "layer prompt d"]) -> Float[Tensor, "layer"]:
    """The sum of the rows' squared lengths."""
    return torch.linalg.vector_norm(rows, dim=-1).double().square().sum(dim=-1)
