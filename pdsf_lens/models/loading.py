"""Loading a model from the Hub or a folder."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformer_lens.model_bridge.sources import transformers as source
lazy from transformers import BitsAndBytesConfig
lazy from transformers.utils import cached_file
lazy from transformers.utils.logging import is_progress_bar_enabled, set_tqdm_hook

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import EIGHT_BIT
from pdsf_lens.models.handle import wrap
from pdsf_lens.models.revisions import ORIGINS, Origin, commit_of
from pdsf_lens.models.self_check import UPGRADE, refuse_known_faults
from pdsf_lens.progress import passing_bar, widget_bars_removed

PathOrName = str | os.PathLike[str]
# The bridge asks for torchvision for these families, unless it loads their text model alone.
TEXT_ALONE = {"qwen3_5": "Qwen3_5ForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForCausalLM"}
# Matrices that hold several projections, which the bridge cuts apart.
JOINT = ("query_key_value", "c_attn", "qkv_proj", "gate_up_proj", "Wqkv")


def load(
    name: PathOrName,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = torch.float32,
    hooked: bool = False,
    quantization_config: Any = None,
    adapter: PathOrName | None = None,
    token: str | None = None,
    local_files_only: bool = False,
    **options: Any,
) -> Any:
    """Load a model from the Hugging Face Hub or a folder, with its weights unprocessed.

    The result is a `TransformerBridge` or, with `hooked=True`, a `HookedTransformer`. It goes on
    CUDA when there is one, and never on MPS unasked. Loading never installs a package.

    Args:
        name: a model, or a PEFT adapter, whose base model is then loaded under it.
        quantization_config: `"4bit"`, a `BitsAndBytesConfig` for 4 bits, or a dict of its options.
        adapter: a PEFT adapter for the model: a folder, or `NAME` or `NAME@REVISION` on the Hub.
        token: a Hub token, for gated and private models.
        local_files_only: use the cache, and never the network.
        options: those of TransformerLens, such as `device_map`, `revision` and `trust_remote_code`.

    >>> model = pdsf.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    """
    precision = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise Refusal(f"Unknown dtype {dtype!r}. Choose float32, bfloat16 or float16.")
    if device is None and not {"device_map", "n_devices"} & options.keys():
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if "offload_folder" in options and version("transformer-lens").startswith("3."):
        raise Refusal(f"Offloading to disk needs TransformerLens 4. {UPGRADE}.")
    name, adapter = _existing(name), None if adapter is None else _existing(adapter)
    with hub_access(token, local_files_only), _nothing_installed(), no_bars_left():
        if "hf_model" not in options and (base := base_of(name, options.get("revision"))):
            if adapter is not None or "revision" in options:
                raise Refusal(f"{name} is an adapter. Give its base model, {base}, and adapter=.")
            name, adapter = _existing(base), name
        if (hooked or "hf_model" in options) and (quantization_config is not None or adapter):
            raise Refusal("Quantisation and adapters need the bridge: drop hooked= and hf_model=.")
        if not hooked and not {"hf_model", "model_class", "load_weights"} & options.keys():
            quantization = _four_bit(quantization_config, precision)
            options["model_class"] = _weights_loader(quantization, adapter)
            family = _settings(name, "config.json", options.get("revision")).get("model_type")
            if family in TEXT_ALONE:
                given = options.get("hf_config_overrides") or {}
                options["hf_config_overrides"] = {"architectures": [TEXT_ALONE[family]], **given}
        model = _loader(hooked)(name, device=device, dtype=precision, **options).eval()
    ORIGINS[model] = Origin(_revision(model, options), adapter, wrap(model).weights)
    return model


def name_and_revision(name: str) -> tuple[str, str | None]:
    """A folder as it is, or the two halves of `NAME@REVISION`."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return folder, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def _existing(name: PathOrName) -> str:
    name = os.path.expanduser(name)
    if (name.startswith((".", os.sep)) or name.count("/") > 1) and not os.path.isdir(name):
        raise FileNotFoundError(f"There is no folder {name}. Give a model's folder or Hub name.")
    return name


@contextmanager
def hub_access(token: str | None, local_files_only: bool) -> Iterator[None]:
    """TransformerLens takes neither option, but every download heeds these two settings."""
    with ExitStack() as stack:
        if token is not None:
            stack.enter_context(patch.dict(os.environ, HF_TOKEN=token))
        if local_files_only:
            stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        yield


