"""Whether a bin only repeats which token the anchor is."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from pdsf_lens.decomposition.pca import centre
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud, energy_of, group_means
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, points


class AnchorShare(Definition):
    """The share of each bin's variance that is explained by which token is the anchor."""

    name = "anchor share"
    title = "Variance explained by the anchor's identity"
    axis = "share of the bin's variance"
    reading = (
        "Removing each prompt's own anchor can write that token into a bin, so only what the cut "
        "with no anchor shows above the null, shuffled tokens, belongs to the model."
    )
    needs_anchor = True
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        return next(_explained(cloud, [slice(None)]))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from points("no anchor", self.formula(cloud.unanchored))
        yield from band("null", _explained(cloud, draws.permutations(len(cloud))))


def _explained(cloud: Cloud, orders: Iterable[slice | Tensor]) -> Iterator[Table]:
    """The share of variance between the means of the anchor tokens, taken in each order."""
    if cloud.tokens is None:
        raise Refusal("The anchor's share needs a lens with an anchor, and its tokens.")
    cuts = {bin: centre(rows) for bin, rows in cloud.cut(cloud.rest).items()}
    for tokens in (cloud.tokens[order] for order in orders):
        yield {bin: energy_of(group_means(r, tokens)) / energy_of(r) for bin, r in cuts.items()}
