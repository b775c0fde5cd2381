"""Giving our kernels to the model's own linear layers, for one pass in which hooks must run.

`kernels.matmuls` finds every product, but it slows each call of torch, and a bridge makes many.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pdsf_lens.models.fast.kernels import linear


@dataclass(frozen=True)
class _Forward:
    layer: Any

    def __call__(self, input: Tensor) -> Tensor:
        weight = self.layer.weight  # read anew, as a hook may replace it
        return linear(input, weight.T if type(self.layer) is Conv1D else weight, self.layer.bias)


def linear_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that can be rerouted."""
    return [module for module in modules if type(module) in (nn.Linear, Conv1D)]


@contextmanager
def rerouted(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Run these layers through `kernels.linear`, unless a `forward` has been put on them."""
    free = [layer for layer in layers if "forward" not in vars(layer)]
    try:
        for layer in free:
            vars(layer)["forward"] = _Forward(layer)
        yield
    finally:
        for layer in free:
            vars(layer).pop("forward", None)
