"""What every model class offers: its sizes, its present state, its head and a pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from pdsf_lens.errors import Refusal
from pdsf_lens.models import alterations
from pdsf_lens.models.engine.cache import Cache, KeyValues
from pdsf_lens.models.fast.kernels import matmuls
from pdsf_lens.models.head import Head
from pdsf_lens.models.modules import without_hooks
from pdsf_lens.models.revisions import ORIGINS
from pdsf_lens.models.sites import POST, check_site, taps_at
from pdsf_lens.models.taps import KnownResid, Resid, Taps, tapped
from pdsf_lens.models.weights import Fingerprint, changed, fingerprint

EIGHT_BIT = (
    "8-bit layers choose their outliers over the whole batch, so a prompt's states would depend on "
    'the other prompts. Load it with quantization_config="4bit", or in bfloat16'
)
SETTINGS = {bool, int, float, str}
CODE = {FunctionType, BuiltinFunctionType, MethodType, partial}


def tolerance_of(dtype: torch.dtype) -> float:
    """How far rounding may move a state, relative to its norm, when the same weights run anew."""
    return 2e-3 if dtype.itemsize >= 4 else 0.1


@dataclass(frozen=True)
class Shortcuts:
    """The fast paths that a call takes. With none, rows take the passes of the model's `generate`.

    Args:
        share_passes: passes may be split, shared between rows and started above the first block.
        unwrap: a leaner replica runs in the model's place.
        sdpa: a bridge's attention runs through SDPA.
        kernels: linear layers take the CPU's fastest kernel.
        share_keys: gives a cache that holds each prompt once for all its rows, where that pays.
        stepper: gives what decodes in the place of a stream, or None where nothing pays.
    """

    share_passes: bool = False
    unwrap: bool = False
    sdpa: bool = False
    kernels: bool = False
    share_keys: Callable[..., Any] | None = None
    stepper: Callable[..., Any] | None = None


class Model(ABC):
    """One call's view of a decoder-only TransformerLens model, as it is at that call.

    Taps act at the `site` of their block. The tap under the key `top` sees the last block's output.
    """

    shortcuts = Shortcuts()
    embed_hook: str
    """The hook point that sees what `module.embed` returns."""
    ordinary: Any = True
    """Whether the cache holds keys and values and nothing else."""
    mid_feeds_skip = True
    """Whether what is written at `resid_mid` also goes past the MLP."""
    unwrappable: Any = False
    takes_sdpa: Any = False
    watches_overflow: Any = False
    """Whether each pass is checked for attention scores that overflow."""
    logit_scale = 1.0
    """What the model multiplies the unembedding's output by. The self-check measures it."""
    rope_switch: int | None = None
    """The length past which a pass takes other rotary frequencies at every position."""

    def __init__(self, module: Any, site: str = POST) -> None:
        self.given, module = module, module._modules.get("_orig_mod", module)  # if compiled
        self.module, self.cfg, self.tokenizer = module, module.cfg, module.tokenizer
        self.name = str(self.cfg.model_name)
        if self.tokenizer is None:
            raise self.unsupported("it has no tokenizer. Load or build it with one")
        if "blocks" not in module._modules:
            raise self.unsupported("it is not one stack of blocks")
        norm = module._modules.get("ln_final")
        if getattr(norm, "original_component", norm) is None:
            raise self.unsupported("it has no final norm, as in post-norm models like OPT-350m")
        self.n_layers, self.d_model = len(module.blocks), int(self.cfg.d_model)
        self.site, self.top = check_site(site), self.n_layers - (site == POST)
        self.layer_norm = str(self.cfg.normalization_type).startswith("LN")
        self.soft_cap = max(getattr(self.cfg, "output_logits_soft_cap", None) or 0, 0)
        self.context = self.cfg.n_ctx if self.cfg.n_ctx > 0 else 2**20
        weight = next(module.embed.parameters())
        self.dtype, self.dtype_name = weight.dtype, str(weight.dtype).removeprefix("torch.")
        self.device = torch.device(self.cfg.device) if weight.is_meta else weight.device
        self.autocast = self.device.type != "meta" and torch.is_autocast_enabled(self.device.type)
        cast = torch.get_autocast_dtype(self.device.type) if self.autocast else self.dtype
        # Quantised layers may compute in half precision, whatever the other weights' dtype.
        self.coarsest_dtype = torch.bfloat16 if self.quantization and cast.itemsize > 2 else cast
        self.tolerance = tolerance_of(self.coarsest_dtype)
        self.final_norm, self.unembedding = module.ln_final, module.unembed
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

    @abstractmethod
    def listed_stop_tokens(self) -> list[int | list[int] | None]:
        """The stop tokens that the model's configuration files name."""

    @abstractmethod
    def generate_inputs(self, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
        """What makes the model's own `generate` respect this left padding."""

    @abstractmethod
    def through_blocks(
        self,
        tokens: Tensor,
        mask: Tensor,
        cache: Cache,
        taps: Taps,
        entry: KnownResid | None,
        last: int,
    ) -> Resid:
        """`run`, with the taps on the blocks' outputs and without counting the new positions."""

    @abstractmethod
    def ignores_gaps(self, width: int) -> bool:
        """Whether masked positions inside rows this wide change nothing, as padding does not."""

    def run(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Bool[Tensor, "row pos"],
        cache: Cache,
        taps: Taps,
        entry: KnownResid | None = None,
        last: int | None = None,
    ) -> Resid:
        """The `resid_post` of the `last` block for the new tokens, which are added to the cache."""
        last = self.n_layers - 1 if last is None else last
        if self.site == POST:
            resid = self.through_blocks(tokens, mask, cache, taps, entry, last)
        else:
            resid = self._tapped_inside(tokens, mask, cache, taps)
        if isinstance(cache, KeyValues):
            cache.length += tokens.shape[1]
        return resid

    def _tapped_inside(self, tokens: Tensor, mask: Tensor, cache: Cache, taps: Taps) -> Resid:
        inside = [taps_at(self, layer, tap) for layer, tap in taps.items() if layer != self.top]
        named = {name: tap for found in inside for name, tap in found.items()}
        last = self.n_layers - 1
        top = {last: taps[self.top]} if self.top in taps else {}
        with tapped(self.points, named, first=[name for name in named if name.endswith(POST)]):
            return self.through_blocks(tokens, mask, cache, top, None, last)

    def new_cache(self, capacity: int, *, forgets: bool = False) -> Cache:
        """An empty cache for up to `capacity` positions."""
        return KeyValues(capacity, forgets=forgets)

    def in_transformers(self, tokens: Int[Tensor, "1 pos"]) -> Resid | None:
        """The last block's output by Transformers' own code, where that can be had."""
        return None

    def past_switch(self, length: int) -> bool:
        """Whether a prompt this long must be read in one pass, beside no shorter one."""
        return self.rope_switch is not None and length > self.rope_switch

    def room(self, length: int) -> int:
        """How many tokens can be generated after a prompt of this length."""
        ends = (end for end in (self.rope_switch, self.context) if end and end >= length)
        return min(ends, default=0) - length + 1

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """Every module by name, once."""
        seen: set[nn.Module] = set()
        prefixes = zip(self.roots, ("", "original_model"), strict=False)
        return {k: v for root, prefix in prefixes for k, v in root.named_modules(seen, prefix)}

    @cached_property
    def points(self) -> dict[str, nn.Module]:
        """TransformerLens's hook points, by name."""
        return self.module.hook_dict

    @cached_property
    def hooks(self) -> list[str]:
        """Each function that acts in a pass and is no part of the model, after where it acts."""
        found = [("every module", hook) for hook in alterations.global_hooks()]
        for name, module in self.modules.items():
            found += [(alterations.short_name(name), h) for h in alterations.hooks_on(module)]
        cast = [f"every module: autocast to {self.coarsest_dtype}"] * self.autocast
        return [f"{where}: {alterations.hook_name(hook)}" for where, hook in found] + cast

    @cached_property
    def outer_hooks(self) -> list[Any]:
        """The hooks that can see the logits of a whole pass, or the input of the final norm."""
        around = [
            m for name, m in self.modules.items() if name.partition(".")[0] == "original_model"
        ]
        hooks = (hook for m in (self.module, *around) for hook in alterations.hooks_on(m))
        return [*alterations.global_hooks(), *hooks]

    @cached_property
    def patched(self) -> bool:
        """Whether a method was replaced in a block or in the head. A replica might pass it by."""
        copied = nn.ModuleList([self.module.blocks, self.final_norm, self.unembedding])
        return alterations.patched(list(copied.modules()))

    @cached_property
    def spliced(self) -> dict[str, str]:
        """The class of each module that the user has put into the model, by where it is."""
        found = alterations.spliced(self.modules)
        return {alterations.short_name(name): type(module).__name__ for name, module in found}

    @cached_property
    def weights(self) -> Fingerprint:
        """A fingerprint of the weights."""
        return fingerprint(self.modules)

    @cached_property
    def signature(self) -> int:
        """What changes with the model's modules, code, settings or precision, but not weights."""
        configs = {id(c): c for m in self.modules.values() if (c := vars(m).get("config"))}
        kinds = dict.fromkeys(kind for m in self.modules.values() for kind in type(m).__mro__)
        holders = [self.cfg, *self.modules.values(), *configs.values(), *kinds]
        settings = [
            value
            for holder in holders
            for key, value in getattr(holder, "__dict__", {}).items()
            if type(value) in CODE or (type(value) in SETTINGS and key[0] != "_")
        ]
        parts = *map(id, self.modules.values()), *map(id, self.outer_hooks)
        return hash((*parts, *settings, self.coarsest_dtype, self.device, self.processed))

    @cached_property
    def quantization(self) -> str | None:
        """How the weights are quantised, if they are."""
        config = getattr(vars(self.module).get("original_model"), "config", None)
        if (how := getattr(config, "quantization_config", None)) is None:
            return "bitsandbytes, 4 bits" if getattr(self.cfg, "load_in_4bit", False) else None
        how = how if isinstance(how, dict) else how.to_dict()
        method = getattr(how["quant_method"], "value", how["quant_method"])
        return (
            f"{method}, 4 bits, {how['bnb_4bit_quant_type']}" if how.get("load_in_4bit") else method
        )

    def provenance(self) -> dict[str, Any]:
        """What is being run. A revision is given only while the weights are those loaded."""
        origin = ORIGINS.get(self.module)
        intact = origin is not None and not changed(origin.weights, self.weights, self.spliced)
        return {
            "model": self.name,
            "revision": origin.revision if origin and intact else None,
            "adapter": origin and origin.adapter,
            "dtype": self.dtype_name,
            "quantization": self.quantization,
            "device": str(self.device),
            "hooks": self.hooks,
            "spliced": self.spliced,
            **({} if self.site == POST else {"site": self.site}),
            "path": "fast" if self.shortcuts.share_passes else "plain",
        }

    def unhooked(self) -> "Model":
        """The model without the user's hooks. One that accelerate has placed cannot be copied."""
        placed = any("_hf_hook" in vars(module) for module in self.modules.values())
        altered = (self.hooks or self.spliced) and not placed
        return type(self)(without_hooks(self.module), self.site) if altered else self

    def unembedded(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """The output of the final norm and the unembedding, in float32."""
        logits = self._unembed(resid.to(self.head_device, self.dtype)[:, None])
        return logits[:, 0].float().to(self.device)

    def _unembed(self, resid: Resid) -> Float[Tensor, "row 1 d_vocab"]:
        with matmuls(self.shortcuts.kernels):
            return self.unembedding(self.final_norm(resid))

    def logits(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """Next-token logits in float32, from the last block's `resid_post`."""
        if self.outer_hooks:  # only a whole pass runs them, so give one this last block's output
            tokens = torch.ones(len(resid), 1, dtype=torch.long, device=self.device)
            with tapped(self.module.blocks, {self.n_layers - 1: lambda x: resid[:, None].to(x)}):
                return self.module(tokens)[:, 0].float().to(self.device)
        logits, cap = self.unembedded(resid), self.soft_cap
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return cap * (logits / cap).tanh() if cap else logits

    @cached_property
    def head_device(self) -> torch.device:
        """Where the final norm and the unembedding run."""
        weight = next(self.unembedding.parameters())
        return self.device if weight.is_meta else weight.device
