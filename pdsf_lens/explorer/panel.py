"""The part of the explorer that shows results. Its other half, `panel.js`, runs in the browser."""

from pathlib import Path

import anywidget
import traitlets


class ResultPanel(anywidget.AnyWidget):
    """Draws a result only while the controls have the settings that it was made with.

    The browser copies each control into the trait of its name, with no help from the kernel. Once
    they rest, it sets `wanted` to their values and an `attempt`, which counts presses of Run.
    The kernel answers in `shown`: the `settings`, what it is still `doing`, and the `html`.
    """

    _esm = Path(__file__).with_name("panel.js")
    _css = """
    .pdsf-panel { color: var(--jp-widgets-color); font-size: 13px; line-height: 1.6; }
    .pdsf-panel p { margin: 0.5em 0; }
    .pdsf-panel [role=status] { min-height: 1.6em; margin: 0; font-style: italic; }
    .pdsf-panel [role=alert] { color: var(--jp-error-color1, #c62828); }
    .pdsf-panel .pdsf-stale { opacity: 0.25; filter: grayscale(1); }
    """
    wanted = traitlets.Dict().tag(sync=True)
    shown = traitlets.Dict().tag(sync=True)
    prompt, layer, bin, edit, strength, seed, max_new_tokens = (
        traitlets.Any().tag(sync=True) for _ in range(7)
    )
