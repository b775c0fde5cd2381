"""Principal axes, participation ratios and principal angles, batched over layers.

Axes come from the smaller of the Gram and covariance matrices, in float64: for n rows of width d
that costs n·d·min(n, d) and one symmetric eigendecomposition of size min(n, d).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.decomposition.vectors import NOISE


def centre(rows: Float[Tensor, "*batch row d"]) -> Float[Tensor, "*batch row d"]:
    """Remove the mean row."""
    return rows - rows.mean(dim=-2, keepdim=True)


def variance_shares(
    parts: Float[Tensor, "bin batch row d"], counted: Bool[Tensor, "batch row"] | None = None
) -> Float[Tensor, "bin batch"]:
    """Each part's variance across the counted rows, as a share of the first four parts' together.

    Each row has its own anchor, so those four variances need not add up to the state's.
    """
    weights = (
        torch.ones_like(parts[0, ..., :1]) if counted is None else counted[..., None].to(parts)
    )
    mean = (parts * weights).sum(dim=-2, keepdim=True) / weights.sum(dim=-2, keepdim=True)
    variances = ((parts - mean) * weights).norm(dim=-1).double().square().sum(dim=-1)
    return variances / variances[:4].sum(dim=0)


def fix_signs(columns: Float[Tensor, "*batch d k"]) -> Float[Tensor, "*batch d k"]:
    """Make each column's largest entry positive, so that every device gives the same basis."""
    return columns * columns.gather(-2, columns.abs().argmax(dim=-2, keepdim=True)).sign()


def window(
    columns: Float[Tensor, "layer row k"], start: int | Tensor, count: Int[Tensor, "layer"]
) -> Float[Tensor, "layer row widest"]:
    """Each layer's `count` columns from `start` on, padded with zero columns to one width."""
    offsets = torch.arange(max(1, int(count.max())), device=columns.device)
    index = ((start + torch.zeros_like(count))[:, None] + offsets).clamp_max(columns.shape[-1] - 1)
    wanted = rearrange(offsets < count[:, None], "layer k -> layer 1 k")
    return columns.take_along_dim(rearrange(index, "layer k -> layer 1 k"), dim=-1) * wanted


def after(values: Float[Tensor, "layer k"], start: Int[Tensor, "layer"]) -> Float[Tensor, "l k"]:
    """Each layer's values from `start` on; earlier ones become zero."""
    return values * (torch.arange(values.shape[-1], device=values.device) >= start[:, None])


def stack_padded(bases: Sequence[Float[Tensor, "layer d _"]]) -> Float[Tensor, "layers d widest"]:
    """Join bases along the layer axis, padding the narrower ones with zero columns."""
    widest = max(1, *(basis.shape[-1] for basis in bases))
    return torch.cat([F.pad(basis, (0, widest - basis.shape[-1])) for basis in bases])


def participation_ratio(variances: Float[Tensor, "*batch k"]) -> Float[Tensor, "*batch"]:
    """(Σλ)²/Σλ²: how many axes share the variance. Missing where there is none."""
    return variances.sum(dim=-1).square() / variances.square().sum(dim=-1)


def rounded_ratio(variances: Float[Tensor, "*batch k"], low: int, high: int) -> Int[Tensor, "*b"]:
    """The participation ratio as a rank: rounded, and held between `low` and `high`."""
    return participation_ratio(variances).nan_to_num(0).round().clamp(low, high).long()


def scatter(centred: Float[Tensor, "layer row d"]) -> Float[Tensor, "layer m m"]:
    """The smaller of the Gram and covariance matrices, which share their nonzero eigenvalues."""
    n, d = centred.shape[-2:]
    return centred @ centred.mT if n <= d else centred.mT @ centred


def spectrum(rows: Float[Tensor, "layer row d"]) -> Float[Tensor, "layer m"]:
    """Squared singular values of the centred rows, largest first, without their axes."""
    return torch.linalg.eigvalsh(scatter(centre(rows.double()))).flip(-1).clamp_min(0)


