"""A bridge's Transformers model without the bridge's wrappers.

The wrappers exist to expose hook points, and they compute attention eagerly. With no hook to
serve, a replica made of the modules that they wrap gives the same numbers through SDPA. It shares
the weights, and the user's model is never touched.
"""

from typing import Any

from torch import nn
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformers.pytorch_utils import Conv1D

from pdsf_lens.models.fast import fusing
from pdsf_lens.models.fast.kernels import Linear
from pdsf_lens.models.modules import replica

BLOCKS = {"BlockBridge", "ParallelBlockBridge"}
# Wrappers that compute with the wrapped module's own weights. Others, such as those that split a
# joint QKV matrix, keep copies that the user may have changed, so they stay.
TRANSPARENT = BLOCKS | {
    "GatedMLPBridge",
    "LinearBridge",
    "MLPBridge",
    "MoEBridge",
    "NormalizationBridge",
    "PositionEmbeddingsAttentionBridge",
    "RMSNormalizationBridge",
    "UnembeddingBridge",
}


def unwrapped(module: Any, configs: dict[int, Any], *, unwrap: bool = True) -> nn.Module:
    """A replica without transparent wrappers. `configs` maps a config's id to its replacement."""
    if isinstance(module, GeneralizedComponent):
        if unwrap and type(module).__name__ in TRANSPARENT:
            return unwrapped(module.original_component, configs)
        unwrap = False  # a wrapper that stays expects wrappers inside it
    if type(module) is nn.Linear:
        return Linear(module.weight, module.bias)
    if type(module) is Conv1D:
        return Linear(module.weight.T, module.bias)
    if unwrap and fusing.is_rms_norm(module):
        return fusing.rms_norm(module)
    children = {
        name: unwrapped(child, configs, unwrap=unwrap)
        for name, child in module._modules.items()
        if child is not None
    }
    copy = replica(module, children)
    if id(vars(copy).get("config")) in configs:
        vars(copy)["config"] = configs[id(copy.config)]
    return fusing.with_quick_rotation(copy) if unwrap else copy


def bare(module: Any) -> Any:
    """The Transformers model as it was before any wrapper, to check the bridge against.

    A wrapper stays if it holds its own copy of some weights, which the user may have changed,
    unless an adapter sits on the original and the copy must lack it.
    """
    if isinstance(module, GeneralizedComponent):
        original = module.original_component
        copies = set(nn.Module.parameters(module)) - set(original.parameters())
        adapted = any(type(m).__module__.startswith("peft.") for m in original.modules())
        return module if copies and not adapted else bare(original)
    children = {name: bare(child) for name, child in module._modules.items() if child is not None}
    return replica(module, children)


def supports_sdpa(model: Any, blocks: list[Any]) -> bool:
    """Whether every block's attention can be handed to SDPA once it is unwrapped."""
    kinds = {type(getattr(block, "attn", None)).__name__ for block in blocks}
    return (
        kinds <= TRANSPARENT
        and getattr(model, "_supports_sdpa", False)
        and not getattr(model.config, "attn_logit_softcapping", None)
    )
