"""What every model class offers: its sizes, its head, and a pass through its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.engine.cache import Cache, KeyValues
from pdsf_lens.models.fast.onednn import matmuls
from pdsf_lens.models.head import Head

Resid = Float[Tensor, "row pos d_model"]
Taps = Mapping[int, Callable[[Resid], Resid]]
"""Callbacks on `resid_post`, by layer."""
KnownResid = tuple[int, Resid]
"""A layer and its known `resid_post`, so that the blocks up to it need not run."""


def tolerance_of(dtype: torch.dtype) -> float:
    """How far rounding may move a state, relative to its norm, when the same weights run anew."""
    return 2e-3 if dtype.itemsize >= 4 else 0.1


@dataclass(frozen=True)
class Shortcuts:
    """The fast paths that a call takes. With none, rows take the passes of the model's `generate`.

    Args:
        share_passes: passes may be split, shared between rows and started above the first block.
        unwrap, sdpa: a bridge's wrappers are left out, and attention runs through SDPA.
        onednn: linear layers run on oneDNN.
        record: puts a recorded decode step in the place of a stream.
    """

    share_passes: bool = False
    unwrap: bool = False
    sdpa: bool = False
    onednn: bool = False
    record: Callable[..., AbstractContextManager[Any]] | None = None


class Model(ABC):
    """One call's view of a decoder-only TransformerLens model."""

    shortcuts = Shortcuts()
    embed_hook: str
    """The hook point that sees what `module.embed` returns."""
    ordinary: Any = True
    """Whether the cache holds keys and values and nothing else."""
    logit_scale: Any = 1.0
    """What the model multiplies the unembedding's output by."""
    unwrappable: Any = False
    takes_sdpa: Any = False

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
        self.head, self.roots = Head(self), [module]  # all other modules lie under the roots

    def unsupported(self, reason: str) -> Refusal:
        """The error for a model that cannot be used."""
        return Refusal(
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
        entry: KnownResid | None = None,
    ) -> Resid:
        """The last block's `resid_post` for the new tokens, whose keys and values are cached."""

    def new_cache(self, capacity: int) -> Cache:
        """An empty cache for up to `capacity` positions."""
        return KeyValues(capacity)

    def unembed(self, normed: Float[Tensor, "row 1 d_model"]) -> Float[Tensor, "row 1 d_vocab"]:
        """The unembedding of states that have passed the final norm."""
        with matmuls(self.shortcuts.onednn):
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
