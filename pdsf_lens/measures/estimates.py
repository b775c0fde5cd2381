"""Values with intervals: the jackknife for what was observed, and bands for its controls.

Pairs of prompts are not independent, and drawing with replacement makes duplicate rows that bias
every neighbour and cosine statistic. So intervals leave prompts out and fit again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from scipy.special import stdtrit

from pdsf_lens.arguments import SEED, check_seed, whole_number
from pdsf_lens.decomposition.draws import generator, permutation
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud

# The smallest and largest of 39 draws enclose a 40th with probability 38/40.
MIN_DRAWS = 39
MAX_DRAWS = 100_000
FOLDS = 10
SPLITS = 10

Table = Mapping[Any, Float[Tensor, "layer"]]
"""Values by layer, keyed by a bin's name or by a pair of bin and estimator."""


@dataclass(frozen=True)
class Estimate:
    """One curve over layers."""

    key: str | tuple[str, object]
    variant: str
    value: Float[Tensor, "layer"]
    low: Float[Tensor, "layer"] | None = None
    high: Float[Tensor, "layer"] | None = None
    interval: str | None = None


Curves = Iterator[Estimate]


@dataclass(frozen=True)
class Draws:
    """How controls are drawn. Draws never depend on the layer, so `layers=` changes no value."""

    seed: int = SEED
    draws: int = MIN_DRAWS
    least: int = MIN_DRAWS

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if whole_number("draws", self.draws, most=MAX_DRAWS) < self.least:
            raise Refusal(f"A 95% band needs draws >= {MIN_DRAWS}; got {self.draws}.")

    def streams(self, label: str, count: int | None = None) -> Iterator[np.random.Generator]:
        """One independent random stream per draw."""
        return (generator(self.seed, label, draw) for draw in range(count or self.draws))

    def permutations(self, size: int) -> Iterator[Int[Tensor, "size"]]:
        """One shuffled order per draw."""
        return (permutation(rng, size) for rng in self.streams("permutation"))

    def halves(self, cloud: Cloud) -> Iterator[tuple[Int[Tensor, "a"], Int[Tensor, "b"]]]:
        """Random splits into half of each group and the other half."""
        return (_halves(cloud, rng) for rng in self.streams("halves", SPLITS))


def points(variant: str, table: Table) -> Curves:
    """Values with no interval."""
    return (Estimate(key, variant, value) for key, value in table.items())


def _stacked(tables: Iterable[Table]) -> dict[Any, Float[Tensor, "draw layer"]]:
    drawn = list(tables)
    return {key: torch.stack([table[key] for table in drawn]).double() for key in drawn[0]}


def band(variant: str, tables: Iterable[Table]) -> Curves:
    """The median of a control's draws, and the order statistics that enclose 95% of new ones."""
    for key, draws in _stacked(tables).items():
        ordered, outside = draws.sort(dim=0).values, (len(draws) + 1) // 40
        middle = draws.quantile(0.5, dim=0)
        yield Estimate(key, variant, middle, ordered[outside - 1], ordered[-outside], "95% band")


def spread(variant: str, tables: Iterable[Table]) -> Curves:
    """The mean and range over random splits of the prompts."""
    for key, splits in _stacked(tables).items():
        low, high = splits.aminmax(dim=0)
        yield Estimate(key, variant, splits.mean(dim=0), low, high, f"range of {SPLITS} splits")


def jackknife(
    formula: Callable[[Cloud], Table], cloud: Cloud, seed: int, bounds: tuple[float, float]
) -> Curves:
    """The observed values, with 95% intervals from refits that each omit a tenth of the prompts."""
    prompts, owners = cloud.owners.cpu().unique(return_inverse=True)
    table, folds = formula(cloud), min(FOLDS, len(prompts))
    fold = permutation(generator(seed, "folds"), len(prompts))[owners] % folds
    refits = _stacked(formula(cloud.subset(torch.where(fold != k)[0])) for k in range(folds))
    for key, value in table.items():
        error = ((folds - 1) * refits[key].var(dim=0, correction=0)).sqrt()
        reach = float(stdtrit(folds - 1, 0.975)) * error
        low, high = (value - reach).clamp(*bounds), (value + reach).clamp(*bounds)
        yield Estimate(key, "observed", value, low, high, "95% jackknife")


def _halves(cloud: Cloud, rng: np.random.Generator) -> tuple[Int[Tensor, "a"], Int[Tensor, "b"]]:
    """Half of each group, and the other half. The second gets the odd prompt of a larger group."""
    groups = np.zeros(len(cloud), int) if cloud.groups is None else cloud.groups.cpu().numpy()
    _, rows, owners = np.unique(cloud.owners.cpu().numpy(), return_index=True, return_inverse=True)
    groups, first = groups[rows], np.zeros(len(rows), bool)  # a prompt's rows stay together
    for group in np.unique(groups):
        members = rng.permutation(np.flatnonzero(groups == group))
        first[members[: len(members) // 2]] = True
        if len(members) == 1:
            first[members] = rng.random() < 0.5
    first[0] |= not first.any()
    first[-1] &= not first.all()
    first = first[owners]
    return torch.from_numpy(np.flatnonzero(first)), torch.from_numpy(np.flatnonzero(~first))


def cohens_d(
    sizes: tuple[int, int], means: tuple[Tensor, Tensor], variances: tuple[Tensor, Tensor]
) -> Tensor:
    """The gap between two means in pooled standard deviations, from population variances."""
    pooled = ((sizes[0] - 1) * variances[0] + (sizes[1] - 1) * variances[1]) / (sum(sizes) - 2)
    return (means[0] - means[1]) / pooled.sqrt()
