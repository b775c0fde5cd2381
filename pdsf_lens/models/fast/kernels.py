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

ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Up to these numbers of rows, reading the weight is much of the cost.
VERY_FEW_ROWS, FEW_ROWS = 4, 256
SLICE = 1024
_default = F.linear
Kernel = Callable[[Float[Tensor, "*batch d_in"]], Float[Tensor, "*batch d_out"]]


def kernel_for(weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None) -> Kernel:
    """What `torch.nn.functional.linear` does with these weights, for passes with no gradient."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2
    if plain and weight.is_cpu and weight.dtype == torch.float32:
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        if ONEDNN and dense and (bias is None or bias.is_contiguous()):
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        if weight.is_contiguous():
            return _by_slices(weight, bias)
    return lambda x: _default(x, weight, bias)


def _by_slices(weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> Kernel:
    """A batched product with slices of the weight, so that each core reads only its own."""
    (d_out, d_in), threads = weight.shape, torch.get_num_threads()
    count = math.gcd(d_out, 2 ** (max(threads, d_out // SLICE) - 1).bit_length())
    slices = weight.view(count, -1, d_in)

    def kernel(x: Tensor) -> Tensor:
        if not 0 < (n := x.numel() // d_in) <= FEW_ROWS:
            return _default(x, weight, bias)
        rows = x.reshape(n, d_in).expand(count, n, d_in)
        if n <= VERY_FEW_ROWS:
            found = torch.bmm(slices, rows.mT).permute(2, 0, 1)
        else:
            found = torch.bmm(rows, slices.mT).transpose(0, 1)
        found = found.contiguous().view(*x.shape[:-1], d_out)
        return found if bias is None else found.add_(bias)

    return kernel


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if input.dtype != weight.dtype or torch.is_grad_enabled():
        return _default(input, weight, bias)
    return kernel_for(weight, bias)(input)


class Linear(nn.Module):
    """A linear layer over another module's weights."""

    def __init__(self, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> None:
        super().__init__()
        vars(self).update(weight=weight, bias=bias, forward=kernel_for(weight, bias))


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _default:
            return linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def matmuls(reroute: bool) -> AbstractContextManager[Any]:
    """If asked to, route the linear layers of code that we cannot replace through `linear`."""
    return _Rerouted() if reroute else nullcontext()
