"""Lenses made from a lens: under another anchor, on other states, with more bins, or bare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pdsf_lens.arguments import as_floats
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.subspaces import BINS
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.anchors import Anchor, anchor_name, check_rows
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.live.anchoring import check_token_anchors, encoding_of, tokens_given_for
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.live.new_fit import captured, with_tokens
from pdsf_lens.models.handle import wrap
from pdsf_lens.positions import from_plain
from pdsf_lens.prompts import Prompts, PromptSet

# A lens that is saved without its own prompts recognises its model by the states of these.
STOCK = ("The river runs to the", "Name a colour.", "1, 2, 3,", "She opened the door and saw")


def with_anchor(live: FittedModel, anchor: Any) -> FittedModel:
    """The same residuals and settings, fitted under another anchor."""
    fit, origin = live.fit, live.fit.origin or live.fit
    residuals = with_tokens(origin.held, anchor, live.model)
    if total := origin.extent.get("fitted_rows"):
        warn(f"This fit uses only the rows that were kept of {total:,}. For all, call fit again.")
    refit = Fit.of(residuals, fit.method.name, anchor_name(anchor), fit.ranks)
    if fit.origin is not None:
        refit = refit.on(with_tokens(fit.residuals, anchor, live.model))
    return replace(live, fit=replace(refit, own_bins=fit.own_bins))


def carried(live: FittedModel, prompts: Prompts, positions: Any, module: Any) -> FittedModel:
    """The same bases over the states that `module`, or else the lens's model, gives the prompts."""
    fit, prompts = live.fit, PromptSet.of(prompts)
    model = live.model() if module is None else wrap(module, fit.residuals.site)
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
    live.check_site(model)
    if positions is None:
        positions = from_plain(fit.residuals.source.get("positions", "last"))
    residuals = captured(model, prompts, list(fit.layers), encoding_of(fit, model), positions)
    if fit.anchor == "given":
        residuals = with_tokens(residuals, tokens_given_for(fit, prompts.texts), lambda: model)
    return FittedModel.of(fit.on(residuals), model)


def with_bins(live: FittedModel, directions: Mapping[str, Any]) -> FittedModel:
    """The same fit, with names for the user's directions. Those being learned are not copied."""
    fit = live.fit
    if taken := [name for name in directions if name in (*BINS, "state")]:
        raise Refusal(f"{taken[0]} is the name of a built-in bin. Choose another.")

    def own(name: str, given: Any) -> Tensor:
        tensor = as_floats(name, given)
        return tensor if tensor.requires_grad else tensor.clone()

    bins = {
        name: {fit.block(layer): own(name, each) for layer, each in given.items()}
        if isinstance(given, Mapping)
        else dict.fromkeys(fit.layers, own(name, given))
        for name, given in directions.items()
    }
    fit = replace(fit, own_bins={**fit.own_bins, **bins})
    for name in bins:
        fit.subspaces(fit.layers).rank(name)  # which refuses a wrong shape now
    return replace(live, fit=fit)


def bare(live: FittedModel) -> Fit:
    """The bases and the mean state, with none of the user's prompts or their states."""
    fit, own = live.fit, live.fit.residuals
    if fit.bare:
        return fit
    if fit.anchor == "given" and own.tokens is not None and len(own.tokens.unique()) > 1:
        raise Refusal("This lens has an anchor for each of its prompts, so it must keep them.")
    extent, from_model = fit.fitted_on(), "model" in own.source or live.module is not None
    if from_model and not own.held_anchors().get(fit.anchor, Anchor(None, {})).own:
        stock = carried(live, STOCK, "last", None).fit.residuals
        residuals = replace(stock, source={**own.source, **stock.source}, copy=False)
        if differing := fit.provenance(stock.source).get("fitted_under"):
            extent["fitted_under"] = differing
    else:  # the user's own tensors or directions, which no model is known to give
        kept: Any = {
            name: getattr(own, name) for name in ("layers", "n_layers", "layer_norm", "site")
        }
        source = {key: value for key, value in own.source.items() if key != "model"}
        residuals = Residuals(fit.fitted_mean[:, None], source=source, **kept)
    found_in: Any = {"mean": fit.fitted_mean, "extent": extent}
    return replace(fit, residuals=residuals, origin=None, bare=True, **found_in)
