"""A fit: residuals, and the bases that were found in them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from importlib import metadata
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import Layers, blocks_of
from pdsf_lens.decomposition.fit_and_split import Bases, bases_along, fit_bases
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import rank_of, stack_padded
from pdsf_lens.decomposition.subspaces import RANK_BOUNDS, Subspaces
from pdsf_lens.decomposition.sums import Sums
from pdsf_lens.decomposition.vectors import unit
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.chunks import over_chunks
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.models.sites import POST

# Three points are the fewest that span a plane, which is the narrowest D.
MIN_PROMPTS = 3


@cache
def _versions() -> dict[str, str]:
    names = ("pdsf-lens", "transformer-lens", "transformers", "torch")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _set_name(residuals: Residuals) -> str | None:
    return residuals.prompts.name if residuals.prompts else None


def checked_ranks(ranks: Mapping[str, int] | None) -> dict[str, int]:
    """The user's ranks, if they are counts for D, S or F-topK."""
    if not isinstance(ranks, Mapping | None) or not all(
        bin in RANK_BOUNDS and isinstance(rank, Integral) and rank >= 1
        for bin, rank in (ranks or {}).items()
    ):
        raise Refusal(
            f'ranks maps D, S or F-topK to a whole number from 1, as in {{"D": 12}}; got {ranks!r}.'
        )
    return {bin: int(rank) for bin, rank in (ranks or {}).items()}


def check_variety(distinct: int, given: int) -> None:
    """Refuse prompts that are too few, or too alike, to vary."""
    if distinct < MIN_PROMPTS:
        alike = " (the rest are identical)" if distinct < given else ""
        raise Refusal(
            f"D and S are cuts of variance across prompts, so a fit needs at least {MIN_PROMPTS} "
            f"different prompts; got {distinct}{alike}. About 40 or more fill every bin."
        )


