"""Making a fit, from prompts or from residuals."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from pdsf_lens.arguments import Layers, blocks_of
from pdsf_lens.decomposition.fit_and_split import States
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.sums import Sums
from pdsf_lens.decomposition.vectors import unit
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.anchors import Anchor, anchor_name, check_rows, given_tokens, standard_tokens
from pdsf_lens.fitted.fit import Fit, check_variety, checked_ranks
from pdsf_lens.fitted.residuals import PROBES, Residuals
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.live.rows import Watcher, captured_rows
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.sites import POST
from pdsf_lens.models.tokenizing import Chat, Encoding
from pdsf_lens.positions import checked_positions
from pdsf_lens.prompts import PromptSet

# A fit of this many rows warns if more than this share of them predict one token.
MANY, MOST = 10, 0.75


def with_tokens(residuals: Residuals, anchor: Any, model: Callable[[], Model]) -> Residuals:
    """The residuals with the user's tokens, if `anchor` is tokens, as one more held anchor."""
    if anchor is None or isinstance(anchor, str):
        return residuals
    count = len(residuals.prompts or residuals.owners)
    given = Anchor.of(found := model(), given_tokens(found, anchor, count)[residuals.owners])
    return replace(residuals, anchors={**residuals.held_anchors(), "given": given}, copy=False)


def captured(
    model: Model,
    prompts: PromptSet,
    blocks: list[int],
    encoding: Encoding,
    positions: Any,
    watch: Watcher | None = None,
) -> Residuals:
    """Run the prompts, and keep what a fit and every standard anchor need."""
    positions = checked_positions(positions)
    with running(model):
        if positions != [-1]:
            return captured_rows(model, prompts, blocks, encoding, positions, watch)
        states, final = capture(model, encoding.encode(model, prompts), blocks)
        tokens = standard_tokens(model, final, prompts.texts)
    top = None if blocks[-1] == model.top else final[:PROBES].clone()
    labels = {"layers": blocks, "prompts": prompts, "top": top}
    return Residuals.of_model(model, states, tokens, source=vars(encoding), **labels)


def new_fit(
    module: Any,
    data: PromptSet | Residuals,
    method: str,
    anchor: Any,
    ranks: Mapping[str, int] | None,
    layers: Layers,
    positions: Any,
    site: str | None,
    chat: Chat,
    prepend_bos: bool | None,
    system: str | None,
) -> FittedModel:
    """Fit residuals, which are first captured if the data are prompts."""
    choices, name, fixed = Method.named(method), anchor_name(anchor), checked_ranks(ranks)
    if isinstance(data, Residuals):
        if checked_positions(positions) != [-1] or site not in (None, data.site):
            raise Refusal("Residuals are already captured. Leave out positions and site.")
        told = chat, prepend_bos, system
        given = data if module is None else _for_model(data, wrap(module), *told)
        if module is None and name == "given" and not isinstance(anchor, str):
            raise Refusal("Looking tokens up needs the model: use fit(model, residuals).")
        given = with_tokens(given.at(layers), anchor, lambda: wrap(module))
        return FittedModel.joined(Fit.of(given, method, name, fixed), module)
    check_rows(choices, model := wrap(module, site or POST))
    blocks, sums = blocks_of(layers, model.n_layers, range(model.n_layers)), Sums()
    if checked_positions(positions) == [-1]:
        check_variety(len(set(data.texts)), len(data))
    watch = partial(_add_up, sums, model, method, anchor, len(data))
    encoding = Encoding.choose(model, chat, prepend_bos, system)
    residuals = with_tokens(
        captured(model, data, blocks, encoding, positions, watch), anchor, lambda: model
    )
    fit = Fit.of(residuals, method, name, fixed, sums if sums.count else None)
    if name == "predicted":
        _note_one_prediction(fit, encoding)
    return FittedModel.of(fit, model)


def _note_one_prediction(fit: Fit, encoding: Encoding) -> None:
    token, share = next(iter(fit.commonest_anchors().items()))
    if share > MOST and len(fit.directions) >= MANY:
        remedy = 'End each prompt where its answer begins, as with "Answer:"'
        if encoding.chat:
            remedy = (
                "If that token is the template's, give it options, such as "
                'chat={"enable_thinking": False}, or begin the assistant\'s reply yourself'
            )
        warn(
            f"{share:.0%} of the prompts predict {token!r}, so P is nearly one direction and says "
            f"little about any one prompt. {remedy}."
        )


def _add_up(
    sums: Sums,
    model: Model,
    method: str,
    anchor: Any,
    count: int,
    states: States,
    named: Mapping[str, Tensor],
    prompts: Indices,
) -> None:
    """Add a batch of rows, each under its anchor."""
    choices, name = Method.named(method, layer_norm=model.layer_norm), anchor_name(anchor)
    tokens = given_tokens(model, anchor, count)[prompts] if name == "given" else named.get(name)
    u = 0 * states[0] if tokens is None else model.head.directions(tokens, raw=choices.raw_rows)
    sums.add(choices.visible(states), unit(choices.visible(u)))


def _for_model(
    residuals: Residuals, model: Model, chat: Chat, prepend_bos: bool | None, system: str | None
) -> Residuals:
    """Residuals with what they did not know taken from the model and from `fit`'s options."""
    source = dict(residuals.source)
    # Unless told otherwise, texts were run as `run_with_cache` runs them: with no template.
    template = source.get("chat", system is not None) if chat == "auto" else chat
    asked = Encoding.choose(model, template, prepend_bos, system)
    stated = {
        "chat": chat != "auto" or system is not None,
        "prepend_bos": prepend_bos is not None,
        "chat_options": isinstance(chat, Mapping),
        "system": system is not None,
    }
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
