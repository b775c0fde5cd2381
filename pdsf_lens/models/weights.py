"""A fingerprint of a model's weights, which tells a change from a cast or a move.

Writing through `.data` leaves no trace on a parameter, so every weight is read. That takes no
longer than generating one token.
"""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor, nn

from pdsf_lens.models.alterations import short_name
from pdsf_lens.models.fast.kernels import linear

# How far the order of summation, and so the device, moves a sketch, relative to its norm.
SUMMATION = 1e-5
# Numbers that are widened to float32 at once, and those of each weight that are kept as they are.
SLICE, SAMPLE = 2**22, 1024
# A product with fewer rows could be small by chance, so such a weight is kept whole.
MIN_ROWS = 64


@cache
def _probe(width: int, device: torch.device) -> Float[Tensor, "width"]:
    return torch.arange(width, dtype=torch.float64).square().add(1).sin().float().to(device)


@dataclass(frozen=True)
class Sketch:
    """A weight's product with a fixed vector, and a sample of its numbers."""

    weight: weakref.ref[Tensor]
    product: Float[Tensor, "row"]
    sample: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Sketch":
        if weight.dtype == torch.uint8:  # packed 4-bit numbers, which a kernel may rearrange
            total = (weight.data >> 4).sum() + (weight.data & 15).sum()
            return cls(weakref.ref(weight), total.double()[None], total.new_zeros(0))
        width = weight.shape[-1] if weight.ndim > 1 else 1
        rows = weight.detach().reshape(-1, width if weight.numel() >= MIN_ROWS * width else 1)
        probe, step = (
            _probe(rows.shape[1], rows.device),
            max(1, SLICE * (1 if rows.is_cpu else 8) // rows.shape[1]),
        )
        pieces = [rows] if rows.dtype == torch.float32 else rows.split(step)
        product = torch.cat([linear(probe[None], piece.float())[0] for piece in pieces])
        sample = rows[:: max(1, rows.numel() // SAMPLE)].clone()
        return cls(weakref.ref(weight), product.nan_to_num(0, 0, 0), sample)

    def matches(self, now: "Sketch") -> bool:
        """Whether the weight is the same, or has only been rounded to half precision since."""
        if now.product.shape != self.product.shape:
            return False
        if torch.equal(product := now.product.to(self.product), self.product):
            return True
        gap, size = (product - self.product).norm(), self.product.norm()
        return bool(gap <= SUMMATION * size) or any(
            gap <= torch.finfo(half).eps * size + torch.finfo(half).tiny
            and not _fits(self.sample, half)
            and _fits(now.weight(), half)
            for half in (torch.bfloat16, torch.float16)
        )


def _fits(values: Tensor | None, dtype: torch.dtype) -> bool:
    return values is not None and torch.equal(values.to(dtype).to(values.dtype), values)


Fingerprint = dict[str, Sketch]


def fingerprint(modules: Mapping[str, nn.Module]) -> Fingerprint:
    """A sketch of each weight, by name. Weights that are offloaded to disk are left out."""
    weights = {
        short_name(f"{name}.{key}"): weight
        for name, module in modules.items()
        for key, weight in module._parameters.items()
        if weight is not None and weight.numel() and not weight.is_meta
    }
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        distinct = {weight: Sketch.of(weight) for weight in set(weights.values())}
    return {name: distinct[weight] for name, weight in weights.items()}


def changed(then: Fingerprint, now: Fingerprint, spliced: Collection[str]) -> list[str]:
    """The weights that have other values now. Those of added or removed modules do not count."""
    moved, under = {id(s.weight()): s for s in now.values()}, tuple(f"{s}." for s in spliced)
    named = {name: sketch for name, sketch in now.items() if not name.startswith(under)}
    return [
        name
        for name, old in then.items()
        if (new := named.get(name) or moved.get(id(old.weight()))) and not old.matches(new)
    ]
