"""In a notebook, an error in an edit shows the edit's own lines, without the model's around them.

IPython asks an error's `_render_traceback_` for what to show. The error is otherwise unchanged, so
it can be caught as usual, and `%debug` reaches every frame.
"""

import sys
from functools import partial
from traceback import walk_tb
from types import TracebackType

lazy from IPython import get_ipython


def last_frames(count: int) -> list[str]:
    """The error that IPython is reporting, with only this many of its innermost frames."""
    error, frames = sys.last_value, sys.last_traceback
    for _ in range(len(list(walk_tb(frames))) - count):
        frames = frames and frames.tb_next
    return get_ipython().InteractiveTB.structured_traceback(type(error), error, frames, 0)


class ShortTraceback:
    """An error that leaves this `with` block is shown from the function that the block called."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, frames: TracebackType | None) -> None:
        if isinstance(error, Exception):
            shown = partial(last_frames, len(list(walk_tb(frames))) - 1)
            vars(error).setdefault("_render_traceback_", shown)  # the innermost edit's stays
