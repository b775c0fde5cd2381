"""The adapter for `HookedTransformer`."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.utilities import get_attention_mask
from transformers import GenerationConfig

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import KnownResid, Model, Resid, Taps
from pdsf_lens.models.engine.cache import Cache, KeyValues
from pdsf_lens.models.fast.onednn import linear, matmuls
from pdsf_lens.models.revisions import commit_of

# Centring leaves a mean of rounding error, far below that of any trained matrix.
CENTRED = 1e-4


def _cache_entry(cache: KeyValues, layer: int) -> SimpleNamespace:
    """One layer of the cache, in the layout and with the names that attention expects."""

    def append(keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        so_far = cache.write(layer, keys.transpose(1, 2), values.transpose(1, 2))
        return tuple(heads.transpose(1, 2) for heads in so_far)

    return SimpleNamespace(append=append, past_keys=torch.empty(0, cache.length))


class Hooked(Model):
    """Runs a `HookedTransformer` block by block."""

    embed_hook = "hook_embed"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        if self.cfg.attention_dir != "causal":
            raise self.unsupported("its attention is not causal")

    @cached_property
    def processed(self) -> bool:
        if self.cfg.normalization_type.endswith("Pre"):
            return True
        tolerance = max(CENTRED, torch.finfo(self.dtype).eps / 16)
        columns, rows = self.module.W_U.detach().float(), self.module.W_E[:256].detach().float()
        unembed = columns.mean(dim=1).norm() / columns[:, :256].norm(dim=0).mean()
        return bool(unembed < tolerance or rows.mean(dim=1).abs().mean() < tolerance * rows.std())

    @property
    def revision(self) -> str | None:
        checkpoint = self.cfg.checkpoint_value
        if checkpoint is not None:
            return f"checkpoint {checkpoint}"
        return commit_of(self.module, self.cfg.tokenizer_name)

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

    def unembed(self, normed: Float[Tensor, "row 1 d_model"]) -> Float[Tensor, "row 1 d_vocab"]:
        if not self.shortcuts.share_passes:
            return super().unembed(normed)
        return linear(normed, self.module.W_U.T, self.module.b_U)  # the module copies W_U each call

    def run(
        self,
        tokens: Int[Tensor, "row new"],
        mask: Bool[Tensor, "row pos"],
        cache: Cache,
        taps: Taps,
        entry: KnownResid | None = None,
    ) -> Resid:
        assert isinstance(cache, KeyValues)
        model, ones = self.module, mask.long()
        embedded = model.hook_embed(model.embed(tokens))
        resid, positions = model.get_residual(
            embedded, cache.length, attention_mask=ones, tokens=tokens
        )
        for layer in range(entry[0] if entry else 0, self.n_layers):
            if entry and layer == entry[0]:
                resid = entry[1]
            else:
                device = model.blocks[layer].attn.W_O.device
                with matmuls(self.shortcuts.onednn):
                    resid = model.blocks[layer](
                        resid.to(device),
                        shortformer_pos_embed=None if positions is None else positions.to(device),
                        past_kv_cache_entry=_cache_entry(cache, layer),
                        attention_mask=ones.to(device),
                    )
            resid = taps[layer](resid) if layer in taps else resid
        cache.length += tokens.shape[1]
        return resid
