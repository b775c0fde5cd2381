"""Progress bars. They show only for work that takes a while; `TQDM_DISABLE=1` hides them."""

import sys

from tqdm import tqdm


def progress(total: int, description: str, unit: str) -> tqdm:
    """A bar that appears after a second and clears itself."""
    layout = "{desc}: {bar} {n:.0f}/{total:.0f} {unit}s [{elapsed}<{remaining}]"
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # which Jupyter paints red
    return tqdm(
        file=stream,
        total=total,
        desc=description,
        unit=unit,
        bar_format=layout,
        delay=1,
        leave=False,
    )
