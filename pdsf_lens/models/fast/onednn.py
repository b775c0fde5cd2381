"""Linear layers on a CPU, by whichever kernel is fastest there.

In float32 on a CPU with AVX-512, torch's default matrix product can be several times slower than
the oneDNN kernel that ships in the same wheel. With AVX2 alone, the default is as fast on many
rows, but shares out few rows badly between cores.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Up to these numbers of rows, reading the weight is much of the cost.
VERY_FEW_ROWS, FEW_ROWS = 4, 256
SLICE = 1024
_default = F.linear


def linear(
    input: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2 and input.is_cpu
    if not (plain and input.dtype == weight.dtype == torch.float32) or torch.is_grad_enabled():
        return _default(input, weight, bias)
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    if AVAILABLE and dense and (bias is None or bias.is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    if 0 < input.shape[:-1].numel() <= FEW_ROWS and weight.is_contiguous():
        output = _by_slices(input.reshape(-1, input.shape[-1]), weight).view(*input.shape[:-1], -1)
        return output if bias is None else output.add_(bias)
    return _default(input, weight, bias)


def _by_slices(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"]
) -> Float[Tensor, "row d_out"]:
    """A batched product with slices of the weight, so that each core reads only its own."""
    wanted = max(torch.get_num_threads(), len(weight) // SLICE)
    count = math.gcd(len(weight), 2 ** (wanted - 1).bit_length())
    slices, rows = weight.view(count, -1, weight.shape[1]), rows.expand(count, -1, -1)
    if rows.shape[1] <= VERY_FEW_ROWS:
        return torch.bmm(slices, rows.mT).flatten(0, 1).T.contiguous()
    return torch.bmm(rows, slices.mT).transpose(0, 1).flatten(1)


class Linear(nn.Module):
    """A linear layer over another module's weights."""

    def __init__(self, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> None:
        super().__init__()
        vars(self).update(weight=weight, bias=bias)

    def forward(self, input: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        return linear(input, self.weight, self.bias)  # type: ignore[arg-type]


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _default:
            return linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def matmuls(onednn: bool) -> AbstractContextManager[Any]:
    """If asked to, route the linear layers of code that we cannot replace through `linear`."""
    return _Rerouted() if onednn else nullcontext()
