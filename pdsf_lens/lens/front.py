"""`fit`, and the `Lens` that it returns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import Layer, Layers
from pdsf_lens.experiments import fitting, saving, splitting
from pdsf_lens.experiments.anchors import anchor_name
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.residuals import Residuals
from pdsf_lens.geometry.parts import Parts
from pdsf_lens.geometry.pca import fix_signs, rank_of
from pdsf_lens.lens.behaviour import Behaviour
from pdsf_lens.lens.geometry import Geometry
from pdsf_lens.plots import pages
from pdsf_lens.prompts import Prompts, PromptSet
from pdsf_lens.storage import PathLike


def fit(
    model: Any,
    prompts: Prompts | Residuals | None = None,
    *,
    method: Literal["exact", "paper"] = "exact",
    anchor: Any = "predicted",
    ranks: Mapping[str, int] | None = None,
    layers: Layers = "all",
    chat: bool | Literal["auto"] = "auto",
    prepend_bos: bool | None = None,
) -> Lens:
    """Cache `resid_post` at each prompt's last token, and fit D, S and F at every layer.

    `fit(residuals)` fits activations captured elsewhere, and `fit(model, residuals)` also lets
    that lens generate.

    Args:
        method: `"exact"` gives four orthogonal parts however the model was loaded. `"paper"`
            gives the numbers of the paper's code, and needs unprocessed weights.
        anchor: `"predicted"`, `"runner-up"`, `"least likely"`, `"random"` or `"none"`; or tokens,
            as an id or a list of ids or strings, one for all prompts or one for each.
        ranks: fixed ranks, such as `{"D": 12, "S": 16}`. Others follow the participation ratio.
        chat: whether to apply the model's chat template; `"auto"` does if there is one.
        prepend_bos: by default as the model's configuration says, and off under a chat template.
            Later calls tokenize as the fit did.

    >>> lens = pdsf.fit(model, prompts, ranks={"D": 4})
    >>> lens.basis("D", layer=0.7).shape == (model.cfg.d_model, 4)
    True
    """
    fitting.check_settings(method, ranks)
    anchor_name(anchor)
    if isinstance(model, Residuals) and prompts is None:
        model, prompts = None, model
    if prompts is None:
        raise TypeError("fit takes a model and prompts, or Residuals.")
    if isinstance(prompts, Residuals):
        given = prompts if model is None else fitting.for_model(prompts, model, chat, prepend_bos)
        found = Fit.of(given.at(layers), method, anchor, ranks, model)
        if model is not None:
            saving.check_model(found)
        return Lens(found)
    residuals = fitting.capture_residuals(
        model,
        PromptSet.of(prompts),
        method=method,
        layers=layers,
        chat=chat,
        prepend_bos=prepend_bos,
    )
    return Lens(Fit.of(residuals, method, anchor, ranks, model))


class Lens(Geometry, Behaviour):
    """D, S and F fitted at each layer of one model. Make one with `fit` or `Lens.load`.

    A layer is a block from 0, negative from the end; or, as a float in (0, 1], a depth. Each
    measure takes `layers=`, and `controls=True`, `seed=42` and `draws=39`.

    >>> lens.layers == tuple(range(model.cfg.n_layers))
    True
    """

    def __init__(self, fitted: Fit) -> None:
        self._fit = fitted

    @property
    def residuals(self) -> Residuals:
        """The captured states, with their anchors and groups."""
        return self._fit.residuals

    @property
    def model(self) -> Any:
        """The TransformerLens model, or None."""
        return self._fit.module

    @property
    def method(self) -> str:
        """`"exact"` or `"paper"`."""
        return self._fit.method

    @property
    def layers(self) -> tuple[int, ...]:
        """The fitted blocks."""
        return self._fit.layers

    @property
    def provenance(self) -> dict[str, Any]:
        """The model, its revision and dtype, the fit's settings, and library versions."""
        return self._fit.provenance()

    @property
    def ranks(self) -> pd.DataFrame:
        """The ranks of D, S and F-topK, with a row per layer."""
        ranks = {bin: rank_of(basis).tolist() for bin, basis in self._fit.bases.items()}
        return pd.DataFrame(ranks, pd.Index(self.layers, name="layer"))

    def block(self, layer: Layer) -> int:
        """The block that a layer or a depth means.

        >>> lens.block(1.0) == lens.block(-1) == model.cfg.n_layers - 1
        True
        """
        return self._fit.block(layer)

    def basis(self, bin: str, layer: Layer, *, seed: int = 42) -> Float[Tensor, "d_model rank"]:
        """The orthonormal basis of D, S, F-topK, F-dynamic or, for this seed, the random bin.

        Each column's largest entry in magnitude is positive.

        >>> basis = lens.basis("S", layer=-1)
        >>> torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-5)
        True
        """
        found = splitting.subspaces(self._fit, [self.block(layer)]).at(0).basis(bin, seed)
        return fix_signs(found)

    def decompose(self, prompts: Prompts | None = None, *, layers: Layers = "all") -> Parts:
        """The parts of each prompt's last state, `[layer, prompt, d_model]`; by default the fit's.

        >>> lens.decompose(["One prompt", "And another"]).D.shape[:2] == (len(lens.layers), 2)
        True
        """
        blocks = self._fit.blocks(layers)
        states, anchors = splitting.observe(self._fit, prompts, blocks)
        return splitting.split(states, splitting.subspaces(self._fit, blocks), anchors)

    def split(self, tensor: Float[Tensor, "*batch d_model"], layer: Layer, tokens: Any) -> Parts:
        """The parts of any `[..., d_model]` tensor, anchored on `tokens`.

        `tokens` is one id or string for the whole tensor, one per row, or one per row and position.
        Directions, as a float tensor `[..., d_model]`, can stand in for ids.

        >>> logits, cache = model.run_with_cache("The capital of France is")
        >>> parts = lens.split(cache["resid_post", 1], 1, logits.argmax(dim=-1))
        >>> parts.F.shape == cache["resid_post", 1].shape
        True
        """
        return splitting.split_tensor(self._fit, tensor, self.block(layer), tokens)

    def with_anchor(self, anchor: Any) -> Lens:
        """A lens on the same residuals under another anchor, with no new capture.

        >>> lens.with_anchor("runner-up").provenance["anchor"]
        'runner-up'
        """
        return Lens(Fit.of(self.residuals, self.method, anchor, self._fit.ranks, self.model))

    def explore(self, prompt: str | None = None, *, max_new_tokens: int = 24) -> Any:
        """A notebook widget to try edits on a prompt. It needs the `widgets` extra.

        >>> widget = lens.explore("Once upon a time", max_new_tokens=4)
        """
        from pdsf_lens.explorer import explore

        return explore(self, prompt, max_new_tokens=max_new_tokens)

    def save(self, path: PathLike) -> Path:
        """Save the residuals, the bases and the provenance to one file, atomically.

        >>> pdsf.Lens.load(lens.save("lens.pdsf")).ranks.equals(lens.ranks)
        True
        """
        return saving.save_fit(self._fit, path)

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> Lens:
        """Open a saved lens. Geometry needs no model; any other model than its own is refused.

        >>> run = pdsf.Lens.load(lens.save("lens.pdsf"), model).generate("Hello", max_new_tokens=2)
        """
        return cls(saving.load_fit(path, model))

    def __repr__(self) -> str:
        name = self.residuals.source.get("model", "activations")
        size = f"{len(self.layers)} layers, {self.residuals.states.shape[1]} prompts"
        return f"Lens({name}, {size}, method={self.method!r}, anchor={self._fit.anchor!r})"

    def _repr_html_(self) -> str:
        reading = "The rank of each cut at each layer. P has rank 1, and F is the rest."
        return pages.table(repr(self), self.ranks.T.rename_axis("bin"), reading)
