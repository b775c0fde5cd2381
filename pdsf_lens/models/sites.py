"""The places in a block at which states are read and edited."""

from collections.abc import Callable
from functools import partial

import torch

from pdsf_lens.errors import Refusal
from pdsf_lens.models.taps import Resid, tapped
lazy from pdsf_lens.models.adapter import Model

POST = "resid_post"
SITES = (POST, "resid_pre", "resid_mid", "attn_out", "mlp_out")
SUMMANDS = ("resid_pre", "attn_out", "mlp_out")
"""What a block's output is the sum of."""
Tap = Callable[[Resid], Resid]


def check_site(site: str) -> str:
    """The site, if it is one."""
    if site not in SITES:
        raise Refusal(f"Unknown site {site!r}. Choose from {', '.join(SITES)}.")
    return site


def point_name(model: Model, layer: int, site: str) -> str:
    """The hook point of a site, which the block must have."""
    name = f"blocks.{layer}.hook_{site}"
    if site != POST and name not in model.points:
        raise Refusal(f"Block {layer} of {model.name} has no {site}. Use {POST}.")
    return name


def taps_at(model: Model, layer: int, tap: Tap) -> dict[str, Tap]:
    """The functions, by hook point, that apply `tap` at the model's site.

    A bridge's `resid_mid` is only the MLP's input. So what is written there is also added to the
    block's output, as the skip connection would have done.
    """
    name, changes = point_name(model, layer, model.site), []
    if model.site != "resid_mid" or model.mid_feeds_skip:
        return {name: tap}

    def write(resid: Resid) -> Resid:
        changes.append((new := tap(resid)) - resid)
        return new

    return {name: write, point_name(model, layer, POST): lambda resid: resid + changes.pop()}


def check_writes(model: Model, tokens: torch.Tensor) -> None:
    """Refuse a model in which what is written at the site does not go into the residual stream."""
    layers = [i for i in range(model.n_layers) if f"blocks.{i}.hook_{model.site}" in model.points]
    layer, seen = layers[0] if layers else 0, dict[str, Resid]()

    def keep(site: str, resid: Resid) -> Resid:
        seen[site] = resid.float()
        return resid

    def double(resid: Resid) -> Resid:
        return 2 * keep("written", resid)

    reads = {point_name(model, layer, site): partial(keep, site) for site in (*SUMMANDS, POST)}
    with tapped(model.points, taps_at(model, layer, double)), tapped(model.points, reads):
        model.module(tokens)
    if seen["written"].shape == (output := seen[POST]).shape:
        total = sum(seen[site] for site in SUMMANDS) + seen["written"] * (model.site == "resid_mid")
        if (total - output).norm() <= model.tolerance * output.norm():
            return
    raise Refusal(
        f"The {model.site} of {model.name} is not part of its residual stream. Use {POST}."
    )
