"""Loading a model from the Hub or a folder."""

import os
from importlib.metadata import version
from typing import Any

import torch

from pdsf_lens.errors import Refusal
from pdsf_lens.models.revisions import REQUESTED


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = torch.float32,
    hooked: bool = False,
    **options: Any,
) -> Any:
    """Load a model from the Hugging Face Hub or a folder, with its weights unprocessed.

    The result is a `TransformerBridge` or, with `hooked=True`, a `HookedTransformer`. It goes on
    CUDA when there is one, and never on MPS unasked. Other options, such as `device_map` and
    `revision`, are passed to TransformerLens.

    >>> model = pdsf.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    """
    precision = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise Refusal(f"Unknown dtype {dtype!r}. Choose float32, bfloat16 or float16.")
    if device is None and not {"device_map", "n_devices"} & options.keys():
        device = "cuda" if torch.cuda.is_available() else "cpu"
    name = os.path.expanduser(name)
    if (name.startswith((".", os.sep)) or name.count("/") > 1) and not os.path.isdir(name):
        raise FileNotFoundError(
            f"There is no folder {name}. Give a model's folder or its Hub name."
        )
    if "offload_folder" in options and version("transformer-lens").startswith("3."):
        raise Refusal('Offloading to disk needs TransformerLens 4: install "transformer-lens>=4".')
    model = _loader(hooked)(name, device=device, dtype=precision, **options).eval()
    if not {"checkpoint_index", "checkpoint_value"} & options.keys():
        REQUESTED[model] = options.get("revision") or "main"
    return model


def _loader(hooked: bool) -> Any:
    if not hooked:
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers
    try:
        from transformer_lens import HookedTransformer
    except ImportError as error:
        raise ImportError(
            "TransformerLens 4 has no HookedTransformer. Leave out hooked=True, or install "
            '"transformer-lens<4".'
        ) from error
    return HookedTransformer.from_pretrained_no_processing
