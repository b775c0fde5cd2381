"""Whether the prompts' designed 0/1 factors show in D."""

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, cohens_d


class FactorEffects(Definition):
    """Cohen's d of ‖Dᵀ(x − mean x)‖² between each factor's levels, 1 minus 0."""

    name = "factor effects"
    title = "Effect of each factor on D"
    axis = "Cohen's d, level 1 minus level 0"
    reading = (
        "A factor changes how far out in D a prompt lies where its effect leaves the null band of "
        "permuted levels."
    )
    key = "factors"
    by_prompt = True

    def formula(self, cloud: Cloud) -> Table:
        if not cloud.factors:
            raise Refusal("These prompts have no 0/1 factors. Use the factual set, or add some.")
        return _effects(cloud, _reach(cloud))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        reach, orders = _reach(cloud), draws.permutations(len(cloud))
        yield from band("null", (_effects(cloud, reach[:, order]) for order in orders))


def _reach(cloud: Cloud) -> Float[Tensor, "layer prompt"]:
    return (cloud.axes.rows @ cloud.bases["D"]).square().sum(dim=-1)


def _effects(cloud: Cloud, reach: Float[Tensor, "layer prompt"]) -> Table:
    table = {}
    for name, levels in cloud.factors.items():
        on, off = reach.T[levels == 1], reach.T[levels == 0]
        means = on.mean(dim=0), off.mean(dim=0)
        variances = (on - means[0]).square().mean(dim=0), (off - means[1]).square().mean(dim=0)
        table["D", name] = cohens_d((len(on), len(off)), means, variances)
    return table
