"""Taking hold of the user's model for one call, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.fast.choice import choose


def wrap(model: Any) -> Model:
    """The adapter for a TransformerLens model. It is cheap, so each call makes its own."""
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "HookedTransformer" in classes:
        from pdsf_lens.models.hooked import Hooked

        return Hooked(model)
    if "TransformerBridge" in classes:
        from pdsf_lens.models.bridged import Bridged

        return Bridged(model)
    raise TypeError(
        f"Unsupported model: expected a HookedTransformer or a TransformerBridge, got "
        f"{type(model).__name__}. Load it with pdsf_lens.load(name). A remote bridge cannot run "
        "edits written in Python."
    )


@contextmanager
def running(model: Model) -> Iterator[Model]:
    """Choose the fast paths, and switch off gradients and dropout until the block ends."""
    modules = {module for root in model.roots for module in root.modules()}
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            model.shortcuts = choose(model, modules)
            yield model
    finally:
        for module in training:
            module.training = True
