"""A fit: residuals, and the bases that were found in them."""

from __future__ import annotations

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
from pdsf_lens.decomposition.fit_and_split import Bases, fit_bases
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import rank_of, stack_padded
from pdsf_lens.decomposition.subspaces import RANK_BOUNDS, Subspaces
from pdsf_lens.decomposition.vectors import unit
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.chunks import over_chunks
from pdsf_lens.fitted.residuals import Residuals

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

    @classmethod
    def of(cls, residuals: Residuals, method: str, anchor: str, ranks: Mapping[str, int]) -> Fit:
        """Anchor the residuals, and fit every layer."""
        check_variety(n := residuals.states.shape[1], n)
        choices = Method.named(method, layer_norm=residuals.layer_norm)
        bare = cls(residuals.anchored(anchor, method), choices, anchor, ranks, bases={})

        def fit_chunk(blocks: Sequence[int]) -> Bases:
            return fit_bases(bare.states(blocks), bare.directions, ranks)

        found = list(over_chunks(fit_chunk, bare.layers, residuals.states))
        bases = {b: stack_padded([f[b] for f in found]).to(residuals.states) for b in RANK_BOUNDS}
        if not bases["D"].any():
            check_variety(1, n)
        for bin, rank in ranks.items():
            if (least := int(rank_of(bases[bin]).min())) < rank:
                warn(f"{bin} has rank {least}, not {rank}, where the prompts span no more.")
        return replace(bare, bases=bases)

    def on(self, residuals: Residuals) -> Fit:
        """The same bases over other residuals of the same layers."""
        anchored = residuals.anchored(self.anchor, self.method.name)
        bases = {bin: basis.to(anchored.states) for bin, basis in self.bases.items()}
        return replace(self, residuals=anchored, bases=bases, origin=self.origin or self)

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
        return self.method.visible(self.residuals.states[self.rows(blocks)])

    def subspaces(self, blocks: Sequence[int]) -> Subspaces:
        """These blocks' bases, without F-dynamic."""
        rows = self.rows(blocks)
        bases = {bin: basis[rows] for bin, basis in self.bases.items()}
        return Subspaces(bases, self._means[rows], self.method, self.anchor != "none")

    @cached_property
    def _means(self) -> Float[Tensor, "layer d_model"]:
        fitted = (self.origin or self).residuals.states
        return self.method.visible(fitted.mean(dim=1)).to(self.residuals.states)

    def provenance(self, run: Mapping[str, Any] | None = None, **settings: Any) -> dict[str, Any]:
        """Where a result comes from: the model as it was `run`, and the call's settings."""
        fitted, source = (self.origin or self).residuals, {**self.residuals.source, **(run or {})}
        differing = {key: was for key, was in fitted.source.items() if source.get(key) != was}
        return {
            **deepcopy(source),
            **({"fitted_under": deepcopy(differing)} if differing else {}),
            **({"carried_to": _set_name(self.residuals)} if self.origin else {}),
            "n_layers": self.residuals.n_layers,
            "method": self.method.name,
            "anchor": self.anchor,
            "ranks": dict(self.ranks),
            "fitted_on": _set_name(fitted),
            "fitted_prompts": fitted.states.shape[1],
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
