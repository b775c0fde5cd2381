"""The adapter for `TransformerBridge`.

Transformers owns the loop over blocks, and with it the masks and rotary embeddings. So a pass runs
a replica of the model in which each block sits behind a gate that can skip it, tap it or stop.
"""

import copy
import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import EIGHT_BIT, Model
from pdsf_lens.models.engine.cache import Cache, Heads, KeyValues
from pdsf_lens.models.fast import fusing
from pdsf_lens.models.fast.kernels import matmuls
from pdsf_lens.models.fast.rerouting import linear_layers, rerouted
from pdsf_lens.models.fast.unwrapping import BLOCKS, bare, needless_wrappers, unwrapped
from pdsf_lens.models.modules import replica
from pdsf_lens.models.self_check import refuse_known_faults
from pdsf_lens.models.taps import Arrived, KnownResid, Resid, Taps, last_output

# What configurations call a limit on how far back attention looks.
WINDOWS = ("sliding_window", "attention_chunk_size")


class _CacheLayer(DynamicLayer):
    """One layer of our cache, as Transformers expects it."""

    def __init__(self, cache: KeyValues, layer: int) -> None:
        super().__init__()
        self._cache, self._layer, self.is_initialized = cache, layer, True

    def update(self, keys: Heads, values: Heads, *_: Any, **__: Any) -> tuple[Heads, Heads]:
        return self._cache.write(self._layer, keys, values)

    def get_seq_length(self) -> int:
        return self._cache.length


class _OwnCache(transformers.DynamicCache):
    """The model's own cache, for layers that keep more than keys and values."""

    drop_share = KeyValues.drop_share

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        self.reorder_cache(rows)


@dataclass
class _Route:
    """What the gates do in the current pass."""

    taps: Taps = field(default_factory=dict)
    entry: KnownResid | None = None
    last: int = 0
    tuples: bool = False  # whether this model's blocks return tuples


class _Gate(nn.Module):
    def __init__(self, block: nn.Module, layer: int, route: _Route, *, kernels: bool) -> None:
        super().__init__()
        vars(self).update(_block=block, _layer=layer, _route=route, _kernels=kernels)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def forward(self, resid: Resid, *args: Any, **kwargs: Any) -> Any:
        route, layer, extras = self._route, self._layer, (None,)
        if route.entry is None or layer > route.entry[0]:
            with matmuls(self._kernels):
                output = self._block(resid, *args, **kwargs)
            route.tuples = isinstance(output, tuple)
            resid, extras = (output[0], output[1:]) if route.tuples else (output, extras)
        elif layer == route.entry[0]:
            resid = route.entry[1]
        if layer in route.taps:
            resid = route.taps[layer](resid)
        if layer == route.last:
            raise Arrived(resid)
        return (resid, *extras) if route.tuples else resid


