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
from pdsf_lens.explorer.panel import ResultPanel
from pdsf_lens.explorer.parts_table import parts_of, table
from pdsf_lens.results.generation import Generation

STOPPED = "This run was stopped before it finished. Press Run to start it again."
_FITTING = "Fitting F-dynamic at layer {}. This generates from the lens's prompts, so it is slow…"
_OUTPUTS = """<p><b>{edit} at layer {layer}, seed {seed}.</b> {bin} has rank {rank}.</p>{outputs}
<p>The first changed token is marked. <i>Push</i> is the size of the edit beside that of the state.
The control turns the state through the same angle as the edit, in a random direction. Try several
seeds and prompts before you conclude anything.</p>"""
# The trait by which the browser knows each control's setting.
_MENUS = ("layer", "bin", "edit")
_TRAITS = dict.fromkeys(_MENUS, "index")
_TRAITS |= dict.fromkeys(["prompt", "strength", "seed", "max_new_tokens"], "value")


def _control(kind: Any, description: str, width: str, **options: Any) -> Any:
    style = {"description_width": "initial"}
    layout = {"width": width, "margin": "2px 14px 2px 2px"}
    control = kind(description=description, style=style, layout=layout, **options)
    control.continuous_update = True  # so a result dims at the first keystroke
    return control


class Explorer(widgets.VBox):
    """Controls for an edit, and the outputs and parts that they give.

    The controls are `prompt`, `layer`, `bin`, `edit`, `strength`, `seed` and `max_new_tokens`.
    `run` is the latest `Generation` and `parts` the table of parts; each is None after an error
    that prevents it. `error` is that error's message.

    >>> explorer = lens.explore("Once upon a time", max_new_tokens=4)
    >>> explorer.strength.value = 0
    >>> explorer.run.texts["rotate D × 0"] == explorer.run.texts["baseline"]
    True
    """

    def __init__(self, lens: Any, prompt: str, max_new_tokens: int) -> None:
        self._lens = lens
        self.run: Generation | None = None
        self.parts: pd.DataFrame | None = None
        self.error: str | None = None
        usual = block_of(0.7, lens.provenance["n_layers"])
        nearest = min(lens.layers, key=lambda layer: abs(layer - usual))
        bins = [*BINS, *lens.provenance.get("own_bins", ())]
        self.prompt = _control(widgets.Textarea, "prompt", "100%", value=prompt, rows=2)
        self.layer = _control(
            widgets.SelectionSlider, "layer", "240px", options=lens.layers, value=nearest
        )
        self.bin = _control(widgets.Dropdown, "bin", "135px", options=bins, value="D")
        self.edit = _control(widgets.Dropdown, "edit", "120px", options=list(choices.EDITS))
        self.strength = _control(
            widgets.FloatSlider, "strength", "260px", value=1, max=2, step=0.05
        )
        self.seed = _control(widgets.IntText, "seed", "110px", value=SEED)
        self.max_new_tokens = _control(
            widgets.IntText, "max_new_tokens", "180px", value=max_new_tokens
        )
        self._panel = ResultPanel(**self._settings())
        self._panel.observe(self._refresh, "wanted")
        for name, trait in _TRAITS.items():
            widgets.jsdlink((getattr(self, name), trait), (self._panel, name))
            getattr(self, name).observe(self._changed, "value")
        button = widgets.Button(description="Run", button_style="primary", tooltip="Shift+Enter")
        top = widgets.HBox([self.prompt, button.add_class("pdsf-run")])  # panel.js hears its click
        others = [self.layer, self.bin, self.edit, self.strength, self.seed, self.max_new_tokens]
        super().__init__([top, widgets.HBox(others, layout={"flex_flow": "row wrap"}), self._panel])
        self.add_class("pdsf-explorer")
        self._panel.wanted = self._settings() | {"attempt": 0}

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(getattr(self, name), trait) for name, trait in _TRAITS.items()}

    def _changed(self, change: Any) -> None:
        """A change from Python runs at once. The browser asks for a run when its controls rest."""
        if not change.owner._property_lock:  # which ipywidgets holds during a browser's change
            self._panel.wanted = self._panel.wanted | self._settings()

    def _refresh(self, change: Any) -> None:
        chosen = {name: change.new[name] for name in _TRAITS}
        chosen |= {name: getattr(self, name).options[chosen[name]] for name in _MENUS}
        self.run, self.parts, self.error, outputs = None, None, STOPPED, ""
        try:
            with redirect_stdout(StringIO()):  # progress bars would pile up in the notebook's log
                outputs, self.error = self._generate(**chosen), None
        except (Refusal, torch.OutOfMemoryError) as error:
            self.error = str(error).replace("Prompt 0", "The prompt", 1)
        finally:
            alert = f'<p role="alert">{escape(self.error)}</p>' if self.error else ""
            parts = "" if self.parts is None else table(self.parts, chosen["layer"])
            self._show(html=alert + outputs + parts)

    def _generate(
        self, prompt: str, layer: int, bin: str, edit: str, strength: float, **options: int
    ) -> str:
        """Set `parts` and `run`, and return the outputs as HTML."""
        if not prompt.strip():
            raise Refusal("Type a prompt, then press Run.")
        unfitted = bin in ("F-dynamic", "F-static") and layer not in self._lens._fit.dynamic
        self._show(doing=_FITTING.format(layer) if unfitted else "Generating…")
        self.parts = parts_of(self._lens, prompt, layer)
        rank = int(self._lens._live.subspaces([layer]).rank(bin))
        conditions = choices.conditions(edit, bin, strength, rank)
        self._show(doing="Generating…")
        self.run = run = self._lens.generate(prompt, conditions, layer=layer, **options)
        named = {"edit": escape(next(iter(conditions))), "bin": escape(bin)}
        return _OUTPUTS.format(layer=layer, rank=rank, outputs=run.browse(), **named, **options)

    def _show(self, doing: str = "", html: str = "") -> None:
        self._panel.shown = {"settings": self._panel.wanted, "doing": doing, "html": html}
