"""The one place that decides which fast paths a call takes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from pdsf_lens.models.adapter import Model, Shortcuts
from pdsf_lens.models.fast import cuda_graphs, onednn
from pdsf_lens.models.modules import has_user_hooks

# What each model's forward pass has been found to allow.
_CHECKED: WeakKeyDictionary[Any, Shortcuts] = WeakKeyDictionary()


def choose(model: Model, modules: Iterable[nn.Module]) -> Shortcuts:
    """Every shortcut that applies to the model and reproduces its own forward pass."""
    plain = Shortcuts(onednn=onednn.AVAILABLE and model.device.type == "cpu")
    if has_user_hooks(modules):
        return plain
    if model.module not in _CHECKED:
        fast = replace(plain, share_passes=True, unwrap=model.unwrappable, sdpa=model.takes_sdpa)
        tried = [fast, plain] if model.ordinary else [plain]
        if not (passed := next((s for s in tried if _reproduces(model, s)), None)):
            raise model.unsupported("cached decoding does not reproduce its forward pass")
        _CHECKED[model.module] = passed
    graphs = _CHECKED[model.module].sdpa and model.device.type in cuda_graphs.RECORDERS
    return replace(_CHECKED[model.module], record=cuda_graphs.recorded if graphs else None)


def _reproduces(model: Model, shortcuts: Shortcuts) -> bool:
    tokens, model.shortcuts = torch.arange(1, 5, device=model.device)[None], shortcuts
    expected = model.module(tokens)[:, -1].float().to(model.device)
    mask, cache = torch.ones_like(tokens, dtype=torch.bool), model.new_cache(tokens.shape[1])
    model.run(tokens[:, :-1], mask[:, :-1], cache, {})
    error = model.logits(model.run(tokens[:, -1:], mask, cache, {})[:, -1]) - expected
    rounding = 16 * torch.finfo(model.dtype).eps * expected.norm()
    # Non-finite weights pass here, to be reported with the layer at which they show.
    return not error.norm() > 0.01 * (expected - expected.mean()).norm() + rounding
