"""A fit: residuals, the bases found in them, and the model that they came from, if it is there."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import metadata
from numbers import Integral
from typing import Any, Literal, TypeVar

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import Layers, blocks_of, whole_number
from pdsf_lens.experiments.anchors import (
    METHODS,
    Anchor,
    anchor_name,
    given_tokens,
    processed_error,
    standard_tokens,
)
from pdsf_lens.experiments.residuals import Residuals
from pdsf_lens.geometry.cloud import Cloud
from pdsf_lens.geometry.pca import rank_of, unit
from pdsf_lens.geometry.subspaces import RANK_BOUNDS, Subspaces, visible
from pdsf_lens.geometry.threads import side_by_side
from pdsf_lens.models.base import Model, tolerance_of
from pdsf_lens.models.capture import capture
from pdsf_lens.models.head import Head
from pdsf_lens.models.loading import wrap
from pdsf_lens.models.text import Encoding
from pdsf_lens.prompts import PromptSet

# Three points are the fewest that span a plane, which is the narrowest D.
MIN_PROMPTS = 3
# Numbers in one chunk of layers: on a CPU what stays in the processor's cache, else 1 GB.
CHUNK = {"cpu": 3 * 2**17, "accelerator": 2**27}
# With more prompts than this, one layer keeps every core busy.
SMALL = 512
# How many prompts are run or looked up again to check that a model fits a lens.
PROBES = 8
T = TypeVar("T")


@cache
def _versions() -> dict[str, str]:
    names = ("pdsf-lens", "transformer-lens", "transformers", "torch")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def stack_padded(bases: Sequence[Float[Tensor, "layer d_model _"]]) -> Float[Tensor, "l d_model k"]:
    """Join bases along the layer axis, padding the narrower ones with zero columns."""
    widest = max(1, *(basis.shape[-1] for basis in bases))
    return torch.cat([F.pad(basis, (0, widest - basis.shape[-1])) for basis in bases])


def check_settings(method: str, ranks: Mapping[str, int] | None) -> None:
    """Refuse an unknown method, and ranks that are not counts for D, S or F-topK."""
    if method not in METHODS:
        raise ValueError(f'Unknown method {method!r}. Choose "exact" or "paper".')
    if not isinstance(ranks, Mapping | None) or not all(
        bin in RANK_BOUNDS and isinstance(rank, Integral) and rank >= 1
        for bin, rank in (ranks or {}).items()
    ):
        raise ValueError(
            f'ranks maps D, S or F-topK to a whole number from 1, as in {{"D": 12}}; got {ranks!r}.'
        )


def capture_residuals(
    module: Any,
    prompts: PromptSet,
    *,
    method: str,
    layers: Layers,
    chat: bool | Literal["auto"],
    prepend_bos: bool | None,
) -> Residuals:
    """Run the prompts, and keep what the fit and every standard anchor need."""
    model = wrap(module)
    if method == "paper" and model.processed:
        raise processed_error(model.name)
    blocks = blocks_of(layers, model.n_layers, range(model.n_layers))
    encoding = Encoding.choose(model, chat, prepend_bos)
    ids = encoding.encode(model, prompts)
    _check_variety(len(set(ids)), len(ids))
    with model.running():
        states, final = capture(model, ids, blocks)
        tokens = standard_tokens(model, final, prompts.texts)
    labels = {"layers": blocks, "prompts": prompts}
    return Residuals.of_model(model, states, tokens, source=vars(encoding), **labels)


def for_model(
    residuals: Residuals, module: Any, chat: bool | Literal["auto"], prepend_bos: bool | None
) -> Residuals:
    """Residuals with what they did not know taken from the model and from `fit`'s options."""
    model, source = wrap(module), dict(residuals.source)
    # Unless told otherwise, texts were run as `run_with_cache` runs them: with no template.
    asked = Encoding.choose(
        model, source.get("chat", False) if chat == "auto" else chat, prepend_bos
    )
    stated = {"chat": chat != "auto", "prepend_bos": prepend_bos is not None}
    for name, value in vars(asked).items():
        if stated[name] and source.setdefault(name, value) != value:
            raise ValueError(
                f"These residuals were captured with {name}={source[name]}. Leave it out."
            )
    if residuals.held_anchors() is not residuals.anchors:  # the user's own directions
        source.pop("model", None)
    residuals = replace(residuals, source=source)
    if "model" in source or residuals.states.shape[-1] != model.d_model:
        return residuals
    anchors = residuals.held_anchors()
    if not anchors and residuals.tokens is not None:
        tokens = given_tokens(model, residuals.tokens, len(residuals.tokens))
        anchors = {"predicted": Anchor.of(Head(model), tokens, raw=not model.processed)}
    depth = max(residuals.n_layers, model.n_layers)
    return replace(residuals, anchors=anchors, n_layers=depth, layer_norm=model.layer_norm)


