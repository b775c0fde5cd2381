"""What every result can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from pdsf_lens import storage
from pdsf_lens.arguments import Layer, block_of
from pdsf_lens.errors import Refusal
from pdsf_lens.plots import markup

Names = str | Sequence[str] | None


@dataclass(frozen=True, eq=False, repr=False)
class Result(ABC):
    """A tidy `frame`, and the `provenance`: model, revision, dtype, method, seeds and versions.

    >>> path = lens.energy().save("energy.pdsf")
    >>> pdsf.Result.load(path).provenance["method"]
    'exact'
    """

    frame: pd.DataFrame
    provenance: dict[str, Any]

    @property
    @abstractmethod
    def title(self) -> str:
        """What this is."""

    @property
    @abstractmethod
    def reading(self) -> str:
        """How to read it."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """A compact table."""

    @abstractmethod
    def plot(self) -> go.Figure:
        """The main figure."""

    def save(self, path: storage.PathLike) -> Path:
        """Save to one file, atomically."""
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        return storage.save(path, type(self).__name__, content)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved result. `Result.load` opens any kind."""
        kinds = {kind.__name__: kind for kind in cls._kinds()}
        kind, content = storage.load(path, kinds)
        return kinds[kind](**content)

    @classmethod
    def _kinds(cls) -> Iterator[type[Self]]:
        yield cls
        for subclass in cls.__subclasses__():
            yield from subclass._kinds()

    def to_csv(self, path: storage.PathLike) -> Path:
        """Export the frame. Text that a spreadsheet would run or convert gets a leading `'`."""
        return storage.export_csv(self.frame, path)

    def _block(self, layer: Layer | None) -> int:
        """The block that `layer` means; by default the frame's nearest to 70% depth."""
        block = block_of(0.7 if layer is None else layer, self.provenance["n_layers"])
        held = pick(self.frame, "layer", None if layer is None else block)["layer"].unique()
        return int(held[abs(held - block).argmin()])

    def _at_layer(self, frame: pd.DataFrame, layer: Any) -> pd.DataFrame:
        """The rows of one edited layer; all of them for None."""
        if isinstance(layer, Real):  # and not a label of layers edited together, such as "3+7"
            layer = block_of(layer, self.provenance["n_layers"])  # type: ignore[arg-type]
            layer = layer if frame["layer"].dtype.kind == "i" else str(layer)
        return pick(frame, "layer", layer)

    def _repr_html_(self) -> str:
        return markup.table(self.title, self.summary(), self.reading)

    def __repr__(self) -> str:
        summary = self.summary()
        shown = {"index": any(summary.index.names), "max_rows": markup.MAX_TABLE_ROWS}
        table = summary.to_string(float_format="{:.3g}".format, **shown)
        return f"{self.title}\n{table}\n{self.reading}"


def pick(frame: pd.DataFrame, column: str, wanted: Any) -> pd.DataFrame:
    """The rows with the wanted value or values; all of them for None."""
    if wanted is None:
        return frame
    values = list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]
    held = frame[column].dropna().unique().tolist() if column in frame else []
    if unknown := [value for value in values if value not in held]:
        raise Refusal(f"This result has no {column} {unknown[0]!r}. Choose from {held}.")
    return frame[frame[column].isin(values)]


def some_layers(frame: pd.DataFrame, count: int = 6) -> pd.DataFrame:
    """The rows of a few evenly spaced layers, for a table."""
    layers = sorted(frame["layer"].unique())
    chosen = [layers[round(k * (len(layers) - 1) / (count - 1))] for k in range(count)]
    return pick(frame, "layer", chosen)


def layer_table(frame: pd.DataFrame, rows: Sequence[str]) -> pd.DataFrame:
    """`value` with a column per layer, and rows in the order in which their labels first appear."""
    ordered = frame.assign(**{c: pd.Categorical(frame[c], frame[c].unique()) for c in rows})
    return ordered.pivot(index=list(rows), columns="layer", values="value")


def tidy(values: Tensor, **axes: Sequence[Any]) -> pd.DataFrame:
    """A tensor as a frame, with a column for each axis and one for the value."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    return pd.DataFrame({"value": values.double().flatten().cpu().numpy()}, index).reset_index()
