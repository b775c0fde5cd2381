"""Looking at and copying torch modules without changing them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from torch import nn

# These libraries keep hooks of their own on a model, which change no value.
LIBRARIES = ("transformers.", "transformer_lens.model_bridge.generalized_components.")


def has_user_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether anything that the user registered or patched in would run in a forward pass."""
    for module in modules:
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module) and "_hf_hook" not in vars(module):  # not by accelerate
            hooks.append(module.forward)
        functions = (getattr(hook, "func", hook) for hook in hooks)  # seen through `partial`
        if any(not str(getattr(f, "__module__", "")).startswith(LIBRARIES) for f in functions):
            return True
    return False


def replica(
    module: nn.Module, children: Mapping[str, nn.Module | None], *, hooks: bool
) -> nn.Module:
    """A module that shares the weights of `module`, with some of its children replaced."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules={**module._modules, **children})
    if not hooks:
        vars(copy).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    return copy


def without_hooks(module: nn.Module) -> nn.Module:
    """A replica of a whole tree on which no hook fires."""
    children = {name: without_hooks(child) for name, child in module.named_children()}
    return replica(module, children, hooks=False)
