"""Copies of torch modules that share their weights, so that the user's model is never changed."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import nn
lazy from transformer_lens.hook_points import HookPoint


def replica(module: nn.Module, children: Mapping[str, nn.Module | None]) -> Any:
    """A module that shares the weights of `module`, with no hooks and some children replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules={**module._modules, **children})
    vars(twin).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(twin).pop("_compiled_call_impl", None)
    if children:
        vars(twin).pop("forward", None)  # one put on the module would run the original's children
    return twin


def rebound(function: Any, **names: Any) -> FunctionType:
    """A copy of a function that finds these where it looks up global names."""
    scope = function.__globals__ | names
    own = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    own.__kwdefaults__ = function.__kwdefaults__
    return own


def takes_a_hooks_place(name: str, module: nn.Module) -> bool:
    """Whether a module stands where a hook point was, which is how SAELens attaches an SAE."""
    return name.startswith("hook_") and type(module).__name__ != "HookPoint"


def without_hooks(module: nn.Module) -> Any:
    """A replica of a whole tree in which no hook fires, and no module takes a hook's place."""
    copies: dict[nn.Module, Any] = {}

    def copied(value: Any, name: Any = "") -> Any:
        """A bridge also keeps its modules in plain attributes, lists and dicts."""
        if type(value) is dict:
            return {key: copied(item, key) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        if type(value).__name__ == "TransformersDriver":  # through which version 4 runs the model
            value = copy.copy(value)
            vars(value).update(copied(vars(value)))
        if not isinstance(value, nn.Module):
            return value
        if value not in copies:
            twin = copies[value] = replica(value, value._modules)
            vars(twin).update(copied(vars(twin)))
        return HookPoint() if takes_a_hooks_place(str(name), value) else copies[value]

    return copied(module)
