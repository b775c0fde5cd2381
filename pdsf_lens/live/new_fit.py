"""Making a fit: from prompts or residuals, under another anchor, or with its bases carried over."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from pdsf_lens.arguments import Layers, blocks_of
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.anchors import Anchor, anchor_name, check_rows, given_tokens, standard_tokens
from pdsf_lens.fitted.fit import Fit, check_variety, checked_ranks
from pdsf_lens.fitted.residuals import PROBES, Residuals
from pdsf_lens.live.anchoring import check_token_anchors, encoding_of, tokens_given_for
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.tokenizing import Encoding
from pdsf_lens.prompts import Prompts, PromptSet

Chat = bool | Literal["auto"]


def _with_tokens(residuals: Residuals, anchor: Any, model: Callable[[], Model]) -> Residuals:
    """The residuals with the user's tokens, if `anchor` is tokens, as one more held anchor."""
    if anchor is None or isinstance(anchor, str):
        return residuals
    given = Anchor.of(found := model(), given_tokens(found, anchor, residuals.states.shape[1]))
    return replace(residuals, anchors={**residuals.held_anchors(), "given": given}, copy=False)


def _captured(model: Model, prompts: PromptSet, blocks: list[int], encoding: Encoding) -> Residuals:
    """Run the prompts, and keep what a fit and every standard anchor need."""
    with running(model):
        states, final = capture(model, encoding.encode(model, prompts), blocks)
        tokens = standard_tokens(model, final, prompts.texts)
    top = None if blocks[-1] == model.n_layers - 1 else final[:PROBES].clone()
    labels = {"layers": blocks, "prompts": prompts, "top": top}
    return Residuals.of_model(model, states, tokens, source=vars(encoding), **labels)


def new_fit(
    module: Any,
    data: PromptSet | Residuals,
    method: str,
    anchor: Any,
    ranks: Mapping[str, int] | None,
    layers: Layers,
    chat: Chat,
    prepend_bos: bool | None,
) -> FittedModel:
    """Fit residuals, which are first captured if the data are prompts."""
    choices, name, fixed = Method.named(method), anchor_name(anchor), checked_ranks(ranks)
    if isinstance(data, Residuals):
        given = data if module is None else _for_model(data, wrap(module), chat, prepend_bos)
        if module is None and name == "given" and not isinstance(anchor, str):
            raise Refusal("Looking tokens up needs the model: use fit(model, residuals).")
        fit = Fit.of(
            _with_tokens(given.at(layers), anchor, lambda: wrap(module)), method, name, fixed
        )
        return FittedModel.joined(fit, module)
    check_rows(choices, model := wrap(module))
    blocks = blocks_of(layers, model.n_layers, range(model.n_layers))
    check_variety(len(set(data.texts)), len(data))
    residuals = _captured(model, data, blocks, Encoding.choose(model, chat, prepend_bos))
    fit = Fit.of(_with_tokens(residuals, anchor, lambda: model), method, name, fixed)
    return FittedModel.of(fit, model)


def with_anchor(live: FittedModel, anchor: Any) -> FittedModel:
    """The same residuals and settings, fitted under another anchor."""
    fit, origin = live.fit, live.fit.origin or live.fit
    residuals = _with_tokens(origin.residuals, anchor, live.model)
    refit = Fit.of(residuals, fit.method.name, anchor_name(anchor), fit.ranks)
    if fit.origin is not None:
        refit = refit.on(_with_tokens(fit.residuals, anchor, live.model))
    return replace(live, fit=refit)


def carried(live: FittedModel, prompts: Prompts, module: Any) -> FittedModel:
    """The same bases over the states that `module`, or else the lens's model, gives the prompts."""
    fit, prompts = live.fit, PromptSet.of(prompts)
    model = live.model() if module is None else wrap(module)
    own = fit.residuals.n_layers, fit.residuals.states.shape[-1], fit.method.centred
    centred = Method.named(fit.method.name, layer_norm=model.layer_norm).centred
    if (model.n_layers, model.d_model, centred) != own:
        raise Refusal(
            f"Bases carry over only to a model of their depth, width and kind of norm. They have "
            f"{own[0]} layers of width {own[1]}, and {model.name} has {model.n_layers} of "
            f"{model.d_model}."
        )
    check_rows(fit.method, model)
    check_token_anchors(fit, model)
    residuals = _captured(model, prompts, list(fit.layers), encoding_of(fit, model))
    if fit.anchor == "given":
        residuals = _with_tokens(residuals, tokens_given_for(fit, prompts.texts), lambda: model)
    return FittedModel.of(fit.on(residuals), model)


def _for_model(
    residuals: Residuals, model: Model, chat: Chat, prepend_bos: bool | None
) -> Residuals:
    """Residuals with what they did not know taken from the model and from `fit`'s options."""
    source = dict(residuals.source)
    # Unless told otherwise, texts were run as `run_with_cache` runs them: with no template.
    template = source.get("chat", False) if chat == "auto" else chat
    asked = Encoding.choose(model, template, prepend_bos)
    stated = {"chat": chat != "auto", "prepend_bos": prepend_bos is not None}
    for name, value in vars(asked).items():
        if stated[name] and source.setdefault(name, value) != value:
            raise Refusal(
                f"These residuals were captured with {name}={source[name]}. Leave it out."
            )
    if residuals.own_directions:
        source.pop("model", None)
    residuals = replace(residuals, source=source, copy=False)
    if "model" in source or residuals.states.shape[-1] != model.d_model:
        return residuals
    anchors = residuals.anchors
    if not anchors and residuals.directions is None and residuals.tokens is not None:
        tokens = given_tokens(model, residuals.tokens, len(residuals.tokens))
        anchors = {"predicted": Anchor.of(model, tokens)}
    known: Any = {
        "n_layers": max(residuals.n_layers, model.n_layers),
        "layer_norm": model.layer_norm,
    }
    return replace(residuals, anchors=anchors, copy=False, **known)
