"""A trial: the numbers that claims are judged on, with what their intervals need.

Each number is taken on all prompts, and again with each fold of them left out. Any difference or
ratio of such numbers then has a jackknife interval, in which both sides share their prompts. Every
prompt draws its own random edits, so that interval covers the seeds too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

from pdsf_lens import storage
from pdsf_lens.errors import Refusal

FOLDS, WHOLE = 12, -1
# With fewer groups than this, an interval over groups would be too wide to say anything.
MIN_GROUPS = 8
MIN_PROMPTS = 20

type Effect = pd.DataFrame
"""A column per layer. The first row is from all prompts, and each other leaves out one fold."""
Folds = NDArray[np.int64]


def check_enough(count: int) -> None:
    """Refuse too few prompts for a verdict."""
    if count < MIN_PROMPTS:
        raise Refusal(f"A verdict needs at least {MIN_PROMPTS} prompts; got {count}.")


def folds_of(count: int, groups: Sequence[str] | None, most: int = FOLDS) -> Folds:
    """Each prompt's fold. Prompts of a group may be variants of one, so they stay together."""
    check_enough(count)
    labels = np.zeros(count, int) if groups is None else pd.factorize(pd.Series(groups))[0]
    if labels.max() + 1 >= MIN_GROUPS:
        return labels % most
    return labels.argsort(kind="stable").argsort() % most  # a share of every group in each


def kept_rows(folds: Folds) -> dict[int, NDArray[np.bool_]]:
    """Which prompts count in each row of an `Effect`."""
    return {int(fold): folds != fold for fold in [WHOLE, *np.unique(folds)]}


def interval(effect: Effect) -> tuple[pd.Series, pd.Series]:
    """By layer: the value, and the reach of its 90% interval. Each end is a test at 5%."""
    refits, spare = effect.iloc[1:], len(effect) - 2
    return effect.iloc[0], stdtrit(spare, 0.95) * np.sqrt(spare * refits.var(ddof=0))


@dataclass(frozen=True, eq=False)
class Trial:
    """A `frame` of `statistic`, `layer`, `fold` and `value`, from this many `prompts`."""

    frame: pd.DataFrame
    prompts: int

    @classmethod
    def of_rows(cls, rows: Sequence[tuple[str, int, int, float]], prompts: int) -> Trial:
        """A trial from the rows of its frame."""
        return cls(pd.DataFrame(rows, columns=["statistic", "layer", "fold", "value"]), prompts)

    @classmethod
    def of_prompts(cls, values: Mapping[int, pd.DataFrame], folds: Folds) -> Trial:
        """Means over prompts. Each layer gives a row per prompt, and columns keyed by tuples.

        A column with too few known values has no mean.
        """
        rows = [
            (", ".join(key), layer, fold, mean)
            for layer, table in values.items()
            for enough in [table.loc[:, table.count() >= MIN_PROMPTS].astype(float)]
            for fold, kept in kept_rows(folds).items()
            for key, mean in enough[kept[enough.index]].mean().items()
        ]
        return cls.of_rows(rows, min(len(table) for table in values.values()))

    def __getitem__(self, key: tuple[str, ...]) -> Effect:
        rows = self.frame[self.frame["statistic"] == ", ".join(key)]
        if rows["value"].isna().all():
            raise Refusal(f"These prompts or their groups are too few for: {', '.join(key)}.")
        return rows.pivot(index="fold", columns="layer", values="value")

    def save(self, path: storage.PathLike) -> None:
        """Save to one file, atomically."""
        storage.save(path, "Trial", vars(self))

    @classmethod
    def load(cls, path: storage.PathLike) -> Trial:
        """Open a saved trial."""
        return cls(**storage.load(path, ["Trial"])[1])
