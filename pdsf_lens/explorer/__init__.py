"""A notebook widget to try edits on one prompt. Importing this does not import ipywidgets."""

from typing import Any

lazy from pdsf_lens.explorer.widget import Explorer

__all__ = ["explore"]


def explore(lens: Any, prompt: str | None = None, *, max_new_tokens: int = 24) -> Explorer:
    """A widget that shows a prompt's parts, and an edited output beside its baseline and control.

    It starts on `prompt`, or on the first that the lens was fitted on.

    >>> explorer = lens.explore("Once upon a time", max_new_tokens=4)
    >>> explorer.bin.value = "S"
    >>> list(explorer.run.texts)
    ['baseline', 'rotate S', 'random, matched']
    """
    try:
        import anywidget  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "The explorer needs anywidget, which the `widgets` extra brings. In the project's "
            'folder, run: pip install ".[widgets]"'
        ) from error
    if prompt is None:
        fitted = lens._fit.residuals.prompts
        prompt = fitted[0] if fitted else "Once upon a time"
    if not isinstance(prompt, str):
        raise TypeError(f"The explorer takes one prompt, as a string; got {type(prompt).__name__}.")
    return Explorer(lens, prompt, max_new_tokens)
