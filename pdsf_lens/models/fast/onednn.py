"""Linear layers on oneDNN.

In float32 on an x86 CPU, torch's default matrix product can be several times slower than the
oneDNN kernel that ships in the same wheel. Everywhere else this is torch's own `linear`.
"""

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
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_default = F.linear


def linear(
    input: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`, without gradients where oneDNN runs it."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.ndim == 2
    if (
        AVAILABLE
        and plain
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or bias.is_contiguous())
        and not torch.is_grad_enabled()
    ):
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return _default(input, weight, bias)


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
