"""Captured states with their anchors and labels: all that geometry needs from a model."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens import storage
from pdsf_lens.arguments import Layers, as_list, blocks_of
from pdsf_lens.decomposition.methods import METHODS
from pdsf_lens.decomposition.vectors import unit, widened
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.activation_cache import last_states
from pdsf_lens.fitted.anchors import Anchor, given_tokens, processed_error, standard_tokens
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.sites import POST, check_site
from pdsf_lens.prompts import Prompts, PromptSet

# How many prompts are run or looked up again to check that a model fits a lens.
PROBES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Residuals:
    """States as they were captured, usually at each prompt's last token, with their anchors.

    Args:
        states: `[layer, prompt, d_model]`, or `[prompt, d_model]` for one layer.
        tokens: `[prompt]`, the ids of the anchors, which are taken to be the model's predictions.
        directions: `[prompt, d_model]`, the anchors' directions, of any length.
        groups: a label for each prompt.
        layers: the block that each row of `states` comes from, in a model of `n_layers`.
        layer_norm: whether the model is blind to a state's mean, so that `"exact"` removes it.
        site: where in each block the states are from. A lens on them reads and edits there.
        rows: where prompts give several states, the `prompt`, `position` and `token` of each, and
            a number for its `context`, which is equal where the tokens up to there are.
        anchors: the other anchors that were captured, by name.
        source: the model as it was run, and how the prompts were tokenized.
        top: the first few prompts' states at the last block, by which to recognise the model.
        copy: whether to copy the tensors, so that changing yours later changes nothing here.

    >>> states, directions = torch.randn(3, 40, 64), torch.randn(40, 64)
    >>> residuals = pdsf.Residuals(states, directions=directions, groups=list("abcd") * 10)
    >>> pdsf.fit(residuals).basis("D", 0).shape
    torch.Size([64, 12])
    """

    states: Float[Tensor, "layer prompt d_model"]
    tokens: Int[Tensor, "prompt"] | None = None
    directions: Float[Tensor, "prompt d_model"] | None = None
    groups: Sequence[Any] | None = None
    _: KW_ONLY
    layers: Sequence[int] = ()
    n_layers: int = 0
    layer_norm: bool = False
    prompts: PromptSet | None = None
    anchors: Mapping[str, Anchor] = field(default_factory=dict)
    source: Mapping[str, Any] = field(default_factory=dict)
    top: Float[Tensor, "probe d_model"] | None = None
    site: str = POST
    rows: pd.DataFrame | None = None
    copy: InitVar[bool] = True

    def __post_init__(self, copy: bool) -> None:
        def own(values: Any) -> Tensor:
            tensor = torch.as_tensor(values).detach()
            return tensor.clone() if copy else tensor

        states = widened(own(self.states))
        states = states.cpu() if states.is_mps else states  # which has no float64 for the fit
        states = states[None] if states.ndim == 2 else states
        if states.ndim != 3 or not states.numel():
            raise Refusal(f"states must be [layer, prompt, d_model]; got {list(states.shape)}.")
        layers = tuple(as_list(self.layers)) or tuple(range(len(states)))
        tidy = vars(self)  # frozen from here on
        tidy.update(states=states, layers=layers, n_layers=self.n_layers or max(layers) + 1)
        if self.prompts is not None:
            tidy["prompts"] = PromptSet.of(self.prompts)
        if self.groups is not None:
            tidy["groups"] = PromptSet(["-"] * len(labels := as_list(self.groups)), labels).groups
        elif self.prompts is not None and (groups := self.prompts.groups):
            tidy["groups"] = groups if self.rows is None else tuple(groups[p] for p in self.owners)
        if self.tokens is not None:
            tidy["tokens"] = own(self.tokens).to(states.device)
        if self.directions is not None:
            tidy["directions"] = own(self.directions).to(states)
        self._check()

    @property
    def owners(self) -> NDArray[np.int64]:
        """The prompt of each row."""
        return (
            np.arange(self.states.shape[1]) if self.rows is None else np.array(self.rows["prompt"])
        )

    @property
    def texts(self) -> list[str] | None:
        """The text of each row's prompt."""
        return None if self.prompts is None else [self.prompts.texts[p] for p in self.owners]

    @cached_property
    def distinct(self) -> NDArray[np.int64]:
        """The rows that repeat no earlier one."""
        if self.rows is not None:
            return np.flatnonzero(~self.rows["context"].duplicated())
        signature = torch.cat([self.states.norm(dim=-1), *self.states[..., :8].permute(2, 0, 1)])
        return np.flatnonzero(~pd.DataFrame(signature.T.cpu().numpy()).duplicated())

    @property
    def own_directions(self) -> bool:
        """Whether `directions` are the user's own, and no captured anchor's."""
        captured = (d for anchor in self.anchors.values() for d in anchor.directions.values())
        own = self.directions
        return own is not None and not any(torch.equal(own, d.to(own)) for d in captured)

    def held_anchors(self) -> Mapping[str, Anchor]:
        """The captured anchors by name; or, if `directions` are the user's own, only those."""
        if self.directions is None or not self.own_directions:
            return self.anchors
        return {
            "predicted": Anchor(self.tokens, dict.fromkeys(METHODS, unit(self.directions)), True)
        }

    def _check(self) -> None:
        (count, n, d), layers = self.states.shape, list(self.layers)
        if len(layers) != count or layers != sorted(set(layers) & set(range(self.n_layers))):
            raise Refusal(f"layers must name {count} blocks in rising order; got {layers}.")
        for name, shape in (("tokens", (n,)), ("directions", (n, d))):
            if (value := getattr(self, name)) is not None and value.shape != shape:
                raise Refusal(f"{name} must have shape {list(shape)}; got {list(value.shape)}.")
        check_site(self.site)
        for name in ("groups", "prompts" if self.rows is None else "rows"):
            if (value := getattr(self, name)) is not None and len(value) != n:
                raise Refusal(f"There are {n} states per layer but {len(value)} {name}.")
        if len(broken := (~self.states.sum(dim=-1).isfinite()).nonzero()):
            raise Refusal(
                f"Prompt {int(broken[0, 1])} has non-finite activations at layer "
                f"{layers[broken[0, 0]]}. Capture them again in float32 or bfloat16."
            )
        if self.directions is not None and not self.directions.isfinite().all():
            raise Refusal("directions has non-finite values. Check the unembedding.")

    @classmethod
    def of_model(
        cls,
        model: Model,
        states: Float[Tensor, "layer prompt d_model"],
        tokens: Mapping[str, Int[Tensor, "prompt"]],
        *,
        source: Mapping[str, Any],
        **labels: Any,
    ) -> Residuals:
        """States from `model`, with the directions of each named set of tokens."""
        anchors = {name: Anchor.of(model, ids) for name, ids in tokens.items()}
        labels |= {"n_layers": model.n_layers, "layer_norm": model.layer_norm, "anchors": anchors}
        labels["site"] = model.site
        directions, source = (
            anchors["predicted"].directions["exact"],
            {**model.provenance(), **source},
        )
        return cls(states, tokens["predicted"], directions, source=source, copy=False, **labels)

    @classmethod
    def from_cache(
        cls,
        cache: Any,
        model: Any = None,
        *,
        prompts: Prompts | None = None,
        mask: Tensor | None = None,
        positions: int | Sequence[int] | Tensor | None = None,
        tokens: Any = None,
        groups: Sequence[Any] | None = None,
        site: str = POST,
    ) -> Residuals:
        """Residuals from every `resid_post`, or every other `site`, in an `ActivationCache`.

        TransformerLens pads a list of texts on the right, where position −1 is padding. So for a
        padded batch say where each prompt ends: by the `prompts` that were run, an attention
        `mask`, or `positions`. `tokens` are the model's predictions, for a cache that lacks the
        last block.

        >>> _, cache = model.run_with_cache(list(prompts.texts))
        >>> residuals = pdsf.Residuals.from_cache(cache, prompts=prompts)
        >>> residuals.states.shape == (model.cfg.n_layers, len(prompts), model.cfg.d_model)
        True
        """
        adapter = wrap(getattr(cache, "model", None) if model is None else model, site)
        texts = None if prompts is None else PromptSet.of(prompts)
        with running(adapter):
            layers, states, final, encoding = last_states(cache, adapter, texts, mask, positions)
            named = {}
            if final is not None:
                keys = texts.texts if texts else [str(i) for i in range(states.shape[1])]
                named = standard_tokens(adapter, final, keys)
        if tokens is not None:
            given = given_tokens(adapter, tokens, states.shape[1])
            if not torch.equal(named.setdefault("predicted", given), given):
                raise Refusal(
                    "These tokens are not the model's predictions. To anchor on them, leave them "
                    "out here and call fit(model, residuals, anchor=tokens)."
                )
        if not named:
            raise Refusal(
                "The cache lacks the last block's resid_post, from which predictions are read. "
                "Cache that too, or pass the predictions as tokens=."
            )
        labels = {"layers": layers, "prompts": texts, "groups": groups}
        source = vars(encoding) if encoding else {}
        return cls.of_model(adapter, states, named, source=source, **labels)

    def at(self, layers: Layers) -> Residuals:
        """Only some of the layers."""
        blocks = blocks_of(layers, self.n_layers, self.layers)
        if len(blocks) == len(self.layers):
            return self
        rows, top = [self.layers.index(block) for block in blocks], self.top
        if top is None and self.site == POST and self.layers[-1] == self.n_layers - 1 > blocks[-1]:
            top = self.states[-1, :PROBES].clone()
        return replace(self, states=self.states[rows], layers=blocks, top=top, copy=False)

    def anchored(self, name: str, method: str) -> Residuals:
        """The same states, with `tokens` and `directions` those of another anchor or method."""
        held = self.held_anchors()
        if name == "none":
            return replace(self, tokens=None, directions=None, anchors=held, copy=False)
        if name not in held:
            raise Refusal(
                f"These residuals hold no {name} anchor. Choose from {[*held, 'none']}, or build "
                "them with directions=."
            )
        tokens, directions = held[name].tokens, held[name].directions
        if method not in directions:
            raise processed_error(self.source.get("model", "the model"))
        return replace(self, tokens=tokens, directions=directions[method], anchors=held, copy=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as tensors and plain values."""
        content = {f.name: getattr(self, f.name) for f in fields(self)}
        anchors = {name: vars(anchor) for name, anchor in self.anchors.items()}
        return content | {"anchors": anchors, "prompts": self.prompts and self.prompts.to_dict()}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Residuals:
        """The inverse of `to_dict`."""
        anchors = {name: Anchor(**anchor) for name, anchor in content["anchors"].items()}
        prompts = content["prompts"] and PromptSet.from_dict(content["prompts"])
        return cls(**{**content, "anchors": anchors, "prompts": prompts}, copy=False)

    def save(self, path: storage.PathLike) -> Path:
        """Save to one file, atomically.

        >>> pdsf.Residuals.load(lens.residuals.save("residuals.pdsf")).layers == lens.layers
        True
        """
        return storage.save(path, "Residuals", self.to_dict())

    @classmethod
    def load(cls, path: storage.PathLike) -> Residuals:
        """Open saved residuals on the CPU."""
        return cls.from_dict(storage.load(path, ["Residuals"])[1])

    def __repr__(self) -> str:
        (layers, n, d_model), noun = self.states.shape, "prompts" if self.rows is None else "rows"
        return f"Residuals({layers} layers × {n} {noun} × {d_model})"