@dataclass(frozen=True, eq=False)
class Fit:
    """Anchored residuals with their bases. `ranks` has only those that the user fixed.

    `dynamic` has F-dynamic for the blocks at which it has been fitted, and `dynamic_fits` how.
    If the bases were carried over to these residuals, `origin` is the fit that found them.
    `own_bins` has the user's named directions by block.

    Where the residuals are not all that the bases were found in, `mean` and `extent` describe what
    was. Those of a `bare` fit only serve to recognise the model.
    """

    residuals: Residuals
    method: Method
    anchor: str
    ranks: Mapping[str, int]
    bases: Bases
    versions: Mapping[str, str] = field(default_factory=_versions)
    dynamic: Mapping[int, Float[Tensor, "d_model rank"]] = field(default_factory=dict)
    dynamic_fits: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    origin: Fit | None = None
    own_bins: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict)
    mean: Float[Tensor, "layer d_model"] | None = None
    extent: Mapping[str, Any] = field(default_factory=dict)
    bare: bool = False

    @classmethod
    def of(
        cls,
        residuals: Residuals,
        method: str,
        anchor: str,
        ranks: Mapping[str, int],
        sums: Sums | None = None,
    ) -> Fit:
        """Anchor the residuals, and fit every layer: to `sums`, if they are a sample of those."""
        check_variety(n := residuals.states.shape[1], n)
        choices = Method.named(method, layer_norm=residuals.layer_norm)
        fit = cls(residuals.anchored(anchor, method), choices, anchor, ranks, bases={})

        def fit_chunk(blocks: Sequence[int]) -> Bases:
            if sums is not None:
                return bases_along(sums.axes(fit.rows(blocks)), ranks)
            return fit_bases(fit.states(blocks), fit.directions, ranks)

        found = list(over_chunks(fit_chunk, fit.layers, residuals.states))
        bases = {b: stack_padded([f[b] for f in found]).to(residuals.states) for b in RANK_BOUNDS}
        if not bases["D"].any():
            check_variety(1, n)
        for bin, rank in ranks.items():
            if (least := int(rank_of(bases[bin]).min())) < rank:
                warn(f"{bin} has rank {least}, not {rank}, where the prompts span no more.")
        if sums is None:
            return replace(fit, bases=bases)
        mean, extent = sums.mean.to(residuals.states), {"fitted_rows": sums.count}
        return replace(fit, bases=bases, mean=mean, extent=extent)

    def on(self, residuals: Residuals) -> Fit:
        """The same bases over other residuals of the same layers."""
        anchored = residuals.anchored(self.anchor, self.method.name)
        bases = {bin: basis.to(anchored.states) for bin, basis in self.bases.items()}
        return replace(
            self, residuals=anchored, bases=bases, origin=self.origin or self, bare=False
        )

    @property
    def held(self) -> Residuals:
        """The residuals of the user's prompts."""
        if self.bare:
            raise Refusal(
                "This lens was saved without its residuals, which this call needs. Give it states "
                "with lens.on(prompts), or use a lens that has its own."
            )
        return self.residuals

    @property
    def layers(self) -> tuple[int, ...]:
        """The fitted blocks."""
        return tuple(self.residuals.layers)

    def blocks(self, layers: Layers) -> list[int]:
        """The fitted blocks that `layers` means."""
        return blocks_of(layers, self.residuals.n_layers, self.layers)

    def block(self, layer: Any) -> int:
        """The one fitted block that `layer` means."""
        if len(blocks := self.blocks(layer)) != 1:
            raise Refusal(f"Give one layer here; got {layer!r}.")
        return blocks[0]

    def rows(self, blocks: Sequence[int]) -> list[int]:
        """Where these blocks lie along the layer axis."""
        return [self.layers.index(block) for block in blocks]

    @cached_property
    def directions(self) -> Float[Tensor, "prompt d_model"]:
        """The prompts' unit anchors; zero when there is no anchor."""
        given, like = self.residuals.directions, self.residuals.states[0]
        return torch.zeros_like(like) if given is None else unit(self.method.visible(given))

    def states(self, blocks: Sequence[int]) -> Float[Tensor, "layer prompt d_model"]:
        """The prompts' states as the method sees them."""
        return self.method.visible(self.held.states[self.rows(blocks)])

    def subspaces(self, blocks: Sequence[int]) -> Subspaces:
        """These blocks' bases, without F-dynamic."""
        rows = self.rows(blocks)
        bases = {bin: basis[rows] for bin, basis in self.bases.items()}
        mean = self.method.visible(self.fitted_mean[rows])
        own = {name: [held.get(block) for block in blocks] for name, held in self.own_bins.items()}
        return Subspaces(bases, mean, self.method, self.anchor != "none", own=own)

    @cached_property
    def fitted_mean(self) -> Float[Tensor, "layer d_model"]:
        """The mean of the states that the bases were found in."""
        found = self.origin or self
        mean = found.residuals.states.mean(dim=1) if found.mean is None else found.mean
        return mean.to(self.residuals.states)

    def fitted_on(self) -> dict[str, Any]:
        """The name and size of what the bases were found in."""
        fitted = (self.origin or self).residuals
        rows = {} if fitted.rows is None else {"fitted_rows": len(fitted.rows)}
        count = len(fitted.prompts or fitted.owners)
        return {"fitted_on": _set_name(fitted), "fitted_prompts": count, **rows, **self.extent}

    def commonest_anchors(self) -> dict[str, float]:
        """The most frequent anchor tokens, each with its share of the rows."""
        anchor = None if self.bare else self.residuals.anchors.get(self.anchor)
        return anchor.commonest() if anchor else {}

    def provenance(self, run: Mapping[str, Any] | None = None, **settings: Any) -> dict[str, Any]:
        """Where a result comes from: the model as it was `run`, and the call's settings."""
        fitted, source = (self.origin or self).residuals, {**self.residuals.source, **(run or {})}
        differing = {
            key: was
            for key, was in fitted.source.items()
            if source.get(key) != was and key != "rows"
        }
        return {
            **({} if fitted.site == POST else {"site": fitted.site}),
            **deepcopy(source),
            **({"fitted_under": deepcopy(differing)} if differing else {}),
            **({"carried_to": _set_name(self.residuals)} if self.origin else {}),
            "n_layers": self.residuals.n_layers,
            "method": self.method.name,
            "anchor": self.anchor,
            "commonest_anchors": self.commonest_anchors(),
            "ranks": dict(self.ranks),
            **self.fitted_on(),
            **({"own_bins": list(self.own_bins)} if self.own_bins else {}),
            **({"F-dynamic": dict(self.dynamic_fits)} if self.dynamic_fits else {}),
            **settings,
            "fitted_with": dict(self.versions),
            "versions": dict(_versions()),
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything, as tensors and plain values."""
        content = {f.name: getattr(self, f.name) for f in fields(self)}
        plain = {"residuals": self.residuals.to_dict(), "method": self.method.name}
        return content | plain | {"origin": self.origin and self.origin.to_dict()}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Fit:
        """The inverse of `to_dict`."""
        residuals = Residuals.from_dict(content["residuals"])
        method = Method.named(content["method"], layer_norm=residuals.layer_norm)
        origin = cls.from_dict(content["origin"]) if content.get("origin") else None
        return cls(**{**content, "residuals": residuals, "method": method, "origin": origin})
