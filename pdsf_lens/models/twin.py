"""An untrained twin: a model's configuration and tokenizer, with fresh weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import psutil
import torch
lazy from transformer_lens.model_bridge.sources import build_bridge_from_module

from pdsf_lens.errors import Refusal
from pdsf_lens.models.handle import wrap

# The weights may take this share of the free memory. Batches need the rest.
ROOM = 0.8


def blueprint(module: Any) -> Callable[[int], Any]:
    """What builds the model's twin from a seed. It holds none of the model's weights."""
    model = wrap(module)
    inner, cfg = vars(model.module).get("original_model"), model.cfg
    if inner is None:
        build = partial(_hooked, type(model.module), deepcopy(cfg), model.tokenizer)
    else:
        config = deepcopy(inner.config)
        vars(config).pop("quantization_config", None)
        build = partial(_bridged, type(inner), config, model.tokenizer, model.dtype)
    # Two 4-bit numbers are packed into each element of a quantised weight.
    weights = {w for m in model.modules.values() for w in m._parameters.values() if w is not None}
    count = sum(w.numel() * (1 + (w.dtype == torch.uint8)) for w in weights)
    return partial(
        _twin, build, count * model.dtype.itemsize, model.device, cfg.default_prepend_bos
    )


def _twin(
    build: Callable[[torch.device], Any], size: int, device: torch.device, bos: bool, seed: int
) -> Any:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if size > ROOM * free:
        raise Refusal(
            f"Its {size / 1e9:.1f} GB do not fit in the {free / 1e9:.1f} GB that are free."
        )
    with torch.random.fork_rng([device] * on_gpu):
        torch.manual_seed(seed)
        twin = build(device)
    twin.cfg.default_prepend_bos = bos
    return twin.eval()


def _hooked(kind: Any, cfg: Any, tokenizer: Any, device: torch.device) -> Any:
    cfg = deepcopy(cfg)
    vars(cfg).update(init_weights=True, seed=None, n_devices=1, load_in_4bit=False)
    vars(cfg).update(device=str(device), model_name="untrained twin")
    return kind(cfg, tokenizer=tokenizer).to(cfg.dtype, print_details=False)


def _bridged(
    kind: Any, config: Any, tokenizer: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    with device:
        inner = kind._from_config(deepcopy(config), dtype=dtype).eval()
    options = {"hf_config": inner.config, "tokenizer": tokenizer, "model_name": "untrained twin"}
    return build_bridge_from_module(inner, (config.architectures or [kind.__name__])[0], **options)
