"""Progress bars. They show only for work that takes a while; `TQDM_DISABLE=1` hides them."""

from __future__ import annotations

from tqdm import tqdm


def progress(total: int, description: str, unit: str) -> tqdm:
    """A bar that appears after a second and clears itself."""
    layout = "{desc}: {bar} {n:.0f}/{total:.0f} {unit}s [{elapsed}<{remaining}]"
    return tqdm(total=total, desc=description, unit=unit, bar_format=layout, delay=1, leave=False)
