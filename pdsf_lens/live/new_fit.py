"""Making a fit: from prompts and a model, from residuals, or under another anchor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pdsf_lens.arguments import Layers, blocks_of
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.anchors import Anchor, anchor_name, check_rows, given_tokens, standard_tokens
from pdsf_lens.fitted.fit import Fit, check_variety
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.capture import capture
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.tokenizing import Encoding
from pdsf_lens.prompts import PromptSet

Chat = bool | Literal["auto"]


def fit_residuals(
    residuals: Residuals, method: str, anchor: Any, ranks: Mapping[str, int], module: Any
) -> FittedModel:
    """Fit under a named anchor, or under the user's tokens, which the model looks up."""
    name = anchor_name(anchor)
    if name == "given" and not isinstance(anchor, str):
        if module is None:
            raise Refusal("Looking tokens up needs the model: use fit(model, residuals).")
        model = wrap(module)
        given = Anchor.of(model, given_tokens(model, anchor, residuals.states.shape[1]))
        residuals = replace(residuals, anchors={**residuals.held_anchors(), name: given})
    return FittedModel(Fit.of(residuals, method, name, ranks), module)


def with_anchor(live: FittedModel, anchor: Any) -> FittedModel:
    """The same residuals and settings, fitted under another anchor."""
    fit = live.fit
    return fit_residuals(fit.residuals, fit.method.name, anchor, fit.ranks, live.module)


def capture_residuals(
    module: Any, prompts: PromptSet, method: Method, layers: Layers, chat: Chat, bos: bool | None
) -> Residuals:
    """Run the prompts, and keep what the fit and every standard anchor need."""
    model = wrap(module)
    check_rows(method, model)
    blocks = blocks_of(layers, model.n_layers, range(model.n_layers))
    encoding = Encoding.choose(model, chat, bos)
    ids = encoding.encode(model, prompts)
    check_variety(len(set(ids)), len(ids))
    with running(model):
        states, final = capture(model, ids, blocks)
        tokens = standard_tokens(model, final, prompts.texts)
    labels = {"layers": blocks, "prompts": prompts}
    return Residuals.of_model(model, states, tokens, source=vars(encoding), **labels)


def for_model(residuals: Residuals, module: Any, chat: Chat, prepend_bos: bool | None) -> Residuals:
    """Residuals with what they did not know taken from the model and from `fit`'s options."""
    model, source = wrap(module), dict(residuals.source)
    # Unless told otherwise, texts were run as `run_with_cache` runs them: with no template.
    template = source.get("chat", False) if chat == "auto" else chat
    asked = Encoding.choose(model, template, prepend_bos)
    stated = {"chat": chat != "auto", "prepend_bos": prepend_bos is not None}
    for name, value in vars(asked).items():
        if stated[name] and source.setdefault(name, value) != value:
            raise Refusal(
                f"These residuals were captured with {name}={source[name]}. Leave it out."
            )
    if residuals.held_anchors() is not residuals.anchors:  # the user's own directions
        source.pop("model", None)
    residuals = replace(residuals, source=source)
    if "model" in source or residuals.states.shape[-1] != model.d_model:
        return residuals
    anchors = residuals.held_anchors()
    if not anchors and residuals.tokens is not None:
        tokens = given_tokens(model, residuals.tokens, len(residuals.tokens))
        anchors = {"predicted": Anchor.of(model, tokens)}
    depth = max(residuals.n_layers, model.n_layers)
    return replace(residuals, anchors=anchors, n_layers=depth, layer_norm=model.layer_norm)
