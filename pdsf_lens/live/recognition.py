"""Checking that a model is the one that a fit came from, by what it computes."""

from dataclasses import replace

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.methods import Method
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.anchors import check_rows
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.fitted.residuals import PROBES, Residuals
from pdsf_lens.live.anchoring import encoding_of, tolerance
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture, rank_tokens
from pdsf_lens.models.chat import Template
from pdsf_lens.models.tokenizing import Encoding, Ids
from pdsf_lens.prompts import PromptSet

CARRY_OVER = "To use these bases on it on purpose, call lens.on(prompts, model=model)"
# What stands before the site's name in the `source` of states that did not prove to be from there.
ASSUMED, OTHER = "assumed to be ", "not "
# A prediction may lie this many standard deviations below the best logit, from rounding.
NEAR_TIE = 0.1


def recognised(fit: Fit, model: Model) -> Fit:
    """The fit, if the model gives its anchors and states again. The model must be running.

    The user's own tensors may not be from the site that they name, which their `source` then notes.
    """
    check_rows(fit.method, model)
    source = fit.residuals.source
    if (difference := _difference(fit, model)) is not None:
        now = model.provenance()
        settings = [key for key in ("dtype", "quantization", "hooks", "spliced") if key in source]
        other = [f"{key}={source[key]!r}" for key in settings if source[key] != now[key]]
        raise Refusal(
            f"This lens was fitted on {source.get('model', 'other activations')}"
            f"{' with ' * bool(other)}{', '.join(other)}, and {model.name} is another model: "
            f"{difference}. Pass the model that it was fitted on, or fit a new lens. {CARRY_OVER}."
        )
    if "model" in source:
        return fit
    noted = {**source, **_site(fit, model)}
    return replace(fit, residuals=replace(fit.residuals, source=noted, copy=False))


def _as_before_0_3(encoding: Encoding, model: Model, prompts: PromptSet) -> list[Ids]:
    """The tokens behind older files, whose prompts got a template and BOS whatever they held."""
    chats = prompts.messages or [[{"role": "user", "content": text}] for text in prompts]
    texts = list(map(Template(model, {}).apply, chats) if encoding.chat else prompts)
    bos = (model.tokenizer.bos_token_id,) * encoding.prepend_bos
    rows = Encoding(chat=False, prepend_bos=False).encode(model, PromptSet(texts))
    return [row if encoding.chat and row[:1] == bos else bos + row for row in rows]


def _probes(residuals: Residuals, model: Model, encoding: Encoding) -> list[Ids]:
    """The tokens that lead up to each of the first few states."""
    assert residuals.prompts is not None
    prompts, source = residuals.prompts[residuals.owners[:PROBES]], residuals.source
    ids, old = encoding.encode(model, prompts), "model" in source and "chat_options" not in source
    if old and ids != (ids := _as_before_0_3(encoding, model, prompts)):
        warn(
            "This lens was fitted on prompts with a closed reply, a second template or a second "
            "BOS, and now gives them other tokens. Fit it again before you edit."
        )
    if residuals.rows is None:
        return ids
    return [row[: at + 1] for row, at in zip(ids, residuals.rows["position"], strict=False)]


def _moved(model: Model, new: Float[Tensor, "layer n d"], old: Tensor) -> float:
    """How far the states of the most changed layer have moved, relative to their norm."""
    seen = Method.named("exact", layer_norm=model.layer_norm).visible
    new, old = seen(new.cpu()), seen(old[:, :PROBES].cpu())
    return float(((new - old).norm(dim=-1) / old.norm(dim=-1)).mean(dim=-1).max())


def _difference(fit: Fit, model: Model) -> str | None:
    residuals, allowed = fit.residuals, tolerance(fit, model)
    fitted = residuals.n_layers, residuals.states.shape[-1]
    if (model.n_layers, model.d_model) != fitted:
        return f"its layers and width are {model.n_layers, model.d_model}, not {fitted}"
    anchor = residuals.anchors.get("predicted")
    if anchor is None or anchor.tokens is None or anchor.own:
        return None
    tokens = anchor.tokens[:PROBES].cpu()
    if anchor.tokens.max() >= model.cfg.d_vocab:
        return "its vocabulary is smaller"
    directions = model.head.directions(tokens, raw=False).cpu()
    if F.pairwise_distance(directions, anchor.directions["exact"][:PROBES].cpu()).max() > allowed:
        return "its unembedding differs"
    if residuals.prompts is None or not {"model", "prepend_bos"} <= residuals.source.keys():
        return None
    if residuals.source.get("chat") and not model.tokenizer.chat_template:
        return "it has no chat template"
    states, final = capture(model, _probes(residuals, model, encoding_of(fit, model)), fit.layers)
    moved = _moved(model, states, residuals.states)
    if residuals.top is not None:
        moved = max(moved, _moved(model, final[None], residuals.top[None]))
    if moved > allowed:
        return f"its activations differ by {moved:.1%}"
    kept = (rank_tokens(model, final)[:2].cpu() == tokens).any(dim=0)  # near-ties swap the top two
    return "its predictions differ" if kept.float().mean() < 0.5 else None


def _site(fit: Fit, model: Model) -> dict[str, object]:
    """Whether the user's states are from the model's site, and any encoding that shows so."""
    residuals, predicted = fit.residuals, fit.residuals.held_anchors().get("predicted")
    if residuals.prompts is not None:
        for possible in Encoding.possible(model, residuals.prompts):
            encoding = possible.with_options_of(residuals.source)
            if all(
                residuals.source.get(key, value) == value for key, value in vars(encoding).items()
            ):
                ids = _probes(residuals, model, encoding)
                moved = _moved(model, capture(model, ids, fit.layers)[0], residuals.states)
                if moved <= tolerance(fit, model):
                    return {"site": model.site, **vars(encoding)}
        return {"site": OTHER + model.site}
    if fit.layers[-1] < model.top or predicted is None or predicted.tokens is None:
        return {"site": ASSUMED + model.site}
    some = slice(16 * PROBES)  # the last block's output must give the predictions
    logits, tokens = model.logits(residuals.states[-1, some]), predicted.tokens[some, None]
    behind = logits.amax(dim=-1) - logits.gather(-1, tokens.to(logits.device))[:, 0]
    return {"site": OTHER * bool((behind > NEAR_TIE * logits.std(dim=-1)).any()) + model.site}
