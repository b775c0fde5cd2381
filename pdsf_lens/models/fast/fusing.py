"""Fewer operators in an unwrapped block: for norms, GELU, rotary embeddings and attention."""

from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from pdsf_lens.models.engine.cache import Heads
from pdsf_lens.models.modules import rebound

ATTENTION = "pdsf_lens_sdpa"
ROTATE = "apply_rotary_pos_emb"


def _is_rms_norm(module: nn.Module) -> bool:
    """Whether a module runs the code of Llama's norm, which most later families have copied."""
    own, llamas = getattr(type(module).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return own is not None and (own.co_code, own.co_names) == (llamas.co_code, llamas.co_names)


class _CpuNorm(nn.Module):
    """An RMS norm in four operators, which on a CPU is faster than torch's own."""

    def __init__(self, weight: Float[Tensor, "d"], eps: float) -> None:
        super().__init__()
        root = weight.shape[-1] ** 0.5
        vars(self).update(weight=weight, _gain=weight * root, _floor=torch.tensor(eps**0.5 * root))

    def __call__(self, x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)
        return (x / lengths).mul_(self._gain)


def fused(module: Any) -> nn.Module | None:
    """A module that computes the same formula in fewer operators, if there is one."""
    if type(module) is NewGELUActivation:
        return nn.GELU(approximate="tanh")
    if not _is_rms_norm(module):
        return None
    if module.weight.is_cpu and module.weight.dtype == torch.float32:
        return _CpuNorm(module.weight, module.variance_epsilon)
    norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon, elementwise_affine=False)
    norm._parameters["weight"] = module.weight
    return norm


class _Rotation:
    """A model's rotary embedding, which at a decode step is one matrix for each row.

    That matrix is what the model's own function makes of the identity, and serves every layer.
    """

    def __init__(self, rotate: Callable[..., tuple[Heads, Heads]]) -> None:
        self._rotate = rotate
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def __call__(self, query: Heads, key: Heads, *angles: Tensor, **options: Any) -> Any:
        if options or len(angles) != 2 or query.ndim != 4 or query.shape[2] != 1:
            return self._rotate(query, key, *angles, **options)
        if angles[0] not in self._known:
            eye = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
            eye = eye[:, None].expand(len(angles[0]), -1, -1, -1)
            self._known[angles[0]] = self._rotate(eye, eye[:, :1], *angles)[0][:, :, 0]
        matrix: Float[Tensor, "row d_head d_head"] = self._known[angles[0]]
        return tuple((heads.squeeze(2) @ matrix).unsqueeze(2) for heads in (query, key))


@cache
def _rotation(rotate: Callable[..., tuple[Heads, Heads]]) -> _Rotation:
    return _Rotation(rotate)


def with_quick_rotation(replica: nn.Module) -> nn.Module:
    """The replica, whose `forward` finds `_Rotation` where it looks up the rotary embedding."""
    forward: Any = type(replica).forward
    if isinstance(forward, FunctionType) and ROTATE in forward.__code__.co_names:
        own = rebound(forward, **{ROTATE: _rotation(forward.__globals__[ROTATE])})
        vars(replica)["forward"] = MethodType(own, replica)
    return replica


def attention(
    module: nn.Module, query: Heads, keys: Heads, values: Heads, mask: Tensor | None, **options: Any
) -> tuple[Float[Tensor, "row pos head d_head"], None]:
    """SDPA that never copies the keys and values which a group of query heads shares."""
    if mask is None or mask.shape[1] != 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, keys, values, mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if (shared := getattr(keys, "shared_prompts", None)) is not None:
        return shared.attend(module.layer_idx, query * scale, keys, values, mask), None
    if query.shape[2] == 1:  # a group's heads can pass for positions
        query = rearrange(query, "row (head group) 1 d -> row head group d", head=keys.shape[1])
        if mask.is_cpu and mask.dtype == query.dtype == torch.float32:  # where this is quicker
            z = mask.add(query @ keys.mT, alpha=scale).softmax(dim=-1) @ values
        else:
            z = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return rearrange(z, "row head group d -> row 1 (head group) d"), None
    if query.is_cpu:  # a GPU would fall back on its slowest kernel for this
        z = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
        return z.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, keys, values, mask, **options)


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
