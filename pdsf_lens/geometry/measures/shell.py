"""How thin a shell the states lie on."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry.cloud import Cloud
from pdsf_lens.geometry.draws import unit_scores
from pdsf_lens.geometry.estimates import Controls, Estimate, Table, band, observed, points
from pdsf_lens.geometry.pca import centre


def _table(cv: Float[Tensor, "layer"], radial: Float[Tensor, "layer"]) -> Table:
    return {
        ("state", "coefficient of variation"): cv,
        ("state", "implied dimension"): 1 / (2 * cv.square()),
        ("state", "radial share"): radial,
        ("state", "angular share"): 1 - radial,
    }


def _thickness(states: Float[Tensor, "layer prompt d"]) -> Table:
    norms = states.norm(dim=-1).double()
    radial = norms.var(dim=-1, correction=0)
    total = centre(states).norm(dim=-1).double().square().mean(dim=-1)
    return _table(radial.sqrt() / norms.mean(dim=-1), radial / total)


def shell(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """The spread of ‖h‖, beside an isotropic Gaussian and one with the states' own moments."""
    yield from observed(lambda c: _thickness(c.states), cloud, controls, bounds=(0, torch.inf))
    if controls is None:
        return
    layers, n, d = cloud.states.shape
    share = torch.full((layers,), 1 / (2 * d), dtype=torch.float64)
    yield from points("isotropic", _table(share.sqrt(), share))
    axes = cloud.plain_axes
    root = (axes.directions(d) * axes.variances[:, None].sqrt()).mT.to(cloud.states)
    mean = cloud.states.mean(dim=1, keepdim=True)
    draws = (unit_scores(rng, n, root.shape[1], like=root) for rng in controls.streams("gaussian"))
    yield from band("null", (_thickness(mean + draw @ root) for draw in draws))
