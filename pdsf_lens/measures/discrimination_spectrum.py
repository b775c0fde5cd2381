"""Where along the spectrum groups stop pointing the same way."""

from collections.abc import Iterable, Iterator

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.discrimination import effects, groups_of, surrogates
from pdsf_lens.measures.estimates import Curves, Draws, Table, band
from pdsf_lens.measures.spectrum import SHOWN_AXES

# Axes per window along the spectrum: a cosine in fewer is mostly noise.
WINDOW = 8


class DiscriminationSpectrum(Definition):
    """Discrimination in consecutive windows of eight principal axes, beside the surrogate."""

    name = "discrimination spectrum"
    title = "Discrimination along the spectrum"
    axis = "Cohen's d in windows of 8 axes"
    reading = (
        "Where the curve follows the surrogate, its fall and its change of sign come from group "
        "means and covariance alone."
    )
    span = WINDOW
    pairwise = True
    along_axes = True
    paper_ranks = True
    jackknife = False

    def formula(self, cloud: Cloud) -> Table:
        return next(_by_window(cloud, [cloud.rest]))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from band("surrogate", _by_window(cloud, surrogates(cloud, draws)))


def _by_window(cloud: Cloud, rests: Iterable[Float[Tensor, "layer prompt d"]]) -> Iterator[Table]:
    groups, count = groups_of(cloud), min(SHOWN_AXES, len(cloud.origin or cloud) - 1)
    directions = cloud.axes.directions(count)
    starts = range(0, max(1, directions.shape[-1] - WINDOW + 1), WINDOW)
    for scores in (rest @ directions for rest in rests):
        yield effects({("X", k): scores[..., k : k + WINDOW] for k in starts}, groups)
