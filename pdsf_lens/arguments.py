"""Arguments that many calls share: layers, seeds, counts and vectors."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch

from pdsf_lens.errors import Refusal

SEED = 42
# No list of layers, seeds or labels is longer, and an endless one must not fill the memory.
MAX_ITEMS = 10**6

Layer = int | float
"""A block from 0, negative from the end; or, as a float in (0, 1], a depth."""
Layers = Layer | Iterable[Layer] | Literal["all"]


class Usual(float):
    """A default depth, which can be told from the same depth given by the user."""


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list of plain Python values."""
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [value]
    if len(listed := list(islice(value, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise Refusal(f"{value!r:.60} has more than {MAX_ITEMS:,} items. Give fewer.")
    return listed


def block_of(layer: Layer, n_layers: int) -> int:
    """The block whose `resid_post` is meant."""
    if not isinstance(layer, bool):
        if isinstance(layer, Integral):
            if -n_layers <= int(layer) < n_layers:
                return int(layer) % n_layers
        elif isinstance(layer, Real) and 0 < layer <= 1:
            return max(1, math.floor(round(layer * n_layers, 9))) - 1  # 0.58 · 50 is 28.999…
    raise Refusal(
        f"Unknown layer {layer!r}. Give a block from 0 to {n_layers - 1} (or from -{n_layers} to "
        "-1, counting from the end), or a depth as a float in (0, 1]."
    )


def blocks_of(layers: Layers, n_layers: int, held: Sequence[int]) -> list[int]:
    """The distinct blocks meant, in order. They must be among those `held`."""
    if isinstance(layers, str) and layers == "all":
        return list(held)
    blocks = sorted({block_of(layer, n_layers) for layer in as_list(layers)})
    if not blocks:
        raise Refusal('No layer was given. Name one, or pass "all".')
    if missing := [block for block in blocks if block not in held]:
        raise Refusal(
            f"Layer {missing[0]} is not among the layers held, {list(held)}. Choose one of "
            'those, or fit with layers="all".'
        )
    return blocks


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise Refusal(f"{name} must be a whole number from {least} to {most:,}; got {value!r}.")
    return int(value)


def check_seed(seed: Any) -> int:
    """The seed, if it is one."""
    return whole_number("A seed", seed, least=0)


def as_floats(name: str, values: Any) -> torch.Tensor:
    """A tensor as it is, or an array or list of numbers as a tensor of floats."""
    if isinstance(values, torch.Tensor):
        return values if values.is_floating_point() else values.float()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is a tensor or an array; got {type(values).__name__}.")
    if any(isinstance(row, torch.Tensor) for row in values):
        return torch.stack([as_floats(name, row) for row in values])
    return torch.from_numpy(np.array(values, np.float32))
