"""Whether a bin is made of a few huge coordinates."""

from collections.abc import Iterable, Iterator

from jaxtyping import Int
from torch import Tensor

from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band

HUGE_COORDINATES = 5


class Concentration(Definition):
    """Each part's energy in the state's five largest coordinates, beside five random ones."""

    name = "concentration"
    title = "Energy in the five largest coordinates"
    axis = "share of the part's energy"
    reading = (
        "Where a bin lies far above the null, five random coordinates, it mostly reflects a few "
        "huge activations."
    )
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        order = cloud.states.square().sum(dim=1).argsort(dim=-1, descending=True)
        return next(_shares_in(cloud, [order]))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        orders = (order[None] for order in draws.permutations(cloud.states.shape[-1]))
        yield from band("null", _shares_in(cloud, orders))


def _shares_in(cloud: Cloud, orders: Iterable[Int[Tensor, "#layer d_model"]]) -> Iterator[Table]:
    """Each part's share of its energy in the first few coordinates of each order."""
    energies = {bin: cloud.parts[bin].square().sum(dim=1) for bin in PARTS}
    for order in orders:
        chosen = order[:, :HUGE_COORDINATES].to(cloud.states.device)
        yield {b: e.take_along_dim(chosen, dim=-1).sum(-1) / e.sum(-1) for b, e in energies.items()}