def _check_variety(distinct: int, given: int) -> None:
    if distinct < MIN_PROMPTS:
        alike = " (the rest are identical)" if distinct < given else ""
        raise ValueError(
            f"D and S are cuts of variance across prompts, so a fit needs at least {MIN_PROMPTS} "
            f"different prompts; got {distinct}{alike}. About 40 or more fill every bin."
        )


@dataclass(frozen=True, eq=False)
class Fit:
    """What a lens holds. `dynamic` gains each layer's F-dynamic when that is first used."""

    residuals: Residuals
    method: str
    anchor: str
    ranks: Mapping[str, int]
    module: Any = None
    versions: Mapping[str, str] = field(default_factory=_versions)
    bases: dict[str, Float[Tensor, "layer d_model rank"]] = field(default_factory=dict)
    dynamic: dict[int, Float[Tensor, "d_model rank"]] = field(default_factory=dict)
    dynamic_fits: dict[int, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        residuals: Residuals,
        method: str,
        anchor: Any,
        ranks: Mapping[str, int] | None,
        module: Any,
    ) -> Fit:
        """Anchor the residuals and fit every layer."""
        name, n = anchor_name(anchor), residuals.states.shape[1]
        _check_variety(n, n)
        if name == "given" and not isinstance(anchor, str):
            if module is None:
                raise ValueError("Looking tokens up needs the model: use fit(model, residuals).")
            model = wrap(module)
            given = Anchor.of(Head(model), given_tokens(model, anchor, n), raw=not model.processed)
            residuals = replace(residuals, anchors={**residuals.held_anchors(), name: given})
        fixed = {bin: int(rank) for bin, rank in (ranks or {}).items()}
        fit = cls(residuals.anchored(name, method), method, name, fixed, module)
        found = list(fit.over_chunks(lambda chunk: fit.cloud(chunk).subspaces.bases, fit.layers))
        fit.bases.update({bin: stack_padded([f[bin] for f in found]) for bin in RANK_BOUNDS})
        if not fit.bases["D"].any():
            _check_variety(1, n)
        for bin, rank in fixed.items():
            if (least := int(rank_of(fit.bases[bin]).min())) < rank:
                message = f"{bin} has rank {least}, not {rank}, where the prompts span no more."
                warnings.warn(message, stacklevel=3)
        return fit

    @property
    def layers(self) -> tuple[int, ...]:
        """The fitted blocks."""
        return tuple(self.residuals.layers)

    @property
    def centred(self) -> bool:
        """Whether states lose their mean over `d_model`."""
        return self.method == "exact" and self.residuals.layer_norm

    def blocks(self, layers: Layers) -> list[int]:
        """The fitted blocks that `layers` means."""
        return blocks_of(layers, self.residuals.n_layers, self.layers)

    def block(self, layer: Any) -> int:
        """The one fitted block that `layer` means."""
        if len(blocks := self.blocks(layer)) != 1:
            raise ValueError(f"Give one layer here; got {layer!r}.")
        return blocks[0]

    def rows(self, blocks: Sequence[int]) -> list[int]:
        """Where these blocks lie along the layer axis."""
        return [self.layers.index(block) for block in blocks]

    def over_chunks(self, work: Callable[[Sequence[int]], T], blocks: Sequence[int]) -> Iterator[T]:
        """Run `work` on the blocks, in as many chunks as keep each small."""
        (_, n, d), on_cpu = self.residuals.states.shape, self.residuals.states.is_cpu
        size = CHUNK["cpu" if on_cpu else "accelerator"] // (n * d)
        chunks = [blocks[i : i + max(1, size)] for i in range(0, len(blocks), max(1, size))]
        return side_by_side(work, chunks) if on_cpu and n <= SMALL else map(work, chunks)

    @cached_property
    def directions(self) -> Float[Tensor, "prompt d_model"]:
        """The fitted prompts' unit anchors; zero when there is no anchor."""
        given, like = self.residuals.directions, self.residuals.states[0]
        return (
            torch.zeros_like(like) if given is None else unit(visible(given, centred=self.centred))
        )

    @cached_property
    def _labels(self) -> dict[str, Any]:
        residuals, device = self.residuals, self.residuals.states.device
        groups = residuals.groups and pd.factorize(pd.Series(residuals.groups))[0]
        factors = residuals.prompts.factors if residuals.prompts else {}
        return {
            "groups": None if groups is None else torch.tensor(groups, device=device),
            "factors": {name: torch.tensor(v, device=device) for name, v in factors.items()},
            "tokens": residuals.tokens,
        }

    def states(self, blocks: Sequence[int]) -> Float[Tensor, "layer prompt d_model"]:
        """The fitted prompts' states as the method sees them."""
        return visible(self.residuals.states[self.rows(blocks)], centred=self.centred)

    def cloud(self, blocks: Sequence[int]) -> Cloud:
        """These blocks' states, ready to be cut and measured."""
        exact, states = self.method == "exact", self.states(blocks)
        return Cloud(states, self.directions, exact, self.centred, self.ranks, **self._labels)

    def subspaces(self, blocks: Sequence[int]) -> Subspaces:
        """These blocks' bases, without F-dynamic."""
        rows = self.rows(blocks)
        bases = {bin: basis[rows] for bin, basis in self.bases.items()}
        anchored = self.residuals.directions is not None
        return Subspaces(bases, self._means[rows], self.method == "exact", self.centred, anchored)

    @cached_property
    def _means(self) -> Float[Tensor, "layer d_model"]:
        return visible(self.residuals.states.mean(dim=1), centred=self.centred)

    def anchored_on_tokens(self, head: Head) -> bool:
        """Whether the fitted anchors are their tokens' directions, as new prompts' will be."""
        tokens, model = self.residuals.tokens, head.model
        if tokens is None:
            return self.anchor == "none"
        looked_up = head.directions(tokens[:PROBES], raw=self.method == "paper").to(self.directions)
        return bool(
            (looked_up - self.directions[:PROBES]).norm(dim=-1).max() <= self.tolerance(model)
        )

    def tolerance(self, model: Model) -> float:
        """How far rounding, in the fit or in `model`, may move a state relative to its norm."""
        fitted_in = getattr(torch, self.residuals.source.get("dtype", model.dtype_name))
        return max(model.tolerance, tolerance_of(fitted_in))

    def model(self) -> Model:
        """The model's adapter, for work that cannot be done from the residuals alone."""
        if self.module is None:
            raise ValueError(
                "This lens has no model, and this call runs one. Use Lens.load(path, model) or "
                "fit(model, residuals)."
            )
        return wrap(self.module)

    @contextmanager
    def running(self) -> Iterator[Model]:
        """The model, ready for passes."""
        model = self.model()
        with model.running():
            yield model

    def encode(
        self, model: Model, prompts: PromptSet, new_tokens: int = 1
    ) -> list[tuple[int, ...]]:
        """Tokenize as the fit did."""
        new_tokens = whole_number("max_new_tokens", new_tokens)
        source = self.residuals.source
        encoding = Encoding.choose(model, source.get("chat", False), source.get("prepend_bos"))
        return encoding.encode(model, prompts, new_tokens=new_tokens)

    def provenance(self, **settings: Any) -> dict[str, Any]:
        """Where a result comes from, with the settings of the call that made it."""
        prompts = self.residuals.prompts
        return {
            **self.residuals.source,
            "n_layers": self.residuals.n_layers,
            "method": self.method,
            "anchor": self.anchor,
            "ranks": dict(self.ranks),
            "fitted_on": prompts and prompts.name,
            "fitted_prompts": self.residuals.states.shape[1],
            **({"F-dynamic": dict(self.dynamic_fits)} if self.dynamic_fits else {}),
            **settings,
            "fitted_with": dict(self.versions),
            "versions": dict(_versions()),
        }
