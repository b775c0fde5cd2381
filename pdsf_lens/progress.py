"""Progress bars. They show only for work that takes a while; `TQDM_DISABLE=1` hides them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
lazy from IPython.display import DisplayHandle


def passing_bar(*args: Any, **options: Any) -> tqdm:
    """A bar of plain text that appears after a second and clears itself."""
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # which Jupyter paints red
    return tqdm(*args, **options | {"file": stream, "delay": 1, "leave": False})


def progress(total: int, description: str, unit: str) -> tqdm:
    """Such a bar for the package's own work."""
    layout = "{desc}: {bar} {n:.0f}/{total:.0f} {unit}s [{elapsed}<{remaining}]"
    return passing_bar(total=total, desc=description, unit=unit, bar_format=layout)


@contextmanager
def widget_bars_removed() -> Iterator[None]:
    """Empty the outputs that other libraries' bars took: once saved, each reopens as an error."""
    shell: Any = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    if not hasattr(shell, "kernel"):
        yield
        return
    outputs, publisher = DisplayHandle(), shell.display_pub

    def named(message: dict[str, Any]) -> dict[str, Any]:
        message["content"]["transient"] = {"display_id": outputs.display_id}
        return message

    publisher.register_hook(named)
    try:
        yield
    finally:
        publisher.unregister_hook(named)
        outputs.update({"text/plain": ""}, raw=True)
