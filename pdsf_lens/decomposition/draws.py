"""Seeded random draws. They are made with NumPy, so that every device gets the same ones."""

import hashlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor


def generator(seed: int, *labels: object) -> np.random.Generator:
    """A stream that depends on the seed and the labels, and on nothing drawn before."""
    digest = hashlib.blake2b(repr((int(seed), *labels)).encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(digest))


def normal(rng: np.random.Generator, *shape: int, like: Tensor) -> Float[Tensor, "..."]:
    """Standard normal draws with the dtype and device of `like`."""
    return gaussian(rng, *shape).to(like)


def signs(rng: np.random.Generator, *shape: int) -> Float[Tensor, "..."]:
    """Fair draws of ±1."""
    return torch.from_numpy(rng.integers(0, 2, shape) * 2.0 - 1.0)


def permutation(rng: np.random.Generator, size: int) -> Int[Tensor, "size"]:
    """A uniformly random order."""
    return torch.from_numpy(rng.permutation(size))


def gaussian(rng: np.random.Generator, *shape: int) -> Float[Tensor, "..."]:
    """Standard normal draws in float64."""
    return torch.from_numpy(rng.standard_normal(shape))


@lru_cache(maxsize=8)  # every batch and layer of a call asks for the same draws
def per_text(
    draw: Callable[..., Tensor], texts: tuple[str, ...], seed: int, label: str, *shape: int
) -> Shaped[Tensor, "prompt ..."]:
    """A draw for each text, which depends on no other text."""
    return torch.stack([draw(generator(seed, label, text), *shape) for text in texts])


def haar(columns: Float[Tensor, "*batch n k"]) -> Float[Tensor, "*batch n k"]:
    """Turn Gaussian columns into uniformly distributed orthonormal ones.

    QR alone is not uniform, since its sign convention favours some directions.
    """
    q, r = torch.linalg.qr(columns)
    return q * r.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def unit_scores(rng: np.random.Generator, n: int, k: int, *, like: Tensor) -> Float[Tensor, "n k"]:
    """Gaussian scores made like real principal scores: centred, uncorrelated and of length one.

    Scaled by a cloud's singular values, they have exactly its covariance. Plain draws would add
    sampling error to that, and bias every control built on them. Columns past n − 1 are zero.
    """
    drawn = normal(rng, min(k, n - 1), n, like=like).T
    return F.pad(haar(drawn - drawn.mean(dim=0)), (0, k - drawn.shape[1]))
