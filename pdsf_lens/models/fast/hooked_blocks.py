"""A replica of a `HookedTransformer` that runs its own code, without the copies that it makes.

At every pass, the original copies most of its weights into another layout. It also rotates all
cached keys again, and repeats them for each head of a group. The replica shares the weights, and
the user's model is never touched.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import components
from transformer_lens.components.mlps.gated_mlp import GatedMLP
from transformer_lens.utilities.attention import simple_attn_linear

from pdsf_lens.models.fast.kernels import few_rows
from pdsf_lens.models.modules import rebound, replica

Heads = Float[Tensor, "row pos head d_head"]
Pattern = Float[Tensor, "row head pos key"]
NORMS: dict[type, Any] = {
    components.LayerNorm: (F.layer_norm, ["w", "b"]),
    components.LayerNormPre: (F.layer_norm, []),
    components.RMSNorm: (F.rms_norm, ["w"]),
    components.RMSNormPre: (F.rms_norm, []),
}
# The weights that a module only ever transposes into a copy, and gives to `F.linear`.
TRANSPOSED: dict[type, tuple[str, ...]] = {
    components.Attention: ("W_O",),
    components.GroupedQueryAttention: ("W_O",),
    components.Unembed: ("W_U",),
    GatedMLP: ("W_gate", "W_in", "W_out"),
}


class _Uncopied(Tensor):
    """A weight that stays where it is, since a matrix product can read it in either layout."""

    def contiguous(self) -> Tensor:  # type: ignore[override]
        return self.as_subclass(Tensor)


def _by_heads(
    x: Float[Tensor, "row pos d_model"], weight: Float[Tensor, "head d_model d_head"], bias: Tensor
) -> Heads:
    """Queries, keys or values. Only for many rows does it pay to join the heads' weights first."""
    if len(rows := x.flatten(0, 1)) > few_rows(x.device):
        return simple_attn_linear(x, weight, bias)
    found = torch.baddbmm(bias[:, None], rows.expand(len(weight), -1, -1), weight)
    return rearrange(found, "head (row pos) d -> row pos head d", row=len(x))


class _Attention(components.AbstractAttention):
    """Caches keys once they are rotated, and lets a group's heads pass for positions."""

    def forward(self, *, past_kv_cache_entry: Any, attention_mask: Tensor, **inputs: Any) -> Tensor:
        entry, rotate = past_kv_cache_entry, super().apply_rotary

        def append(keys: Heads, values: Heads) -> tuple[Heads, Heads]:
            if self.cfg.positional_embedding_type == "rotary":
                keys = rotate(keys, entry.past_keys.shape[1], attention_mask)
            keys, values = entry.append(keys, values)
            vars(keys)["rotated"] = True
            return keys, values

        rotating = SimpleNamespace(past_keys=entry.past_keys, append=append)
        return super().forward(
            **inputs, past_kv_cache_entry=rotating, attention_mask=attention_mask
        )

    def apply_rotary(self, x: Heads, *place: Any) -> Heads:
        return x if hasattr(x, "rotated") else super().apply_rotary(x, *place)

    def calculate_attention_scores(self, q: Heads, k: Heads) -> Pattern:
        folded = rearrange(q, "row pos (head g) d -> row (g pos) head d", head=k.shape[2])
        scores = components.AbstractAttention.calculate_attention_scores(self, folded, k)
        return rearrange(scores, "row head (g pos) key -> row (head g) pos key", pos=q.shape[1])

    def calculate_z_scores(self, v: Heads, pattern: Pattern) -> Heads:
        folded = rearrange(pattern, "row (head g) pos key -> row head (g pos) key", head=v.shape[2])
        z = components.AbstractAttention.calculate_z_scores(self, v, folded)
        return rearrange(z, "row (g pos) head d -> row pos (head g) d", pos=pattern.shape[2])


@cache
def _attention(kind: Any) -> type:
    project = rebound(kind.calculate_qkv_matrices, simple_attn_linear=_by_heads)
    return type(kind.__name__, (_Attention, kind), {"calculate_qkv_matrices": project})


def _fused(norm: Any) -> Callable[[Tensor], Tensor] | None:
    """Torch's own norm, unless the module would broadcast its weights or promote their dtype."""
    function, names = NORMS[type(norm)]
    weights, dtype = [getattr(norm, name) for name in names], norm.cfg.dtype
    if any(w.dtype != dtype or w.shape != (norm.length,) for w in weights):
        return None
    return lambda x: function(x.to(dtype), x.shape[-1:], *weights, eps=norm.eps)


def lean(module: nn.Module) -> Any:
    """The replica of a module and of everything in it."""
    children = {name: lean(child) for name, child in module._modules.items() if child is not None}
    kind: Any = type(module)
    twin = replica(module, children)
    for name in TRANSPOSED.get(kind, ()):
        if name != "W_O" or not twin.cfg.use_attn_result:  # which multiplies by it in another way
            vars(twin)[name] = getattr(module, name).detach().as_subclass(_Uncopied)
    if kind in (components.Attention, components.GroupedQueryAttention):
        twin.__class__ = _attention(kind)
    if kind in NORMS and (fused := _fused(module)):
        vars(twin)["forward"] = fused
    return twin
