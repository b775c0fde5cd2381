"""What a CUDA graph is to a GPU, for a CPU: a step's operators, run again without their Python.

Every tensor stays where it was first made. So no view is taken again, and no module is called.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pdsf_lens.models.taps import Resid, Segment

aten = torch.ops.aten
# Ways to a tensor's values that call no operator.
READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}


@cache
def _with_out(operator: Any) -> Any:
    """The overload that writes its result to `out`, if there is one."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet, wanted = operator.overloadpacket, [*inputs(operator), ("out", "Tensor")]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload.op for overload in overloads if inputs(overload) == wanted), None)


def _several(made: Any) -> Any:
    return made if isinstance(made, tuple | list) else [made]


def _refill(made: Any, call: Callable[[], Any]) -> None:
    for old, new in zip(_several(made), _several(call()), strict=True):
        old.copy_(new)


def _again(operator: Any, args: Any, kwargs: Any, made: Any) -> Callable[[], Any]:
    """A call that runs an operator anew, and leaves its result in what it `made`."""
    call = partial(operator.op, *args, **kwargs)
    if operator._schema.is_mutable:
        return call
    if operator is aten.clone.default:
        return partial(made.copy_, args[0])
    if out := _with_out(operator):
        return partial(out, *args, **kwargs, out=made)
    return partial(_refill, made, call)


def _steady(operator: Any, args: Any, made: Any) -> bool:
    """Whether an operator tells Python no value, and its tensors keep their shapes."""
    if operator is aten.index.Tensor:
        return all(index is None or index.itemsize > 1 for index in args[1])  # and so no mask
    reshapes = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}.intersection(operator.tags)
    return not reshapes and all(map(torch.is_tensor, _several(made)))


class _Reads(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in READS
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.steady = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs := kwargs or {}))
        if func is aten.lift_fresh.default:  # numbers from Python, which may be written over
            self.calls.append(partial(made.copy_, made.clone()))
        elif not (func.is_view or func is aten._unsafe_view.default):
            self.steady &= _steady(func, args, made)
            self.calls.append(_again(func, args, kwargs, made))
        return made


class Tape:
    """A segment that notes its operators when it first runs, and from then on runs only those.

    If Python may have chosen them by the values of a tensor, it keeps running the segment itself.
    So it does in inference mode, where a copy can pass for a view.
    """

    def __init__(self, segment: Segment, device: torch.device) -> None:
        self.segment, self.calls = segment, list[Callable[[], Any]]()
        self._fresh = not torch.is_inference_mode_enabled()

    def __call__(self) -> Resid:
        if self._fresh:
            with _Reads() as reads, _Operators() as ran:
                self._output = self.segment()
            self._fresh, self.calls = False, ran.calls if ran.steady and not reads.seen else []
        elif self.calls:
            with torch.inference_mode():  # in which an operator costs less
                for call in self.calls:
                    call()
        else:
            self._output = self.segment()
        return self._output