@dataclass(frozen=True)
class Axes:
    """The principal axes of each layer's rows. Axes past the numerical rank are zero.

    `rows` are centred. They are those that the axes were found in, unless `over` put in others.
    Axes that were found from sums alone have none.
    """

    rows: Float[Tensor, "layer row d"]
    variances: Float[Tensor, "layer m"]
    _vectors: Float[Tensor, "layer m m"]
    _found_in: Float[Tensor, "layer n d"]

    @classmethod
    def of(cls, rows: Float[Tensor, "layer row d"]) -> Axes:
        """Centre `rows` and find their axes."""
        rows = rows.double()
        centred, squares = centre(rows), torch.linalg.matrix_norm(rows).square()
        return cls(centred, *_eigen(scatter(centred), squares, *rows.shape[-2:]), centred)

    @classmethod
    def of_sums(
        cls, n: int, sums: Float[Tensor, "layer d"], products: Float[Tensor, "layer d d"]
    ) -> Axes:
        """The axes of n rows x, from Σx and Σxxᵀ."""
        covariance = products - einsum(sums, sums / n, "layer i, layer j -> layer i j")
        squares, none = einsum(products, "layer i i -> layer"), products[:, :0]
        return cls(none, *_eigen(covariance, squares, n, sums.shape[-1]), none)

    def over(self, rows: Float[Tensor, "layer row d"]) -> Axes:
        """The same axes and variances, to take the scores of other rows along them."""
        moved = {name: tensor.to(rows.device) for name, tensor in vars(self).items()}
        return Axes(**moved | {"rows": centre(rows.double())})

    @property
    def rank(self) -> Int[Tensor, "layer"]:
        """The numerical rank of each layer's centred rows."""
        return (self.variances > 0).sum(dim=-1)

    def directions(self, count: int) -> Float[Tensor, "layer d count"]:
        """The first `count` unit axes."""
        n, d = self._found_in.shape[-2:]
        variances = rearrange(self.variances[:, : max(1, count)], "layer k -> layer 1 k")
        vectors = self._vectors[..., : variances.shape[-1]]
        if 0 < n <= d:  # the vectors are those of the Gram matrix
            vectors = ((vectors * variances.rsqrt()).mT @ self._found_in).mT
        return fix_signs(torch.where(variances > 0, vectors, 0))

    def scores(self, count: int) -> Float[Tensor, "layer row count"]:
        """The centred rows' coordinates along the first `count` axes."""
        return self.rows @ self.directions(count)

    def basis(self, count: Int[Tensor, "layer"]) -> Float[Tensor, "layer d widest"]:
        """Each layer's first `count` axes."""
        return window(self.directions(int(count.max())), 0, count)


def _eigen(
    matrix: Float[Tensor, "layer m m"], squares: Float[Tensor, "layer"], n: int, d: int
) -> tuple[Float[Tensor, "layer m"], Float[Tensor, "layer m m"]]:
    """Eigenvalues, largest first, and their vectors. The rows' sum of squares sets the noise."""
    values, vectors = torch.linalg.eigh(matrix)
    floor = (NOISE * (1 + math.sqrt(n / d))) ** 2 * squares[:, None] / n
    return (values * (values > floor)).flip(-1), vectors.flip(-1)


def rank_of(basis: Float[Tensor, "*batch d k"]) -> Int[Tensor, "*batch"]:
    """How many columns of a padded basis are not padding."""
    return basis.ne(0).any(dim=-2).sum(dim=-1)


def mean_principal_angle(
    a: Float[Tensor, "layer d j"], b: Float[Tensor, "layer d k"]
) -> Float[Tensor, "layer"]:
    """The mean angle in degrees between two padded orthonormal bases; missing if one is empty."""
    overlap = einsum(a.double(), b.double(), "l d j, l d k -> l j k")
    # These are its singular values, which a GPU would find one layer at a time.
    cosines = torch.linalg.eigvalsh(scatter(overlap)).flip(-1).clamp_min(0).sqrt()
    # Bases are stored in float32, whose rounding an arccosine would turn into a visible angle.
    cosines = torch.where(cosines > 1 - 2 * torch.finfo(torch.float32).eps, 1, cosines)
    shared = torch.minimum(rank_of(a), rank_of(b))
    real = torch.arange(cosines.shape[-1], device=a.device) < shared[:, None]
    return (cosines.acos().rad2deg() * real).sum(dim=-1) / shared
