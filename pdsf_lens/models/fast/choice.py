"""The one place that decides which fast paths a call takes. It decides anew at every call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from jaxtyping import Int
from torch import Tensor

from pdsf_lens.errors import warn
from pdsf_lens.models.adapter import Model, Shortcuts
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.models.fast.branching import branching
from pdsf_lens.models.fast.kernels import few_rows
from pdsf_lens.models.fast.recorded_steps import recording
from pdsf_lens.models.fast.shared_prompts import MIN_SHARED, sharing
from pdsf_lens.models.self_check import OwnPass, probe_tokens
from pdsf_lens.models.sites import POST, check_writes

# On a CPU, more rows than this gain little from a recording.
RECORDED_ROWS = 8


class fast_paths:
    """Switch every fast path off or on, for a `with` block or, if only called, from now on.

    With them off, each row takes the passes that the model's own `generate` would make. The lens
    does that by itself while the model has hooks or modules of yours.

    >>> with pdsf.fast_paths(False):
    ...     lens.generate("Hello", max_new_tokens=2).provenance["path"]
    'plain'
    """

    enabled = True

    def __init__(self, enabled: bool) -> None:
        self._before, fast_paths.enabled = fast_paths.enabled, bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        fast_paths.enabled = self._before


@dataclass(frozen=True)
class _Checked:
    """What is known of a model for as long as it keeps its signature."""

    signature: int
    logit_scale: float
    passed: dict[Shortcuts, bool] = field(default_factory=dict)


_CHECKED: WeakKeyDictionary[Any, _Checked] = WeakKeyDictionary()


def choose(model: Model) -> None:
    """Give the model every shortcut that is known to be harmless and reproduces its own pass."""
    # Hooks cannot tell which kernel made a matrix product.
    kernels = model.device.type == "cpu" and not model.autocast
    plain = Shortcuts(kernels=kernels and fast_paths.enabled)
    if model.site != POST:  # only the plain path keeps the hook points inside a block
        check_writes(unhooked := model.unhooked(), probe_tokens(unhooked))
    elif fast_paths.enabled and model.ordinary and not (model.hooks or model.spliced):
        fast = replace(plain, share_passes=True, unwrap=model.unwrappable, sdpa=model.takes_sdpa)
        if _passes(model, fast):
            stepper = STEPPERS.get(model.device.type)
            shares = stepper is _on_cpu and fast.sdpa and model.dtype.itemsize >= 4
            model.shortcuts = replace(fast, share_keys=sharing if shares else None, stepper=stepper)
            return
        if _passes(model, plain):
            warn(
                f"The fast path does not reproduce {model.name}, so it takes the slower plain one."
            )
    if not _passes(model, plain):
        raise model.unsupported("cached decoding does not reproduce its forward pass")
    model.shortcuts = plain


def _on_cpu(batch: Batch, prompts: Int[Tensor, "row"], steps: int, *rest: Any) -> Any:
    """A few short rows gain most from a recording, and others from the work that they share.

    A recording keeps every tensor of a step, so it is not for code that copies weights. Nor can it
    read shared keys.
    """
    model, rows = batch.model, len(prompts)
    lean = model.shortcuts.unwrap and rows <= min(RECORDED_ROWS, few_rows(model.device))
    short = rows * batch.capacity(steps) <= MIN_SHARED
    recorded = recording(batch, prompts, steps, *rest) if lean and short else None
    return recorded or branching(batch, prompts, steps, *rest)


# Branching looks at every step's tokens, which an accelerator would have to wait for.
STEPPERS: dict[str, Callable[..., Any]] = {"cpu": _on_cpu, "cuda": recording}


def _passes(model: Model, shortcuts: Shortcuts) -> bool:
    """Check the shortcuts, unless the model has passed or failed with them as it is now.

    The user's hooks are kept out of the check, unless they act on the logits that it compares.
    """
    known = _CHECKED.get(model.module)
    if known is None or known.signature != model.signature or shortcuts not in known.passed:
        own = OwnPass(model.unhooked())
        if known is None:
            own.check_against_transformers()
        if known is None or known.signature != model.signature:
            known = _CHECKED[model.module] = _Checked(model.signature, own.logit_scale())
        own = OwnPass(model) if model.outer_hooks else own
        own.model.logit_scale = known.logit_scale
        known.passed[shortcuts] = own.reproduced(shortcuts)
    model.logit_scale = known.logit_scale
    return known.passed[shortcuts]
