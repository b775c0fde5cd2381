"""Taking hold of the user's model for one call, and leaving it as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.backends import cuda

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.fast.choice import choose
from pdsf_lens.models.sites import POST
lazy from pdsf_lens.models.bridged import Bridged
lazy from pdsf_lens.models.hooked import Hooked

_TURNS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def wrap(model: Any, site: str = POST) -> Model:
    """The adapter for a TransformerLens model. It is cheap, so each call makes its own."""
    inner = getattr(model, "_modules", {}).get("_orig_mod", model)  # inside `torch.compile`
    classes = {cls.__name__ for cls in type(inner).__mro__}
    if "HookedTransformer" in classes:
        return Hooked(model, site)
    if "TransformerBridge" in classes:
        return Bridged(model, site)
    raise TypeError(
        f"Unsupported model: expected a HookedTransformer or a TransformerBridge, got "
        f"{type(model).__name__}. Load it with pdsf_lens.load(name). A remote bridge cannot run "
        "edits written in Python."
    )


@contextmanager
def running(model: Model) -> Iterator[Model]:
    """Choose the fast paths, and switch off gradients and dropout until the block ends.

    That changes the model for the while, so threads that share it take turns.
    """
    modules = model.modules.values()
    with _TURNS.setdefault(model.module, threading.RLock()), ExitStack() as stack:
        for module in (module for module in modules if module.training):
            stack.callback(vars(module).update, training=True)
            module.training = False
        if any(vars(m).get("_compiled_call_impl") or "_orig_mod" in m._modules for m in modules):
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # which heeds our taps
        if model.device.type == "cuda":  # cuDNN's attention plans anew for every length of cache
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        stack.enter_context(torch.no_grad())
        choose(model)
        yield model
