"""The variance along each principal axis, through which the bins are cut."""

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.pca import centre, spectrum
from pdsf_lens.measures.cloud import Cloud, energy_of
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.dimension import uncorrelated
from pdsf_lens.measures.estimates import Curves, Draws, Table, band

# Enough axes to show the widest D, S and F-topK and some of what follows.
SHOWN_AXES = 100


class VarianceSpectrum(Definition):
    """Each principal axis's share of the variance of X."""

    name = "spectrum"
    title = "Variance spectrum"
    axis = "share of variance"
    reading = (
        "D and S are cuts through this curve: a step at a cut would mark a real boundary, and axes "
        "above the null carry more than uncorrelated coordinates would."
    )
    along_axes = True
    jackknife = False

    def formula(self, cloud: Cloud) -> Table:
        return _shares(cloud, None)

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from band("null", (_shares(cloud, rows) for rows in uncorrelated(cloud, draws)))


def _shares(cloud: Cloud, x: Float[Tensor, "layer prompt d"] | None) -> Table:
    """Along the rows' own axes or, where the bases were carried over, along the origin's."""
    count = min(SHOWN_AXES, len(cloud.origin or cloud) - 1)
    if cloud.carried:
        rows = cloud.axes.rows if x is None else centre(x)
        shares = (rows @ cloud.axes.directions(count)).square().sum(dim=1).T / energy_of(rows)
    else:
        variances = cloud.axes.variances if x is None else spectrum(x)
        shares = variances.T / variances.sum(dim=-1)
    return {("X", k): share for k, share in enumerate(shares[:count])}
