"""Linear layers on a CPU, by whichever kernel is fastest there.

In float32 with AVX-512, torch's default matrix product can be several times slower than the oneDNN
kernel that ships in the same wheel. On few rows, both share out the weight badly between cores. A
batched product with slices of it lets each core read only its own.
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
# Up to the first number of rows, reading the weight is the whole cost. Past the second, it is none.
VERY_FEW_ROWS, FEW_ROWS = 4, 512
# Without MKL, a batched product is only a loop.
SLICES = torch.backends.mkl.is_available()
# The outputs of a slice that stays in a core's cache, and those that a core makes in one product.
SLICE, PIECE = 192, 3072
_default = F.linear
Weight = Float[Tensor, "d_out d_in"]
Kernel = Callable[[Float[Tensor, "*batch d_in"]], Float[Tensor, "*batch d_out"]]


def few_rows(device: torch.device) -> int:
    """Up to how many rows a batched product with slices of a weight beats one with all of it."""
    return VERY_FEW_ROWS if ONEDNN and device.type == "cpu" else FEW_ROWS


def kernel_for(weight: Weight, bias: Float[Tensor, "d_out"] | None) -> Kernel:
    """What `torch.nn.functional.linear` does with these weights, for passes with no gradient."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2 and weight.is_cpu
    dense = plain and (weight.is_contiguous() or weight.T.is_contiguous())
    if not (dense and weight.dtype == torch.float32 and (bias is None or bias.is_contiguous())):
        return lambda x: _default(x, weight, bias)
    d_in, sliced = weight.shape[1], _in_pieces(weight, bias)
    most = d_in * SLICES * few_rows(weight.device)

    def kernel(x: Tensor) -> Tensor:
        if 0 < x.numel() <= most:
            return sliced(x)
        if ONEDNN:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return _default(x, weight, bias)

    return kernel


def _in_pieces(weight: Weight, bias: Tensor | None) -> Kernel:
    """A piece of the outputs at a time, as a second tensor of all logits would be fresh memory."""
    d_out, size = len(weight), PIECE * torch.get_num_threads()
    if d_out <= size:
        return _by_slices(weight, bias)
    even = d_out - d_out % SLICE  # an odd vocabulary leaves only a short piece that has no slices
    edges = sorted({*range(0, even, size), even, d_out})
    spans = list(map(slice, edges, edges[1:], strict=False))
    pieces = [_by_slices(weight[span], bias if bias is None else bias[span]) for span in spans]

    def kernel(x: Tensor) -> Tensor:
        found = x.new_empty(*x.shape[:-1], d_out)
        for span, piece in zip(spans, pieces, strict=True):
            found[..., span] = piece(x)
        return found

    return kernel


def _by_slices(weight: Weight, bias: Tensor | None) -> Kernel:
    (d_out, d_in), threads = weight.shape, torch.get_num_threads()
    count = math.gcd(d_out, 2 ** (max(threads, d_out // SLICE) - 1).bit_length())
    slices, by_rows = weight.view(count, -1, d_in).mT, weight.stride(1) == 1
    # Where each input's weights lie together, so do those of a slice of the inputs.
    bands = slices if by_rows else weight.T.unflatten(0, (math.gcd(d_in, threads), -1))

    def kernel(x: Tensor) -> Tensor:
        x, n = x.contiguous(), x.numel() // d_in
        if by_rows or n > VERY_FEW_ROWS:
            rows = x.as_strided((count, n, d_in), (0, d_in, 1))
            found = torch.bmm(rows, slices).transpose(0, 1)
        else:
            found = torch.bmm(x.view(n, len(bands), -1).transpose(0, 1), bands).sum(dim=0)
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

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(x)  # it is ours alone, so it has no hooks to look for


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
