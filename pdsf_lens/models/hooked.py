"""The adapter for `HookedTransformer`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.utilities import get_attention_mask
from transformers import GenerationConfig

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.cache import Cache, KeyValues
from pdsf_lens.models.fast.hooked_blocks import lean
from pdsf_lens.models.fast.kernels import matmuls
from pdsf_lens.models.taps import KnownResid, Resid, Taps, last_output

# Centring leaves a mean of rounding error, far below that of any trained matrix.
CENTRED = 1e-4


class _HookedCache(list[SimpleNamespace]):
    """Our cache, in the layout and with the names that a `HookedTransformer` expects."""

    def __init__(self, cache: KeyValues, mask: Int[Tensor, "row pos"], cfg: Any) -> None:
        heads = cfg.n_key_value_heads or cfg.n_heads
        past = torch.empty(()).expand(len(mask), cache.length, heads, cfg.d_head)  # for its shape
        self.append_attention_mask = lambda new: mask

        def append(layer: int, keys: Tensor, values: Tensor) -> list[Tensor]:
            so_far = cache.write(layer, keys.transpose(1, 2), values.transpose(1, 2))
            return [heads.transpose(1, 2) for heads in so_far]

        layers = range(cfg.n_layers)
        super().__init__(SimpleNamespace(append=partial(append, i), past_keys=past) for i in layers)


class Hooked(Model):
    """Runs a `HookedTransformer` block by block."""

    embed_hook = "hook_embed"

    def __init__(self, module: Any, site: str) -> None:
        super().__init__(module, site)
        if self.cfg.attention_dir != "causal":
            raise self.unsupported("its attention is not causal")
        self.watches_overflow = self.coarsest_dtype == torch.float16

    @cached_property
    def processed(self) -> bool:
        if self.cfg.normalization_type.endswith("Pre"):
            return True
        tolerance = max(CENTRED, torch.finfo(self.dtype).eps / 16)
        columns, rows = self.module.W_U.detach().float(), self.module.W_E[:256].detach().float()
        unembed = columns.mean(dim=1).norm() / columns[:, :256].norm(dim=0).mean()
        return bool(unembed < tolerance or rows.mean(dim=1).abs().mean() < tolerance * rows.std())

    def listed_stop_tokens(self) -> list[int | list[int] | None]:
        if not self.cfg.tokenizer_name:
            return []
        try:
            config = GenerationConfig.from_pretrained(
                self.cfg.tokenizer_name, local_files_only=True
            )
        except OSError:  # many models have no such file
            return []
        return [config.eos_token_id]

    def generate_inputs(self, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
        # `generate` takes no mask and infers one from the ids, so find the flag that gives ours.
        for prepend_bos in (False, True):
            if torch.equal(
                get_attention_mask(self.tokenizer, tokens, prepend_bos, "left") > 0, mask
            ):
                return {"prepend_bos": prepend_bos}
        raise Refusal(
            "A prompt starts with the padding token, which HookedTransformer.generate would mask. "
            "Remove it from the prompt, or use lens.generate."
        )

    @cached_property
    def unwrappable(self) -> bool:
        """With these settings, attention takes other routes."""
        unusual = self.cfg.n_devices > 1 or self.cfg.load_in_4bit or self.cfg.use_dynamic_ntk_rope
        return not (unusual or self.patched)

    @cached_property
    def _lean(self) -> Any:
        return lean(self.module)

    @cached_property
    def _lean_head(self) -> nn.Module:
        return lean(nn.Sequential(self.final_norm, self.unembedding))

    def _unembed(self, resid: Resid) -> Float[Tensor, "row 1 d_vocab"]:
        if self.patched or not self.shortcuts.share_passes:
            return super()._unembed(resid)
        with matmuls(self.shortcuts.kernels):
            return self._lean_head(resid)

    def through_blocks(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Bool[Tensor, "row pos"],
        cache: Cache,
        taps: Taps,
        entry: KnownResid | None,
        last: int,
    ) -> Resid:
        assert isinstance(cache, KeyValues)
        model = self._lean if self.shortcuts.unwrap else self.module
        ones, start = mask.long(), tokens
        options: dict[str, Any] = {"attention_mask": ones[:, cache.length :]}
        if entry is not None:
            layer, start = entry[0], taps[entry[0]](entry[1]) if entry[0] in taps else entry[1]
            options = {"attention_mask": ones, "start_at_layer": layer + 1}
            if self.cfg.positional_embedding_type == "shortformer":
                options["shortformer_pos_embed"] = model.pos_embed(tokens, cache.length, ones)
        forward = partial(
            model, start, past_kv_cache=_HookedCache(cache, ones, self.cfg), **options
        )
        with (
            matmuls(self.shortcuts.kernels),
            self._refusing_overflow(model, mask[:, cache.length :]),
        ):
            there = entry is not None and entry[0] == last
            return start if there else last_output(forward, model.blocks, taps, last)

    def ignores_gaps(self, width: int) -> bool:
        by_column = ("use_logn_attn", "use_dynamic_ntk_rope")
        unusual = any(getattr(self.cfg, name, False) for name in by_column)
        alibi = self.cfg.positional_embedding_type == "alibi"
        return width <= (self.cfg.window_size or self.context) and not (alibi or unusual)

    @contextmanager
    def _refusing_overflow(self, model: Any, real: Bool[Tensor, "row new"]) -> Iterator[None]:
        """Where attention scores overflow float16, the model silently attends to nothing."""
        lost: list[Tensor] = []

        def pdsf_tap(point: Any, inputs: Any, pattern: Float[Tensor, "row head new pos"]) -> None:
            if pattern.shape[::2] == real.shape:  # and not that of a pass inside a tap
                empty = ~inputs[0].any(dim=-1).all(dim=1).to(real.device)
                lost.append((empty & real).any())

        with ExitStack() as stack:
            for block in model.blocks if self.watches_overflow else ():
                if (point := getattr(block.attn, "hook_pattern", None)) is not None:
                    stack.enter_context(point.register_forward_hook(pdsf_tap))
            yield
        if lost and torch.stack(lost).any():
            raise Refusal(
                f"The attention scores of {self.name} overflow in float16, which makes its states "
                "wrong. Load it in float32 or bfloat16."
            )
