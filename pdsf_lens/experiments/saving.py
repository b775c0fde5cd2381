"""Saving a fit, and checking that a model is the one that it came from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch.nn.functional as F

from pdsf_lens import storage
from pdsf_lens.experiments.anchors import processed_error
from pdsf_lens.experiments.fitting import PROBES, Fit
from pdsf_lens.experiments.residuals import Residuals
from pdsf_lens.geometry.subspaces import visible
from pdsf_lens.models.base import Model
from pdsf_lens.models.capture import capture, rank_tokens
from pdsf_lens.models.head import Head

SAVED = ("method", "anchor", "ranks", "versions", "bases", "dynamic", "dynamic_fits")


def save_fit(fit: Fit, path: storage.PathLike) -> Path:
    """Save the residuals, the bases and the settings."""
    content = {name: getattr(fit, name) for name in SAVED}
    extra = {"residuals": fit.residuals.to_dict()}
    return storage.save(path, "Lens", content | extra)


def load_fit(path: storage.PathLike, module: Any) -> Fit:
    """Open a saved fit, and join it to `module` if that is its model."""
    content = storage.load(path, ["Lens"])[1]
    residuals = Residuals.from_dict(content.pop("residuals"))
    fit = Fit(residuals, module=module, **content)
    if module is not None:
        check_model(fit)
    return fit


def check_model(fit: Fit) -> None:
    """Refuse a model that does not give the residuals' anchors and states again."""
    residuals = fit.residuals
    with fit.running() as model:
        if fit.method == "paper" and model.processed:
            raise processed_error(model.name)
        if (difference := _difference(fit, model)) is not None:
            dtype = residuals.source.get("dtype")
            same = "" if dtype in (None, model.dtype_name) else f", in {dtype}"
            same += "" if model.fast else ", with the same hooks"
            raise ValueError(
                f"This lens was fitted on {residuals.source.get('model', 'other activations')}, "
                f"and {model.name} is another model: {difference}. Pass the model that it was "
                f"fitted on{same}, or fit a new lens."
            )


def _difference(fit: Fit, model: Model) -> str | None:
    residuals, source = fit.residuals, fit.residuals.source
    fitted = residuals.n_layers, residuals.states.shape[-1]
    deep_enough = model.n_layers == fitted[0] if "model" in source else model.n_layers >= fitted[0]
    if not deep_enough or model.d_model != fitted[1]:
        return f"its layers and width are {model.n_layers, model.d_model}, not {fitted}"
    if "model" not in source:  # the user's own tensors, of which no more is known
        return None
    tolerance = fit.tolerance(model)
    anchor = residuals.anchors["predicted"]
    assert anchor.tokens is not None
    if anchor.tokens.max() >= model.cfg.d_vocab:
        return "its vocabulary is smaller"
    directions = Head(model).directions(anchor.tokens[:PROBES], raw=False).cpu()
    if F.pairwise_distance(directions, anchor.directions["exact"][:PROBES].cpu()).max() > tolerance:
        return "its unembedding differs"
    if residuals.prompts is None or "prepend_bos" not in source:
        return None
    if source.get("chat") and not model.tokenizer.chat_template:
        return "it has no chat template"
    states, final = capture(model, fit.encode(model, residuals.prompts[:PROBES]), fit.layers)
    new, old = (
        visible(s.cpu(), centred=model.layer_norm) for s in (states, residuals.states[:, :PROBES])
    )
    moved = ((new - old).norm(dim=-1) / old.norm(dim=-1)).mean(dim=-1).max()
    if moved > tolerance:
        return f"its activations differ by {moved:.1%}"
    # Only the predictions show blocks above the fitted ones. Near-ties may swap the top two.
    kept = (rank_tokens(model, final)[:2].cpu() == anchor.tokens[:PROBES].cpu()).any(dim=0)
    return "its predictions differ" if kept.float().mean() < 0.5 else None
