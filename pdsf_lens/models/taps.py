"""Taps: callbacks on the output of a model's blocks, for the length of one forward pass."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

Resid = Float[Tensor, "row pos d_model"]
Taps = Mapping[int, Callable[[Resid], Resid]]
"""Callbacks on the states at the model's site, by layer."""
KnownResid = tuple[int, Resid]
"""A layer and its known `resid_post`, so that the blocks up to it need not run."""
Segment = Callable[[], Resid]
"""A pass through some blocks, whose inputs are tensors that stay where they are."""


class Arrived(Exception):
    """Carries the last wanted block's output past the rest of the forward pass."""


@contextmanager
def tapped(
    modules: Any, taps: Mapping[Any, Callable[[Resid], Resid]], first: Collection[Any] = ()
) -> Iterator[None]:
    """Run each tap on the module of its key, after the user's hooks unless it goes `first`."""
    thread, busy = threading.get_ident(), False

    def pdsf_tap(key: Any, module: nn.Module, inputs: Any, output: Any) -> Any:
        nonlocal busy
        if busy or threading.get_ident() != thread:  # a tap, or another thread, runs the model too
            return None
        busy = True
        resid = taps[key](output[0] if isinstance(output, tuple) else output)
        busy = False
        return (resid, *output[1:]) if isinstance(output, tuple) else resid

    with ExitStack() as stack:
        for key in taps:
            hook = partial(pdsf_tap, key)
            stack.enter_context(modules[key].register_forward_hook(hook, prepend=key in first))
            if hasattr(modules[key], "has_hooks"):  # a bridge skips some points that have none
                vars(modules[key])["has_hooks"] = lambda *_, **__: True
                stack.callback(vars(modules[key]).pop, "has_hooks", None)
        yield


def last_output(
    forward: Callable[[], Any], blocks: Sequence[nn.Module], taps: Taps, last: int
) -> Resid:
    """Make the model's own forward pass with the taps, and end it after the `last` block."""

    def arrive(resid: Resid) -> Resid:
        raise Arrived(taps[last](resid) if last in taps else resid)

    try:
        with tapped(blocks, {**taps, last: arrive}):
            forward()
    except Arrived as arrived:
        return arrived.args[0]
    raise RuntimeError("The model's forward pass did not reach its last block.")
