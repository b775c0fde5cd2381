"""Lengths, angles and turns of vectors along the last axis."""

import torch
from jaxtyping import Float
from torch import Tensor

# A float32 forward pass is noisy at about a millionth of the state's norm. An axis must stand
# ten times clear of that to count towards the numerical rank.
NOISE = 1e-5


def widened(vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
    """The vectors in at least float32."""
    return vectors.to(torch.promote_types(vectors.dtype, torch.float32))


def dot(a: Float[Tensor, "*#batch d"], b: Float[Tensor, "*#batch d"]) -> Float[Tensor, "*batch 1"]:
    """Inner products along the last axis, which is kept so that they scale vectors."""
    return (a * b).sum(dim=-1, keepdim=True)


def length(vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch 1"]:
    """Euclidean norms along the last axis, which is kept."""
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


def unit(vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
    """Scale to length one; a zero vector stays zero."""
    return vectors / length(vectors).clamp_min(torch.finfo(vectors.dtype).tiny)


def angle_between(
    a: Float[Tensor, "*batch d"], b: Float[Tensor, "*batch d"]
) -> Float[Tensor, "*batch 1"]:
    """The angle in radians. Unlike an arccosine, this form is accurate near 0 and π."""
    a, b = unit(a), unit(b)
    return 2 * torch.atan2(length(a - b), length(a + b))


def turn(
    vectors: Float[Tensor, "*batch d"], towards: Float[Tensor, "*batch d"], angle: Tensor
) -> Float[Tensor, "*batch d"]:
    """Turn through `angle` at unchanged length. With no sideways direction, stay put."""
    tiny = torch.finfo(vectors.dtype).tiny
    outward = vectors / (size := length(vectors).clamp_min(tiny))
    sideways = towards.addcmul(dot(towards, outward), outward, value=-1)
    across = sideways / (reach := length(sideways)).clamp_min(tiny)
    turned = torch.addcmul(angle.cos() * vectors, angle.sin() * size, across)
    return torch.where(reach <= NOISE * length(towards), vectors, turned)
