"""What every model class offers: its sizes, its head, and a pass through its blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.models.cache import Cache, KeyValues
from pdsf_lens.models.linear import FastMatmuls
from pdsf_lens.models.modules import has_user_hooks

Resid = Float[Tensor, "row pos d_model"]
Taps = Mapping[int, Callable[[Resid], Resid]]
"""Callbacks on `resid_post`, by layer."""
Entry = tuple[int, Resid]
"""A layer and its known `resid_post`, so that the blocks up to it need not run."""

# Whether each model's fast path reproduced its own forward pass.
_VERDICTS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def tolerance_of(dtype: torch.dtype) -> float:
    """How far rounding may move a state, relative to its norm, when the same weights run anew."""
    return 2e-3 if dtype.itemsize >= 4 else 0.1


class Model(ABC):
    """A decoder-only TransformerLens model.

    When `fast`, passes may be split, shared between rows and started above the first block. When
    not, because the user has hooks on it or its cache is unusual, every row takes the passes that
    the model's own `generate` would make.
    """

    embed_hook: str
    """The hook point that sees what `module.embed` returns."""

    def __init__(self, module: Any) -> None:
        self.module, self.cfg, self.tokenizer = module, module.cfg, module.tokenizer
        self.name = str(self.cfg.model_name)
        if self.tokenizer is None:
            raise self.unsupported("it has no tokenizer. Load or build it with one")
        if not (hasattr(module, "blocks") and hasattr(module, "ln_final")):
            raise self.unsupported("it is not one stack of blocks with a final norm")
        self.n_layers, self.d_model = len(module.blocks), int(self.cfg.d_model)
        self.layer_norm = str(self.cfg.normalization_type).startswith("LN")
        weight = next(module.embed.parameters())
        self.dtype, self.tolerance = weight.dtype, tolerance_of(weight.dtype)
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self.device = torch.device(self.cfg.device) if weight.is_meta else weight.device
        self.fast = False

    def unsupported(self, reason: str) -> ValueError:
        """The error for a model that cannot be used."""
        return ValueError(
            f"Unsupported model {self.name}: {reason}. pdsf_lens needs a decoder-only language "
            "model with a key-value cache, such as pdsf_lens.load('gpt2')."
        )

    @property
    @abstractmethod
    def processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""

    @property
    @abstractmethod
    def revision(self) -> str | None:
        """The Hub commit of the weights, where it is known."""

    @abstractmethod
    def listed_stop_tokens(self) -> list[int | list[int] | None]:
        """The stop tokens that the model's configuration files name."""

    @abstractmethod
    def generate_inputs(self, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
        """What makes the model's own `generate` respect this left padding."""

    @abstractmethod
    def run(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Bool[Tensor, "row pos"],
        cache: Cache,
        taps: Taps,
        entry: Entry | None = None,
    ) -> Resid:
        """The last block's `resid_post` for the new tokens, whose keys and values are cached."""

    def new_cache(self, capacity: int) -> Cache:
        """An empty cache for up to `capacity` positions."""
        return KeyValues(capacity)

    @property
    def roots(self) -> list[torch.nn.Module]:
        """The modules under which all others lie."""
        return [self.module]

    @property
    def ordinary(self) -> bool:
        """Whether the cache holds keys and values and nothing else."""
        return True

    @property
    def logit_scale(self) -> float:
        """What the model multiplies the unembedding's output by."""
        return 1.0

    def capturable(self, capacity: int) -> bool:
        """Whether a decode step over this many positions can have fixed shapes."""
        return False

    def unembed(self, normed: Float[Tensor, "row 1 d_model"]) -> Float[Tensor, "row 1 d_vocab"]:
        """The unembedding of states that have passed the final norm."""
        with FastMatmuls():
            return self.module.unembed(normed)

    def logits(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """Next-token logits in float32, from the last block's `resid_post`."""
        norm = self.module.ln_final
        logits = self.unembed(norm(resid.to(self.head_device, self.dtype)[:, None]))[:, 0].float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        cap = getattr(self.cfg, "output_logits_soft_cap", None) or 0
        return (cap * (logits / cap).tanh() if cap > 0 else logits).to(self.device)

    @cached_property
    def head_device(self) -> torch.device:
        """Where the final norm and the unembedding run."""
        weight = next(self.module.unembed.parameters())
        return self.device if weight.is_meta else weight.device

    @contextmanager
    def running(self) -> Iterator[None]:
        """Choose the path, and switch off gradients and dropout until the block ends."""
        modules = {module for root in self.roots for module in root.modules()}
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                self.fast = not has_user_hooks(modules) and self._verdict()
                yield
        finally:
            for module in training:
                module.training = True

    def _verdict(self) -> bool:
        """Try the fast path once per model, then the plain one, against the model's own forward."""
        if self.module not in _VERDICTS:
            tokens = torch.arange(1, 5, device=self.device)[None]
            expected = self.module(tokens)[:, -1].float().to(self.device)
            self.fast = self.ordinary
            if not (self.fast and self._reproduces(tokens, expected)):
                self.fast = False
                if not self._reproduces(tokens, expected):
                    raise self.unsupported("cached decoding does not reproduce its forward pass")
            _VERDICTS[self.module] = self.fast
        return _VERDICTS[self.module]

    def _reproduces(self, tokens: Int[Tensor, "1 pos"], expected: Float[Tensor, "1 v"]) -> bool:
        mask, cache = torch.ones_like(tokens, dtype=torch.bool), self.new_cache(tokens.shape[1])
        self.run(tokens[:, :-1], mask[:, :-1], cache, {})
        error = self.logits(self.run(tokens[:, -1:], mask, cache, {})[:, -1]) - expected
        rounding = 16 * torch.finfo(self.dtype).eps * expected.norm()
        # Non-finite weights pass here, to be reported with the layer at which they show.
        return not error.norm() > 0.01 * (expected - expected.mean()).norm() + rounding
