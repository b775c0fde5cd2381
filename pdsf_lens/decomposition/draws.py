"""Seeded random draws.

Those of edits come from NumPy, so every device gets the same ones. The large ones of the controls
are made where they are used. In both, a longer draw begins as a shorter one does.
"""

import hashlib
import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

# Where NumPy's own generator is the faster one.
ON_HOST = {"cpu"}
# The constants of Steele, Lea and Flood's generator.
SPLIT_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def generator(seed: int, *labels: object) -> np.random.Generator:
    """A stream that depends on the seed and the labels, and on nothing drawn before."""
    digest = hashlib.blake2b(repr((int(seed), *labels)).encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(digest))


def uniform(rng: np.random.Generator, count: int, device: torch.device) -> Float[Tensor, "count"]:
    """Draws inside (0, 1) by SplitMix64, which is plain arithmetic and so runs on any device."""

    def shifted(bits: Tensor, by: int) -> Tensor:
        return bits >> by & (1 << 64 - by) - 1

    step, first, second = (c - 2**64 for c in SPLIT_MIX)
    bits = torch.arange(1, count + 1, device=device) * step + int(rng.integers(2**63))
    bits = (bits ^ shifted(bits, 30)) * first
    bits = (bits ^ shifted(bits, 27)) * second
    top = shifted(bits ^ shifted(bits, 31), 12)
    return ((top.cpu() if top.is_mps else top).double() + 0.5) / 2**52


def normal(rng: np.random.Generator, *shape: int, like: Tensor) -> Float[Tensor, "..."]:
    """Standard normal draws with the dtype and device of `like`."""
    if like.device.type in ON_HOST:
        return gaussian(rng, *shape).to(like)
    return torch.special.ndtri(uniform(rng, math.prod(shape), like.device)).view(shape).to(like)


def signs_like(rng: np.random.Generator, like: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    """Fair draws of ±1 with the shape, dtype and device of `like`."""
    if like.device.type in ON_HOST:
        return signs(rng, *like.shape).to(like)
    return (uniform(rng, like.numel(), like.device) - 0.5).sign().view(like.shape).to(like)


def signs(rng: np.random.Generator, *shape: int) -> Float[Tensor, "..."]:
    """Fair draws of ±1."""
    return torch.from_numpy(rng.integers(0, 2, shape) * 2.0 - 1.0)


def permutation(rng: np.random.Generator, size: int) -> Int[Tensor, "size"]:
    """A uniformly random order."""
    return torch.from_numpy(rng.permutation(size))


def gaussian(rng: np.random.Generator, *shape: int) -> Float[Tensor, "..."]:
    """Standard normal draws in float64."""
    return torch.from_numpy(rng.standard_normal(shape))


@lru_cache(maxsize=8)  # every layer of a batch asks for the same draws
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