class Bridged(Model):
    """Runs a `TransformerBridge` through the Transformers model inside it."""

    embed_hook = "embed.hook_out"
    mid_feeds_skip = False

    def __init__(self, module: Any, site: str) -> None:
        super().__init__(module, site)
        self.inner = (module := self.module).original_model
        if not isinstance(self.inner, transformers.GenerationMixin):
            raise self.unsupported("it does not generate text through Transformers")
        if self.inner.config.is_encoder_decoder:
            raise self.unsupported("it has an encoder")
        self._takes = inspect.signature(self.inner.forward).parameters
        if "past_key_values" not in self._takes:
            raise self.unsupported("it keeps no keys and values")
        self._config = self.inner.config.get_text_config()
        self._route, self.roots = _Route(), [module, self.inner]
        self._replicas: dict[tuple[bool, bool], nn.Module] = {}
        refuse_known_faults(self._config, processed=self.processed)
        if getattr(self.inner, "is_loaded_in_8bit", False):
            raise Refusal(f"Unsupported model {self.name}: {EIGHT_BIT}.")
        # A pass runs the modules of the Transformers model, whatever the bridge's names hold.
        paths = (module.real_components[name][0] for name in ("ln_final", "unembed"))
        self.final_norm, self.unembedding = map(self.inner.get_submodule, paths)
        rope = getattr(self._config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self.rope_switch = rope["original_max_position_embeddings"]
        elif rope.get("rope_type") == "dynamic":  # whose frequencies change with every later token
            self.context = min(self.context, self._config.max_position_embeddings)

    @cached_property
    def processed(self) -> bool:
        return bool(self.module._weights_processed)

    @cached_property
    def ordinary(self) -> bool:
        layers = transformers.DynamicCache(config=self.inner.config).layers
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)

    def listed_stop_tokens(self) -> list[int | list[int] | None]:
        configs = self._config, self.inner.generation_config
        return [getattr(config, "eos_token_id", None) for config in configs]

    def generate_inputs(self, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
        return {"prepend_bos": False, "attention_mask": mask.long()}

    def new_cache(self, capacity: int, *, forgets: bool = False) -> Cache:
        return (
            KeyValues(capacity, forgets=forgets)
            if self.shortcuts.share_passes
            else _OwnCache(config=self.inner.config)
        )

    @cached_property
    def unwrappable(self) -> bool:
        """Processed weights live in the wrappers."""
        known = all(type(block).__name__ in BLOCKS for block in self.module.blocks)
        return known and not self.patched and not self.processed

    @cached_property
    def _needless(self) -> set[nn.Module]:
        return needless_wrappers(self)

    @cached_property
    def takes_sdpa(self) -> bool:
        capped = getattr(self.inner.config, "attn_logit_softcapping", None)
        able = self.unwrappable and getattr(self.inner, "_supports_sdpa", False) and not capped
        return able and all(getattr(b, "attn", None) in self._needless for b in self.module.blocks)

    def ignores_gaps(self, width: int) -> bool:
        rope = getattr(self._config, "rope_parameters", None) or {}
        by_length = rope.get("rope_type") in ("dynamic", "longrope")
        window = min(getattr(self._config, name, None) or self.context for name in WINDOWS)
        return (
            self._is_standard
            and "position_ids" in self._takes
            and width <= window
            and not by_length
        )

    @cached_property
    def _is_standard(self) -> bool:
        """Whether the model makes its masks, and calls attention, in Transformers' usual way."""
        return getattr(self.inner, "_supports_attention_backend", False)

    def _replica(self) -> nn.Module:
        """The model with gates, copied only along the way from its root to its blocks."""
        unwrap, config = self.shortcuts.unwrap, copy.deepcopy(self._config)
        config.output_attentions = config.output_hidden_states = False
        if self.shortcuts.sdpa:
            config._attn_implementation = fusing.ATTENTION if self._is_standard else "sdpa"
        configs = {id(self._config): config}
        kernels = self.shortcuts.kernels and not unwrap  # unwrapped layers call it themselves
        blocks = [
            unwrapped(b, self._needless, configs) if unwrap else b for b in self.module.blocks
        ]
        gates = nn.ModuleList(
            _Gate(block, i, self._route, kernels=kernels) for i, block in enumerate(blocks)
        )

        def rebuild(module: nn.Module, path: list[str]) -> nn.Module:
            if not path:
                return gates
            child = rebuild(module.get_submodule(path[0]), path[1:])
            twin = replica(module, {path[0]: child})
            if vars(twin).get("config") is self._config:
                vars(twin)["config"] = config
            return twin

        return rebuild(self.inner, self.module.real_components["blocks"][0].split("."))

    def through_blocks(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Bool[Tensor, "row pos"],
        cache: Cache,
        taps: Taps,
        entry: KnownResid | None,
        last: int,
    ) -> Resid:
        ours, new = isinstance(cache, KeyValues), tokens.shape[1]
        if ours and new == 1 and self.ignores_gaps(mask.shape[1]):
            # Transformers would wait for the device while it builds this mask.
            shown, hidden = self._mask_values
            added = torch.where(mask, shown, hidden)[:, None, None]
            position = mask[:, :-1].sum(dim=-1, keepdim=True)
            return self.segment(tokens, added, position, cache, taps, entry, last)
        ones = mask.long()
        positions = (ones.cumsum(dim=-1) - 1).clamp_min(0)[:, -new:]
        if ours:
            return self.segment(tokens, ones, positions, cache, taps, entry, last)
        inputs = self._inputs(ones, positions, cache) | {"output_attentions": False}
        with self._with_kernels():
            resid = last_output(
                partial(self.module, tokens, **inputs), self.module.blocks, taps, last
            )
        if self.ordinary and cache.get_seq_length() != mask.shape[1]:  # type: ignore[attr-defined]
            raise self.unsupported("its key-value cache stays empty. Use transformers>=5.9,<5.24")
        return resid

    def _with_kernels(self) -> AbstractContextManager[Any]:
        """Our kernels for a plain pass. Processed weights are not all held by linear layers."""
        if self.shortcuts.kernels and not (self.processed or self.patched):
            return rerouted(self._linear_layers)
        return matmuls(self.shortcuts.kernels)

    @cached_property
    def _linear_layers(self) -> list[nn.Module]:
        return linear_layers(self.modules.values())

    @cached_property
    def _mask_values(self) -> tuple[Tensor, ...]:
        values = [0, torch.finfo(self.dtype).min]
        return torch.tensor(values, dtype=self.dtype, device=self.device).unbind()

    def _unembed(self, resid: Resid) -> Tensor:
        return self._bare_head(resid) if self.shortcuts.unwrap else super()._unembed(resid)

    @cached_property
    def _bare_head(self) -> nn.Module:
        return unwrapped(nn.Sequential(self.final_norm, self.unembedding), self._needless, {})

    def _inputs(self, mask: Tensor, positions: Tensor, cache: Any) -> dict[str, Any]:
        inputs = {"attention_mask": mask, "past_key_values": cache, "use_cache": True}
        return inputs | {"position_ids": positions} if "position_ids" in self._takes else inputs

    def in_transformers(self, tokens: Int[Tensor, "1 pos"]) -> Resid | None:
        placed = any("_hf_hook" in vars(module) for module in self.modules.values())
        if placed or self.hooks or self.spliced:
            return None
        inner = bare(self.inner)
        blocks = inner.get_submodule(self.module.real_components["blocks"][0])
        return last_output(
            partial(inner, tokens, output_attentions=False), blocks, {}, self.n_layers - 1
        )

    def segment(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Tensor,
        positions: Int[Tensor, "row new"],
        cache: Any,
        taps: Taps,
        entry: KnownResid | None,
        last: int,
    ) -> Resid:
        """The `resid_post` of block `last`, running only the blocks after the entry."""
        if (shortcuts := (self.shortcuts.unwrap, self.shortcuts.sdpa)) not in self._replicas:
            self._replicas[shortcuts] = self._replica()
        layers = [_CacheLayer(cache, layer) for layer in range(self.n_layers)]
        inputs = self._inputs(mask, positions, transformers.Cache(layers=layers))
        route = self._route
        outer = route.taps, route.entry, route.last  # a tap may make passes of its own
        route.taps, route.entry, route.last = taps, entry, last
        try:
            self._replicas[shortcuts](tokens, **inputs)
        except Arrived as arrived:
            return arrived.args[0]
        finally:
            route.taps, route.entry, route.last = outer
        raise self.unsupported("its forward pass does not run its blocks in turn")
