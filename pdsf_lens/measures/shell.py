"""How thin a shell the states lie on."""

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.draws import unit_scores
from pdsf_lens.decomposition.pca import centre
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, points


class Shell(Definition):
    """The spread of ‖h‖, beside an isotropic Gaussian and one with the states' own moments."""

    name = "shell"
    title = "Thickness of the shell"
    axis = "value"
    reading = (
        "A small coefficient of variation of ‖h‖ means a thin shell; it is thinner than the mean "
        "and covariance imply only below the null, while isotropic is the textbook Gaussian. "
        "Prompt length is the spread that the lengths of the texts predict."
    )
    estimators = ("coefficient of variation", "radial share")
    share_y = False
    bounds = (0, torch.inf)

    def formula(self, cloud: Cloud) -> Table:
        return _thickness(cloud.states)

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        layers, n, d = cloud.states.shape
        share = torch.full((layers,), 1 / (2 * d), dtype=torch.float64)
        yield from points("isotropic", _table(share.sqrt(), share))
        if cloud.lengths is not None:
            yield from points("prompt length", _by_length(cloud.states, cloud.lengths))
        axes = cloud.plain_axes
        root = (axes.directions(d) * axes.variances[:, None].sqrt()).mT.to(cloud.states)
        mean, rank = cloud.states.mean(dim=1, keepdim=True), root.shape[1]
        scores = (unit_scores(rng, n, rank, like=root) for rng in draws.streams("gaussian"))
        yield from band("null", (_thickness(mean + each @ root) for each in scores))


def _table(cv: Float[Tensor, "layer"], radial: Float[Tensor, "layer"]) -> Table:
    return {
        ("state", "coefficient of variation"): cv,
        ("state", "implied dimension"): 1 / (2 * cv.square()),
        ("state", "radial share"): radial,
        ("state", "angular share"): 1 - radial,
    }


def _by_length(
    states: Float[Tensor, "layer prompt d"], lengths: Float[Tensor, "prompt k"]
) -> Table:
    """The spread of the norms that a regression on the prompts' lengths predicts."""
    norms, predictors = (
        states.norm(dim=-1).double(),
        centre(torch.cat([lengths, lengths.log1p()], 1)),
    )
    predicted = norms @ predictors @ torch.linalg.pinv(predictors)
    return {("state", "coefficient of variation"): predicted.std(-1, correction=0) / norms.mean(-1)}


def _thickness(states: Float[Tensor, "layer prompt d"]) -> Table:
    norms = states.norm(dim=-1).double()
    radial = norms.var(dim=-1, correction=0)
    total = centre(states).norm(dim=-1).double().square().mean(dim=-1)
    return _table(radial.sqrt() / norms.mean(dim=-1), radial / total)
