"""The variance along each principal axis, through which the bins are cut."""

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.measures.cloud import Cloud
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
        return _shares(cloud, cloud.axes.variances)

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from band("null", (_shares(cloud, drawn) for drawn in uncorrelated(cloud, draws)))


def _shares(cloud: Cloud, variances: Float[Tensor, "layer k"]) -> Table:
    shown = (variances / variances.sum(dim=-1, keepdim=True)).T
    return {("X", k): shown[k] for k in range(min(SHOWN_AXES, len(cloud) - 1, len(shown)))}
