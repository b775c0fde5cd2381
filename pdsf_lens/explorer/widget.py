"""The explorer's controls, and what happens when one changes."""

from contextlib import redirect_stdout
from html import escape
from io import StringIO
from typing import Any

import ipywidgets as widgets
import pandas as pd
import torch

from pdsf_lens.arguments import SEED, block_of
from pdsf_lens.decomposition.subspaces import BINS
from pdsf_lens.errors import Refusal
from pdsf_lens.explorer import choices
from pdsf_lens.explorer.parts_table import parts_of, table
from pdsf_lens.results.generation import Generation

_READING = (
    "The first changed token is marked. The control turns the state through the same angle as the "
    "edit, in a random direction. Try several seeds and prompts before you conclude anything."
)


def _control(kind: Any, description: str, width: str, **options: Any) -> Any:
    style = {"description_width": "initial"}
    layout = {"width": width, "margin": "2px 14px 2px 2px"}
    return kind(description=description, style=style, layout=layout, **options)


class Explorer(widgets.VBox):
    """The controls `prompt`, `layer`, `bin`, `edit`, `strength` and `seed`, and what they show.

    `run` is the `Generation` on show and `parts` the table of parts; each is None after an error
    that prevents it. `error` is that error's message.

    >>> explorer = lens.explore("Once upon a time", max_new_tokens=4)
    >>> explorer.strength.value = 0
    >>> explorer.run.texts["rotate D × 0"] == explorer.run.texts["baseline"]
    True
    """

    def __init__(self, lens: Any, prompt: str, max_new_tokens: int) -> None:
        self._lens, self._max_new_tokens = lens, max_new_tokens
        self._measured: tuple[str, int] | None = None
        self.run: Generation | None = None
        self.parts: pd.DataFrame | None = None
        self.error: str | None = None
        usual = block_of(0.7, lens.provenance["n_layers"])
        nearest = min(lens.layers, key=lambda layer: abs(layer - usual))
        # Each change runs the model, so text counts when it is left and sliders when released.
        late = {"continuous_update": False}
        self.prompt = _control(widgets.Textarea, "prompt", "100%", value=prompt, rows=2, **late)
        self.layer = _control(
            widgets.SelectionSlider, "layer", "240px", options=lens.layers, value=nearest, **late
        )
        self.bin = _control(
            widgets.Dropdown,
            "bin",
            "135px",
            options=[*BINS, *lens.provenance.get("own_bins", ())],
            value="D",
        )
        self.edit = _control(widgets.Dropdown, "edit", "120px", options=list(choices.EDITS))
        self.strength = _control(
            widgets.FloatSlider, "strength", "260px", value=1, max=2, step=0.05, **late
        )
        self.seed = _control(widgets.IntText, "seed", "110px", value=SEED, **late)
        settings = [self.layer, self.bin, self.edit, self.strength, self.seed]
        for control in (self.prompt, *settings):
            control.observe(self._refresh, "value")
        self._button = widgets.Button(description="Run", button_style="primary")
        self._button.on_click(self._retry)
        self._message, self._table, self._outputs = (widgets.HTML() for _ in range(3))
        top = widgets.HBox([self.prompt, self._button])
        row = widgets.HBox(settings, layout={"flex_flow": "row wrap"})
        super().__init__([top, row, self._message, self._outputs, self._table])
        self._refresh()

    def _retry(self, _: Any) -> None:
        """A click leaves the text box, which has then already run the prompt, unless it failed."""
        if self.run is None:
            self._refresh()

    def _refresh(self, _: Any = None) -> None:
        self._button.description, self.run, self.error = "Running…", None, None
        try:
            with redirect_stdout(StringIO()):  # progress bars would pile up in the notebook's log
                self._measure()
                self._generate()
        except (Refusal, torch.OutOfMemoryError) as error:
            self.error = str(error)
        finally:
            self._show()

    def _measure(self) -> None:
        wanted = self.prompt.value, self.layer.value
        if wanted == self._measured:
            return
        self.parts = self._measured = None
        if not self.prompt.value.strip():
            raise Refusal("Type a prompt, then press Run.")
        self.parts, self._measured = parts_of(self._lens, *wanted), wanted

    def _generate(self) -> None:
        self.run = self._lens.generate(
            self.prompt.value,
            choices.conditions(self.edit.value, self.bin.value, self.strength.value),
            layer=self.layer.value,
            seed=self.seed.value,
            max_new_tokens=self._max_new_tokens,
        )

    def _show(self) -> None:
        alert = '<p role="alert" style="color: var(--jp-error-color1, #c62828); margin: 0">{}</p>'
        reading = f'<p style="font-size: 13px; line-height: 1.6; margin: 0.5em 0">{_READING}</p>'
        self._message.value = "" if self.error is None else alert.format(escape(self.error))
        self._outputs.value = "" if self.run is None else self.run.browse() + reading
        self._table.value = "" if self.parts is None else table(self.parts, self.layer.value)
        self._button.description = "Run"
