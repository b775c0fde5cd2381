"""What the user has attached to a model, or put in the place of its modules."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import nn

from pdsf_lens.models.modules import takes_a_hooks_place

BRIDGE = "transformer_lens.model_bridge."
# These keep hooks of their own on a model, which change no value.
QUIET_HOOKS = ("transformers.", "accelerate.", BRIDGE, "pdsf_lens.models.fast.rerouting")
# Hooks from here only pass an activation on to a second hook point.
RELAYS = f"{BRIDGE}component_setup"
# The layers of these libraries work on one token at a time, as sharing and splitting passes needs.
KNOWN_LAYERS = ("torch.nn.modules.", "transformer", "bitsandbytes.", "peft.")
# Where the decorators and patches come from that a model has before any user meets it.
OWN_CODE = ("torch.", "transformer", "contextlib", "typing")
CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def short_name(name: str) -> str:
    """A module's or a weight's name without the bridge's inner levels."""
    return name.replace("._original_component", "") or "the model"


def _called(hook: Any) -> Any:
    """The function that a hook calls, seen through `partial` and TransformerLens's wrappers."""
    if str(getattr(hook, "__module__", "")).startswith("transformer_lens.") and isfunction(hook):
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        inner = [cells["hook"].cell_contents] if "hook" in cells else hook.__defaults__ or ()
        return next((_called(f) for f in inner if callable(f)), hook)
    return _called(hook.func) if isinstance(hook, partial) else hook


def _users(hooks: list[Any]) -> list[Any]:
    def origin(function: Any) -> str:
        return str(getattr(function, "__module__", ""))

    return [
        _called(hook)
        for hook in hooks
        if not origin(getattr(hook, "func", hook)).startswith(QUIET_HOOKS)
        and origin(_called(hook)) != RELAYS
    ]


def hooks_on(module: nn.Module) -> list[Any]:
    """The functions of the user's that run when this module is called."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if "forward" in vars(module):
        hooks.append(module.forward)
    return _users(hooks) if hooks else hooks


def patched(modules: Collection[nn.Module]) -> bool:
    """Whether a method of these modules was replaced, on one of them or on its class."""
    kinds = {kind for kind in set(map(type, modules)) for kind in kind.__mro__}
    return any(map(_has_own_method, modules)) or any(map(_has_foreign_method, kinds))


def _has_own_method(module: nn.Module) -> bool:
    kind = type(module)
    return any(callable(v) and isfunction(getattr(kind, k, None)) for k, v in vars(module).items())


def _has_foreign_method(kind: type) -> bool:
    """A function's globals tell where it was written, even if it has taken another's name."""
    homes = (f.__globals__.get("__name__", "") for f in vars(kind).values() if isfunction(f))
    return any(not home.startswith((kind.__module__, *OWN_CODE)) for home in homes)


def global_hooks() -> list[Any]:
    """The hooks that torch runs on every module."""
    held = torch.nn.modules.module
    return _users([*held._global_forward_pre_hooks.values(), *held._global_forward_hooks.values()])


def hook_name(hook: Any) -> str:
    """What the user called a hook."""
    return getattr(hook, "__name__", type(hook).__name__)


def spliced(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The modules that TransformerLens and Transformers did not put where they are."""
    for name, parent in modules.items():
        if not parent._modules:
            continue
        wraps = type(parent).__module__.startswith("transformer_lens.") or name == "blocks"
        own = wraps or type(parent).__module__.startswith(KNOWN_LAYERS)
        for key, child in parent._modules.items() if own else ():
            if child is None or isinstance(child, CONTAINERS):
                continue
            origin = str(getattr(type(child).forward, "__module__", ""))
            expected = "transformer_lens." if wraps and key[0] != "_" else KNOWN_LAYERS
            holds_state = type(child).__module__.startswith(BRIDGE) and origin.startswith("torch.")
            if takes_a_hooks_place(key, child) or not (origin.startswith(expected) or holds_state):
                yield f"{name}.{key}".lstrip("."), child
        yield from _displaced(name, parent)


def _displaced(name: str, wrapper: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Assigning to a bridge's wrapper replaces a module in the Transformers model inside it."""
    inner = vars(wrapper).get("original_model", wrapper._modules.get("_original_component"))
    for key, (path, expected) in vars(wrapper).get("real_components", {}).items():
        found: Any = inner
        for step in str(path).split("."):
            found = None if found is None else found._modules.get(step)
        if isinstance(expected, nn.Module) and found not in (
            None,
            expected,
            expected.original_component,
        ):
            yield f"{name}.{key}".lstrip("."), found
