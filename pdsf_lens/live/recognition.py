"""Checking that a model is the one that a fit came from."""

import torch.nn.functional as F

from pdsf_lens.decomposition.methods import Method
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.anchors import check_rows
from pdsf_lens.live.anchoring import PROBES, tolerance
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture, rank_tokens


def check_model(live: FittedModel) -> FittedModel:
    """Refuse a model that does not give the residuals' anchors and states again."""
    if live.module is None:
        return live
    residuals = live.fit.residuals
    with live.running() as model:
        check_rows(live.fit.method, model)
        if (difference := _difference(live, model)) is not None:
            dtype = residuals.source.get("dtype")
            same = "" if dtype in (None, model.dtype_name) else f", in {dtype}"
            same += "" if model.shortcuts.share_passes else ", with the same hooks"
            raise Refusal(
                f"This lens was fitted on {residuals.source.get('model', 'other activations')}, "
                f"and {model.name} is another model: {difference}. Pass the model that it was "
                f"fitted on{same}, or fit a new lens."
            )
    return live


def _difference(live: FittedModel, model: Model) -> str | None:
    fit, residuals, source = live.fit, live.fit.residuals, live.fit.residuals.source
    fitted = residuals.n_layers, residuals.states.shape[-1]
    deep_enough = model.n_layers == fitted[0] if "model" in source else model.n_layers >= fitted[0]
    if not deep_enough or model.d_model != fitted[1]:
        return f"its layers and width are {model.n_layers, model.d_model}, not {fitted}"
    if "model" not in source:  # the user's own tensors, of which no more is known
        return None
    allowed, anchor = tolerance(fit, model), residuals.anchors["predicted"]
    assert anchor.tokens is not None
    if anchor.tokens.max() >= model.cfg.d_vocab:
        return "its vocabulary is smaller"
    directions = model.head.directions(anchor.tokens[:PROBES], raw=False).cpu()
    if F.pairwise_distance(directions, anchor.directions["exact"][:PROBES].cpu()).max() > allowed:
        return "its unembedding differs"
    if residuals.prompts is None or "prepend_bos" not in source:
        return None
    if source.get("chat") and not model.tokenizer.chat_template:
        return "it has no chat template"
    states, final = capture(model, live.encode(model, residuals.prompts[:PROBES]), fit.layers)
    seen = Method.named("exact", layer_norm=model.layer_norm).visible
    new, old = seen(states.cpu()), seen(residuals.states[:, :PROBES].cpu())
    moved = ((new - old).norm(dim=-1) / old.norm(dim=-1)).mean(dim=-1).max()
    if moved > allowed:
        return f"its activations differ by {moved:.1%}"
    # Only the predictions show blocks above the fitted ones. Near-ties may swap the top two.
    kept = (rank_tokens(model, final)[:2].cpu() == anchor.tokens[:PROBES].cpu()).any(dim=0)
    return "its predictions differ" if kept.float().mean() < 0.5 else None
