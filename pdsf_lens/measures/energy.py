"""How much of the state each bin holds."""

from pdsf_lens.measures.cloud import Cloud, energy_of
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, points
from pdsf_lens.measures.variance import by_chance, present, shares_of


class Energy(Definition):
    """Σ‖part‖²/Σ‖h‖², beside the share of variance and the share of a random subspace."""

    name = "energy"
    title = "Energy by bin"
    axis = "share of the state's energy"
    reading = (
        "Observed is each part's share of ‖h‖², and variance its share of the four parts' "
        "variances across prompts; a bin holds more than its width explains where they exceed the "
        "null, a random subspace of the same rank."
    )
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        total = energy_of(cloud.states)
        return {bin: present(energy_of(cloud.parts[bin])) / total for bin in cloud.bins}

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from points("variance", shares_of(cloud.parts, cloud.bins))
        yield from points("null", by_chance(cloud))
