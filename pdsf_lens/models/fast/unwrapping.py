"""A bridge's Transformers model without the bridge's wrappers.

The wrappers exist to expose hook points, and they compute attention eagerly. With no hook to
serve, a replica made of the modules that they wrap gives the same numbers through SDPA. It shares
the weights, and the user's model is never touched.
"""

from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformers.pytorch_utils import Conv1D

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.fast import fusing
from pdsf_lens.models.fast.kernels import Linear
from pdsf_lens.models.modules import replica

BLOCKS = {"BlockBridge", "ParallelBlockBridge"}
# Wrappers that compute with the wrapped module's own weights.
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
# Wrappers that compute with their own copies of a joint matrix: what cuts those, and their names.
SPLITTING = {
    "JointQKVAttentionBridge": ("split_qkv_matrix", ("q", "k", "v")),
    "JointQKVPositionEmbeddingsAttentionBridge": ("split_qkv_matrix", ("q", "k", "v")),
    "JointGateUpMLPBridge": ("split_gate_up_matrix", ("gate", "in")),
}
_NEEDLESS: WeakKeyDictionary[Any, tuple[int, Tensor, list[str]]] = WeakKeyDictionary()


def _copies(wrapper: Any) -> set[nn.Parameter]:
    return set(nn.Module.parameters(wrapper)) - set(wrapper.original_component.parameters())


def _adapted(wrapper: Any) -> bool:
    return any(type(m).__module__.startswith("peft.") for m in wrapper.modules())


def _same(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return a.device == b.device and not a.is_meta and (a.is_set_to(b) or torch.equal(a, b))


def _transparent(wrapper: Any) -> bool:
    """Whether a wrapper computes what the module in it does. The user may have changed a copy."""
    kind = type(wrapper).__name__
    if kind not in SPLITTING or _adapted(wrapper):
        return kind in TRANSPARENT
    split, names = SPLITTING[kind]
    held = [getattr(getattr(wrapper, name), "original_component", None) for name in names]
    layers = [layer for layer in held if type(layer) is nn.Linear]
    if layers != held or not _copies(wrapper) <= set(nn.ModuleList(layers).parameters()):
        return False
    with torch.device("meta"):  # or each new layer would first draw random weights
        fresh = getattr(wrapper, split)(wrapper.original_component)
    return all(
        _same(a.weight, b.weight) and _same(a.bias, b.bias)
        for a, b in zip(layers, fresh, strict=True)
    )


def needless_wrappers(model: Model) -> set[nn.Module]:
    """The wrappers to leave out. Comparing copies is slow, so it waits for the model to change."""
    products = torch.cat([sketch.product.to(model.device) for sketch in model.weights.values()])
    signature, before, names = _NEEDLESS.get(model.module, (None, products, []))
    if signature != model.signature or not torch.equal(before, products):
        names = [name for name, module in model.modules.items() if _transparent(module)]
        _NEEDLESS[model.module] = model.signature, products, names
    return {model.modules[name] for name in names}


def unwrapped(module: Any, needless: Container[nn.Module], configs: dict[int, Any]) -> nn.Module:
    """A replica without the `needless` wrappers. `configs` maps a config's id to a replacement."""
    if module in needless:
        return unwrapped(module.original_component, needless, configs)
    if isinstance(module, GeneralizedComponent):
        needless = ()  # a wrapper that stays expects wrappers inside it, and the original code
    if type(module) is nn.Linear:
        return Linear(module.weight, module.bias)
    if type(module) is Conv1D:
        return Linear(module.weight.T, module.bias)
    if needless and (fused := fusing.fused(module)) is not None:
        return fused
    children = {
        name: unwrapped(child, needless, configs)
        for name, child in module._modules.items()
        if child is not None
    }
    copy = replica(module, children)
    if id(vars(copy).get("config")) in configs:
        vars(copy)["config"] = configs[id(copy.config)]
    return fusing.with_quick_rotation(copy) if needless else copy


def bare(module: Any) -> Any:
    """The Transformers model as it was before any wrapper, to check the bridge against.

    A wrapper stays if it holds its own copy of some weights, which the user may have changed,
    unless an adapter sits on the original and the copy must lack it.
    """
    if isinstance(module, GeneralizedComponent):
        original = module.original_component
        return module if _copies(module) and not _adapted(original) else bare(original)
    children = {name: bare(child) for name, child in module._modules.items() if child is not None}
    return replica(module, children)
