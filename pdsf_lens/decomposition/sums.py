"""The sums from which bases can be fitted to more rows than memory holds."""

from typing import Any

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors, States, without_anchors
from pdsf_lens.decomposition.pca import Axes


class Sums:
    """Σh, Σx and Σxxᵀ by layer, in float64, where x is a state h without its anchor."""

    def __init__(self) -> None:
        self.count = 0
        self._h: Any = 0
        self._x: Any = 0
        self._xx: Any = 0

    def add(self, H: States, u: Anchors) -> None:
        """Take in more rows."""
        X = without_anchors(H, u)
        self.count += H.shape[1]
        self._h += H.double().sum(dim=1)
        self._x += X.sum(dim=1)
        self._xx += einsum(X, X, "layer row i, layer row j -> layer i j")

    @property
    def mean(self) -> Float[Tensor, "layer d_model"]:
        """The mean state."""
        return self._h / self.count

    def axes(self, layers: list[int]) -> Axes:
        """The principal axes of X at some of the layers."""
        return Axes.of_sums(self.count, self._x[layers], self._xx[layers])