@contextmanager
def no_bars_left() -> Iterator[None]:
    """The bars of Transformers and of the Hub's downloads are gone from a notebook afterwards."""

    def bar(usual: Any, args: Any, options: Any) -> Any:
        return (passing_bar if is_progress_bar_enabled() else usual)(*args, **options)

    with ExitStack() as stack:
        before = set_tqdm_hook(bar)
        stack.callback(set_tqdm_hook, before)
        stack.enter_context(widget_bars_removed())
        yield


def _nothing_installed() -> Any:
    """TransformerLens would install torchvision for a multimodal model, and replace torch."""
    check_call = subprocess.check_call

    def guarded(command: Any, *args: Any, **kwargs: Any) -> int:
        if "pip" in command and "install" in command:
            raise PermissionError("pdsf_lens installs nothing while it loads a model.")
        return check_call(command, *args, **kwargs)

    return patch("subprocess.check_call", guarded)


def _settings(name: str, file: str, revision: str | None) -> dict[str, Any]:
    try:
        return json.loads(Path(cached_file(name, file, revision=revision)).read_bytes())
    except OSError:  # there is no such file; loading the model names any other trouble
        return {}


def base_of(name: str, revision: str | None) -> str | None:
    """The base model's name, if `name` is a PEFT adapter."""
    return _settings(name, "adapter_config.json", revision).get("base_model_name_or_path")


def _needs(package: str, extra: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(f'This needs {package}: pip install ".[{extra}]" brings it.') from error


def _four_bit(config: Any, dtype: torch.dtype) -> Any:
    if config is None:
        return None
    if isinstance(config, str) and config != "4bit":
        raise Refusal(f'Unknown quantization_config {config!r}. Give "4bit" or a configuration.')
    if isinstance(config, str | Mapping):
        given = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if config == "4bit" else config
        config = BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": dtype, **given})  # type: ignore[dict-item]
    if getattr(config, "load_in_8bit", False):
        raise Refusal(f"Cannot load in 8 bits: {EIGHT_BIT}.")
    if isinstance(config, BitsAndBytesConfig):
        _needs("bitsandbytes", "quantized")
    return config


def _weights_loader(quantization: Any, adapter: str | None) -> Any:
    """What the bridge loads the Transformers model with, before it wraps the modules."""

    def from_pretrained(name: str, **options: Any) -> Any:
        config = options["config"]
        refuse_known_faults(config)
        if quantization is not None:
            options["quantization_config"] = quantization
        architecture = source.determine_architecture_from_hf_config(config)
        loader = source.get_hf_model_class_for_architecture(architecture)
        model = loader.from_pretrained(name, **options)
        for key, weight in model.named_parameters():
            if (
                key.removesuffix(".weight").endswith(JOINT)
                and type(weight).__name__ == "Params4bit"
            ):
                raise Refusal(
                    f"TransformerLens cuts {key} of {name} into its projections, which it cannot "
                    "do once it is quantised. Load the model in bfloat16."
                )
        if adapter is None:
            return model
        (place, revision), peft = name_and_revision(adapter), _needs("peft", "adapters")
        adapted = peft.PeftModel.from_pretrained(model, place, revision=revision)
        if adapted.active_peft_config.is_prompt_learning:
            raise Refusal(f"{adapter} adds virtual tokens. Only adapters of weights are supported.")
        quantised = getattr(model, "is_quantized", False)  # merging would round the adapter away
        return adapted.get_base_model() if quantised else adapted.merge_and_unload()

    return SimpleNamespace(from_pretrained=from_pretrained)


def _loader(hooked: bool) -> Any:
    if not hooked:
        return TransformerBridge.boot_transformers
    try:
        from transformer_lens import HookedTransformer
    except ImportError as error:
        raise ImportError(
            "TransformerLens 4 has no HookedTransformer. Leave out hooked=True, or install "
            '"transformer-lens<4".'
        ) from error
    return HookedTransformer.from_pretrained_no_processing


def _revision(model: Any, options: Mapping[str, Any]) -> str | None:
    if options.get("hf_model") is not None or options.get("load_weights") is False:
        return None
    for key in ("checkpoint_value", "checkpoint_index"):
        if options.get(key) is not None:
            return f"{key.replace('_value', '').replace('_', ' ')} {options[key]}"
    inner = vars(model).get("original_model")
    repository = model.cfg.tokenizer_name if inner is None else inner.config.name_or_path
    return commit_of(repository, options.get("revision"))
