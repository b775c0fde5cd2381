"""`fit`, and the `Lens` that it returns: signatures and docstrings. The work is done below."""

from __future__ import annotations  # so that `help` shows short names, as they are written

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens import storage
from pdsf_lens.arguments import Layer, Layers, Usual
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.pca import fix_signs, rank_of
from pdsf_lens.edits.freeze import Freeze
from pdsf_lens.edits.protocol import Edit
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.interventions.conditions import Edits
from pdsf_lens.interventions.divergence import divergence
from pdsf_lens.interventions.effects import Metric, direction_and_magnitude, effects
from pdsf_lens.interventions.fwd_hooks import hooks_for
from pdsf_lens.interventions.generate import generate
from pdsf_lens.interventions.score import score
from pdsf_lens.interventions.track import track
from pdsf_lens.live.anchoring import anchors_for
from pdsf_lens.live.derived import bare, carried, with_anchor, with_bins
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.live.new_fit import new_fit
from pdsf_lens.measures.anchor_share import AnchorShare
from pdsf_lens.measures.angle import Angle
from pdsf_lens.measures.compare_anchors import compare_anchors
from pdsf_lens.measures.compare_lenses import compare
from pdsf_lens.measures.complexity import Complexity
from pdsf_lens.measures.concentration import Concentration
from pdsf_lens.measures.contributions import Contributions
from pdsf_lens.measures.control_bases import control_basis
from pdsf_lens.measures.dimension import Dimension
from pdsf_lens.measures.discrimination import Discrimination
from pdsf_lens.measures.discrimination_spectrum import DiscriminationSpectrum
from pdsf_lens.measures.drift import Drift
from pdsf_lens.measures.energy import Energy
from pdsf_lens.measures.factor_effects import FactorEffects
from pdsf_lens.measures.locate import Location, locate
from pdsf_lens.measures.parts_by_layer import PartsByLayer
from pdsf_lens.measures.picture import picture
from pdsf_lens.measures.projection_and_extremes import Extremes, Projection, extremes, projection
from pdsf_lens.measures.readout import Readout, readout
from pdsf_lens.measures.shared_mean import SharedMean
from pdsf_lens.measures.shell import Shell
from pdsf_lens.measures.spectrum import VarianceSpectrum
from pdsf_lens.measures.trace import Trace, trace
from pdsf_lens.measures.variance import Variance
from pdsf_lens.measures.writers import Writers, writers
from pdsf_lens.models.engine.hook_points import Hook
from pdsf_lens.models.tokenizing import Chat, pad
from pdsf_lens.plots import markup
from pdsf_lens.positions import Positions
from pdsf_lens.prompts import Prompts, PromptSet
from pdsf_lens.results.comparison import Divergence
from pdsf_lens.results.generation import Generation
from pdsf_lens.results.measure import AnchorComparison, Measure, Spectrum
from pdsf_lens.results.next_token import Effects
from pdsf_lens.results.scores import Scores
from pdsf_lens.results.tracking import Tracking
from pdsf_lens.storage import PathLike
lazy from pdsf_lens.explorer import explore

StepAnchor = Literal["fixed", "follow"]
Site = Literal["resid_post", "resid_pre", "resid_mid", "attn_out", "mlp_out"]
InTurn = Layers | Sequence[Layers] | None


class ControlOptions(TypedDict, total=False):
    """`controls=False` skips controls and intervals; `seed=42` and `draws=39` say how they draw."""

    controls: bool
    seed: int
    draws: int


def fit(
    model: Any,
    prompts: Prompts | Residuals | None = None,
    *,
    method: Literal["exact", "paper"] = "exact",
    anchor: Any = "predicted",
    ranks: Mapping[str, int] | None = None,
    layers: Layers = "all",
    positions: Positions = "last",
    site: Site | None = None,
    chat: Chat = "auto",
    system: str | None = None,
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
        positions: `"last"`, `"all"`, an index or a slice. Each prompt and position is then a row,
            anchored on its own prediction. `"all"`, and a slice with no start, leave out the first
            position and a template's opening. Of more than 10,000 rows, a sample is kept.
        site: where in each block to read, and later to edit; by default `resid_post`.
        chat: whether to apply the model's chat template; `"auto"` does if there is one. A dict
            applies it with those options, such as `{"enable_thinking": False}`.
        system: a system prompt for each plain text, and each conversation that has none.
        prepend_bos: by default as the model's configuration says, and off under a chat template.
            Later calls tokenize as the fit did.

    >>> lens = pdsf.fit(model, prompts, ranks={"D": 4})
    >>> lens.basis("D", layer=0.7).shape == (model.cfg.d_model, 4)
    True
    """
    if isinstance(model, Residuals) and prompts is None:
        model, prompts = None, model
    if prompts is None:
        raise TypeError("fit takes a model and prompts, or Residuals.")
    data = prompts if isinstance(prompts, Residuals) else PromptSet.of(prompts)
    where = layers, positions, site
    return Lens(new_fit(model, data, method, anchor, ranks, *where, chat, prepend_bos, system))


class Lens:
    """D, S and F fitted at each layer of one model. Make one with `fit` or `Lens.load`.

    A layer is a block from 0, negative from the end; or, as a float in (0, 1], a depth. Each
    measure takes `layers=`, and `controls=True`, `seed=42` and `draws=39`.

    >>> lens.layers == tuple(range(model.cfg.n_layers))
    True
    """

    def __init__(self, live: FittedModel) -> None:
        self._live = live

    @property
    def _fit(self) -> Fit:
        return self._live.fit

    @property
    def residuals(self) -> Residuals:
        """The captured states, with their anchors and groups."""
        return self._fit.held

    @property
    def model(self) -> Any:
        """The TransformerLens model, or None."""
        return self._live.module

    @property
    def method(self) -> str:
        """`"exact"` or `"paper"`."""
        return self._fit.method.name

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
        >>> torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]).to(basis), atol=1e-5)
        True
        """
        return fix_signs(self._live.subspaces([self.block(layer)]).at(0).basis(bin, seed))

    def control_basis(
        self,
        kind: Literal["no anchor", "random", "steps"],
        bin: str,
        layer: Layer,
        *,
        seed: int = 42,
        prompts: Prompts | None = None,
        max_new_tokens: int | None = None,
    ) -> Float[Tensor, "d_model rank"]:
        """Directions of a bin's rank, for an edit to take in the bin's place as a control.

        `"no anchor"` is the same cut by plain PCA, and `"random"` a subspace drawn from `seed`.
        `"steps"` are the main axes along which whole states move during generation; `prompts` and
        `max_new_tokens` are then those of `fit_dynamic`.

        >>> plain = pdsf.Rotate(lens.control_basis("no anchor", "D", 0.7))
        >>> run = lens.generate(prompts, {"plain": plain}, layer=0.7, max_new_tokens=4)
        """
        block = self.block(layer)
        return control_basis(self._live, kind, bin, block, seed, prompts, max_new_tokens)

    def plot(self, prompt: Prompts | None = None, *, layer: Layer = 0.7) -> go.Figure:
        """What the bins are: one prompt's state in its parts, beside the spectrum with its cuts.

        The prompt is by default the first fitted one, which needs no model.

        >>> figure = lens.plot("The capital of France is", layer=-1)
        """
        return picture(self._live, prompt, layer).plot()

    def decompose(self, prompts: Prompts | None = None, *, layers: Layers = "all") -> PartsByLayer:
        """The parts of each prompt's last state, `[layer, prompt, d_model]`; by default the fit's.

        >>> lens.decompose(["One prompt", "And another"]).D.shape[:2] == (len(lens.layers), 2)
        True
        """
        blocks = self._fit.blocks(layers)
        states, anchors = self._live.observe(prompts, blocks)
        return PartsByLayer(split(states, self._live.subspaces(blocks), anchors), blocks)

    def split(
        self, tensor: Float[Tensor, "*batch d_model"], layer: Layer, tokens: Any
    ) -> PartsByLayer:
        """The parts of any `[..., d_model]` tensor, anchored on `tokens`.

        `tokens` is one id or string for the whole tensor, one per row, or one per row and position.
        A shape that could mean two of the tensor's axes is refused. Directions, as a float tensor
        `[..., d_model]`, can stand in for ids.

        >>> logits, cache = model.run_with_cache("The capital of France is")
        >>> parts = lens.split(cache["resid_post", 1], 1, logits.argmax(dim=-1))
        >>> parts.F.shape == cache["resid_post", 1].shape
        True
        """
        tensor, bases = torch.as_tensor(tensor), self._live.subspaces([self.block(layer)]).at(0)
        model = None if self.model is None else self._live.model()
        parts = split(tensor, bases, anchors_for(self._fit, model, tensor.shape, tokens))
        return PartsByLayer(parts, [self.block(layer)])

    def with_anchor(self, anchor: Any) -> Lens:
        """A lens on the same residuals under another anchor, with no new capture.

        >>> lens.with_anchor("runner-up").provenance["anchor"]
        'runner-up'
        """
        return Lens(with_anchor(self._live, anchor))

    def on(
        self, prompts: Prompts, *, positions: Positions | None = None, model: Any = None
    ) -> Lens:
        """A lens with the same bases on new states: those of other prompts, or of a changed model.

        Nothing is fitted again, so its measures show how the bins hold out of sample. `positions`
        are as in `fit`, and by default the fit's. Pass `model` to carry the bases over to other
        weights on purpose, also after changing the lens's own.

        >>> held_out = pdsf.fit(model, prompts[::2]).on(prompts[1::2])
        >>> figure = held_out.energy().plot()
        """
        return Lens(carried(self._live, prompts, positions, model))

    def with_bins(self, **directions: Any) -> Lens:
        """A lens on which these names work wherever a bin's name does.

        Each is a tensor or an array, `[d_model]` or `[d_model, rank]`, or a dict of them by layer.

        >>> mine = lens.with_bins(plane=torch.randn(model.cfg.d_model, 2))
        >>> run = mine.generate(prompts, pdsf.Rotate("plane"), max_new_tokens=4)
        """
        return Lens(with_bins(self._live, directions))

    # Measures

    def energy(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Each part's share of ‖h‖² and of the variance, beside a random subspace of its rank.

        >>> round(float(lens.energy(layers=-1, controls=False).frame["value"].sum()), 4)
        1.0
        """
        return Energy(self._live, layers).run(**options)

    def variance(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Each bin's share of the variance across rows, beside held-out rows and chance.

        >>> figure = lens.on(prompts, positions="all").variance().plot()
        """
        return Variance(self._live, layers).run(**options)

    def dimension(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How many directions share the variance where D, S and F begin, by seven estimators.

        >>> figure = lens.dimension().plot(estimator="90% rank")
        """
        return Dimension(self._live, layers).run(**options)

    def angle(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Degrees between the prediction and the states' main axes, beside random subspaces.

        >>> figure = lens.angle().plot()
        """
        return Angle(self._live, layers).run(**options)

    def shell(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How little ‖h‖ varies across prompts, beside two Gaussian references.

        >>> figure = lens.shell().plot(estimator="implied dimension")
        """
        return Shell(self._live, layers).run(**options)

    def complexity(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How folded each bin is, beside other cuts and a Gaussian null. It needs 10 prompts.

        >>> figure = lens.complexity().plot()
        """
        return Complexity(self._live, layers).run(**options)

    def discrimination(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Whether prompts of a group point the same way in each bin, beside four controls.

        >>> figure = lens.discrimination().plot()
        """
        return Discrimination(self._live, layers).run(**options)

    def factor_effects(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """The effect of each of the prompts' 0/1 factors on D, beside permuted levels.

        >>> factual = pdsf.fit(model, pdsf.prompts.factual()[:32], layers=-1)
        >>> factual.factor_effects().frame["estimator"].nunique()
        4
        """
        return FactorEffects(self._live, layers).run(**options)

    def drift(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Degrees between each bin and the same bin one layer down, beside its split-half angle.

        >>> figure = lens.drift().plot()
        """
        return Drift(self._live, layers).run(**options)

    def concentration(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How much of each part lies in the state's five largest coordinates, beside any five.

        >>> figure = lens.concentration().plot()
        """
        return Concentration(self._live, layers).run(**options)

    def shared_mean(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How much of each part is the mean that all prompts have in common.

        >>> figure = lens.shared_mean().plot()
        """
        return SharedMean(self._live, layers).run(**options)

    def anchor_share(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How much of each bin's variance is the anchor's identity, beside the cut with none.

        >>> figure = lens.anchor_share().plot()
        """
        return AnchorShare(self._live, layers).run(**options)

    def spectrum(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Spectrum:
        """The variance of the first 100 principal axes, with the cuts between D, S and F.

        >>> figure = lens.spectrum().plot()
        """
        return VarianceSpectrum(self._live, layers).run(**options)

    def discrimination_spectrum(
        self, layers: Layers = "all", **options: Unpack[ControlOptions]
    ) -> Spectrum:
        """Discrimination in windows of eight principal axes, beside the surrogate.

        >>> figure = lens.discrimination_spectrum().plot()
        """
        return DiscriminationSpectrum(self._live, layers).run(**options)

    def compare_anchors(
        self,
        anchors: Any = None,
        *,
        measures: str | Sequence[str] | None = None,
        layers: Layers = "all",
        **options: Unpack[ControlOptions],
    ) -> AnchorComparison:
        """Measures and bases under other anchors, with no new capture.

        `anchors` is a list of anchors as `fit` takes them, or a dict of named ones; by default,
        all that were captured. They are each other's controls, so `controls` is off unless asked.

        >>> list(lens.compare_anchors(measures="energy").summary().columns)
        ['predicted', 'runner-up', 'least likely', 'random', 'none']
        """
        options.setdefault("controls", False)
        return compare_anchors(self._live, anchors, measures, layers, **options)

    def compare(
        self, other: Lens, layers: Layers = "all", **options: Unpack[ControlOptions]
    ) -> Measure:
        """How alike this lens's bins are to another's, at layers of the same depth.

        Lenses of one width get principal angles, beside the split-half angle and chance. Lenses on
        the same prompts get CKA, which also compares models of different widths.

        >>> figure = lens.compare(lens.with_anchor("none")).plot(estimator="CKA")
        """
        if not isinstance(other, Lens):
            raise TypeError(f"compare takes another Lens; got {type(other).__name__}.")
        return compare(self._fit, other._fit, layers, **options)

    def locate(self, vectors: Any, layers: Layers = "all") -> Location:
        """The share of each vector, `[d_model]` or `[n, d_model]`, in each bin, beside chance.

        P differs from prompt to prompt, so shares are averaged over the fitted prompts' anchors.

        >>> states = lens.residuals.states[2]
        >>> figure = lens.locate(states[0] - states[1]).plot()
        """
        return locate(self._fit, vectors, layers)

    def writers(self, prompts: Prompts, *, layer: Layer = 0.7) -> Writers:
        """How much each head, MLP and the embedding add to each bin of the prompts' last states.

        >>> figure = lens.writers(prompts, layer=-1).plot()
        """
        return writers(self._live, PromptSet.of(prompts), layer)

    def trace(self, text: Prompts, *, layers: Layers = "all") -> Trace:
        """Each bin's share at every token and layer, each position anchored on its prediction.

        >>> figure = lens.trace("The capital of France is").plot()
        """
        return trace(self._live, text, layers)

    def readout(
        self,
        text: Prompts,
        *,
        layer: Layer = 0.7,
        bins: str | Sequence[str] = ("P", "D", "S", "F", "random"),
        top: int = 8,
    ) -> Readout:
        """The tokens that each part of a prompt's last state promotes and suppresses.

        >>> len(lens.readout("The capital of France is", bins="D", top=3).frame)
        6
        """
        return readout(self._live, text, layer, bins, top)

    def contributions(self, layers: Layers = "all") -> Measure:
        """What each part adds to the predicted logit, and to its lead over the runner-up.

        >>> figure = lens.contributions().plot(estimator="predicted logit")
        """
        return Contributions(self._live, layers).run()

    def projection(self, layers: Layers = "all") -> Projection:
        """The fitted prompts on the first two axes of D, S and F.

        >>> figure = lens.projection().plot()
        """
        return projection(self._fit, layers)

    def extremes(self, *, layer: Layer = 0.7, count: int = 3) -> Extremes:
        """The `count` fitted prompts at each end of every axis of D and S.

        >>> list(lens.extremes().summary().columns)
        ['high', 'low']
        """
        return extremes(self._fit, layer, count)

    # Interventions. An edit acts on the prompt's last position and on every generated one.

    def generate(
        self,
        prompts: Prompts,
        edits: Edits = None,
        *,
        layer: Layers = Usual(0.7),
        layers: InTurn = None,
        max_new_tokens: int = 64,
        seed: int = 42,
        temperature: float = 0.0,
        anchor: StepAnchor = "fixed",
        record: bool = False,
    ) -> Generation:
        """Generate the baseline and every edited condition in one batched loop.

        Args:
            edits: one edit or a dict of named ones. By default D, S, F-topK and the random bin
                are rotated, and S and random also matched to D.
            layer: where to edit. With a list, all of those layers are edited at once.
            layers: in place of `layer`, those to edit in turn, as in `divergence`.
            temperature: above 0, sample, with the same draws for the baseline and every edit.
            anchor: `"fixed"` keeps the prompt's first clean prediction. `"follow"` takes at each
                step what the unedited model would predict after the same tokens, at twice the cost.
            record: keep the parts before and after the edit at each step.

        >>> run = lens.generate(prompts, {"no S": lambda parts, step: parts.state - parts.S},
        ...                     max_new_tokens=8)
        >>> run.summary()["condition"].tolist()
        ['no S']
        """
        options = max_new_tokens, seed, temperature, anchor, record
        return generate(self._live, PromptSet.of(prompts), edits, layer, layers, *options)

    def divergence(
        self,
        prompts: Prompts,
        edits: Edits = None,
        *,
        layers: Layers | Sequence[Layers] = "all",
        seeds: int | Sequence[int] = 1,
        max_new_tokens: int = 64,
        pushes: Sequence[float] | None = None,
        temperature: float = 0.0,
        anchor: StepAnchor = "fixed",
        stop_early: bool = True,
    ) -> Divergence:
        """When each edit first changes the output, and KL by step, without decoding the edits.

        Args:
            layers: each is edited in turn. A list inside the list is edited at once.
            seeds: a list, or a count of seeds from 42 on.
            pushes: run each edit at these sizes of push, for dose and response.
            stop_early: stop following an output once it has changed. If false, KL is measured at
                every step of the baseline.

        Other arguments are those of `generate`.

        >>> figure = lens.divergence(prompts, layers="all", seeds=2, max_new_tokens=8).plot()
        """
        options = max_new_tokens, temperature, anchor, stop_early
        return divergence(self._live, PromptSet.of(prompts), edits, layers, seeds, pushes, *options)

    def effects(
        self,
        prompts: Prompts,
        edits: Edits = None,
        *,
        layer: Layers = Usual(0.15),
        layers: InTurn = None,
        metric: Metric | None = None,
        seed: int = 42,
    ) -> Effects:
        """Edit one pass: the next token's KL, and how the parts recover in the layers above.

        Args:
            edits: by default those of `generate`, and F mixed and halved.
            layers: in place of `layer`, those to edit in turn, as in `divergence`.
            metric: a function `(logits, prompts) -> [batch]` of next-token logits,
                `[batch, d_vocab]`, and of which prompt each row is, `[batch]`.

        >>> figure = lens.effects(prompts).plot_recovery()
        """
        return effects(self._live, PromptSet.of(prompts), edits, layer, layers, seed, metric)

    def score(
        self,
        prompts: Prompts,
        continuations: Any,
        edits: Edits = None,
        *,
        layer: Layers = Usual(0.7),
        layers: InTurn = None,
        seed: int = 42,
        anchor: StepAnchor = "fixed",
    ) -> Scores:
        """The log-probability of a continuation after each prompt, under each edit.

        `continuations` is one for all prompts or one for each: a text, with any leading space, or a
        list of ids. Edits act as if it were being generated. Other arguments are those of
        `generate`; with `edits={}`, only the baseline is scored.

        >>> figure = lens.score(prompts, " the end", pdsf.Freeze("F"), layers="all").plot()
        """
        live, texts = self._live, PromptSet.of(prompts)
        return score(live, texts, continuations, edits, layer, layers, seed, anchor)

    def direction_vs_magnitude(
        self,
        prompts: Prompts,
        *,
        pushes: float | Sequence[float] = (0.1, 0.3),
        layer: Layers = 0.15,
        seed: int = 42,
    ) -> Effects:
        """The effects of turning, lengthening and shortening the state by the same distances.

        >>> lens.direction_vs_magnitude(prompts, pushes=0.2).summary()["condition"].tolist()
        ['turn 0.2', 'lengthen 0.2', 'shorten 0.2']
        """
        return self.effects(prompts, direction_and_magnitude(pushes), layer=layer, seed=seed)

    def track(
        self,
        prompts: Prompts,
        edit: Edit | None = None,
        *,
        layer: Layers = 0.7,
        bins: str | Sequence[str] = ("P", "D", "S", "F"),
        max_new_tokens: int = 64,
        seed: int = 42,
        temperature: float = 0.0,
        anchor: StepAnchor = "fixed",
    ) -> Tracking:
        """Record the parts at every step of generation, after `edit` if given, and fit F's decay.

        Options are those of `generate`. Of several edited layers, the highest is read.

        >>> figure = lens.track(prompts, bins=["F-static", "F-dynamic"], max_new_tokens=8).plot()
        """
        options = max_new_tokens, seed, temperature, anchor
        return track(self._live, PromptSet.of(prompts), edit, layer, bins, *options)

    def lag_response(
        self,
        prompts: Prompts,
        *,
        bin: str = "F",
        lags: Sequence[int] = (0, 1, 2, 3, 5),
        **options: Any,
    ) -> Generation:
        """Generate with a part delayed by each lag. Options are those of `generate`.

        >>> run = lens.lag_response(prompts, lags=[0, 1], max_new_tokens=8)
        >>> run.tokens["F lag 0"] == run.tokens["baseline"]
        True
        """
        edits = {f"{bin} lag {lag}": Freeze(bin, lag) for lag in lags}
        return self.generate(prompts, edits, **options)

    def fit_dynamic(
        self,
        prompts: Prompts | None = None,
        *,
        layers: Layers = "all",
        max_new_tokens: int | None = None,
    ) -> None:
        """Fit F-dynamic, and with it F-static, on clean generation from `prompts`.

        Call this only to choose the prompts, the length or the hooks. Otherwise it is fitted on
        first use, on up to 64 tokens from each of up to 256 of the fitted prompts.

        >>> lens.fit_dynamic(prompts[:8], layers=-1, max_new_tokens=12)
        >>> lens.basis("F-dynamic", -1).shape[0] == model.cfg.d_model
        True
        """
        with self._live.running() as model:
            blocks = self._fit.blocks(layers)
            self._live.fit = self._live.with_dynamic(model, blocks, prompts, max_new_tokens)

    @contextmanager
    def hooks(
        self,
        edit: Edit,
        prompts: Prompts,
        *,
        layer: Layers = 0.7,
        seed: int = 42,
        site: Site | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Attach an edit as ordinary hooks, and yield the arguments for the model's `generate`.

        Steps restart at each pass over the prompts. The hooks come off when the block ends. They
        act where the lens was fitted, or with its bases at another `site` of the same block.

        >>> with lens.hooks(pdsf.Rotate("S"), ["Once upon a time"], layer=0.7) as inputs:
        ...     tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False, verbose=False)
        """
        hooks = hooks_for(self._live, edit, PromptSet.of(prompts), layer, seed, site)
        with hooks.registered():
            yield hooks.generate_inputs()

    def fwd_hooks(
        self,
        edit: Edit,
        prompts: Prompts,
        *,
        layer: Layers = 0.7,
        seed: int = 42,
        site: Site | None = None,
    ) -> list[Hook]:
        """The same hooks as a list, for `run_with_hooks`, or `hooks` around `run_with_cache`.

        >>> hooks = lens.fwd_hooks(pdsf.Rotate("D"), prompts, layer=0.7)
        >>> logits = model.run_with_hooks(**lens.inputs(prompts), fwd_hooks=hooks)
        """
        return hooks_for(self._live, edit, PromptSet.of(prompts), layer, seed, site).as_list()

    def inputs(self, prompts: Prompts) -> dict[str, Tensor]:
        """Arguments for a forward pass: tokenized as in the fit, and padded on the left.

        >>> _, cache = model.run_with_cache(**lens.inputs(prompts))
        >>> parts = lens.split(cache["resid_post", 1][:, -1], 1, lens.residuals.tokens)
        """
        model = self._live.wrapped()
        tokens, mask = pad(model, self._live.encode(model, PromptSet.of(prompts)))
        return {"input": tokens, "attention_mask": mask.long()}

    # The explorer, and files

    def explore(self, prompt: str | None = None, *, max_new_tokens: int = 24) -> Any:
        """A notebook widget to try edits on a prompt. It needs the `widgets` extra.

        >>> widget = lens.explore("Once upon a time", max_new_tokens=4)
        """
        return explore(self, prompt, max_new_tokens=max_new_tokens)

    def save(self, path: PathLike, residuals: bool = True) -> Path:
        """Save the residuals, the bases and the provenance to one file, atomically.

        With `residuals=False`, the file keeps only the prompts' mean state, the name of their set
        and any system prompt. A lens that was fitted on a model then still edits and generates.

        >>> pdsf.Lens.load(lens.save("lens.pdsf")).ranks.equals(lens.ranks)
        True
        """
        return storage.save(path, "Lens", (self._fit if residuals else bare(self._live)).to_dict())

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> Lens:
        """Open a saved lens. Geometry needs no model; any other model than its own is refused.

        >>> run = pdsf.Lens.load(lens.save("lens.pdsf"), model).generate("Hello", max_new_tokens=2)
        """
        return cls(FittedModel.joined(Fit.from_dict(storage.load(path, ["Lens"])[1]), model))

    def __repr__(self) -> str:
        held = self._fit.residuals
        name, size = held.source.get("model", "activations"), f"{len(self.layers)} layers, "
        size += "no residuals" if self._fit.bare else f"{len(held.prompts or held.owners)} prompts"
        size += "" if held.rows is None else f", {held.source['rows']:,} rows"
        return f"Lens({name}, {size}, method={self.method!r}, anchor={self._fit.anchor!r})"

    def _repr_html_(self) -> str:
        reading = "The rank of each cut at each layer. P has rank 1, and F is the rest."
        if common := [f"{t!r} {share:.0%}" for t, share in self._fit.commonest_anchors().items()]:
            reading += f" The commonest anchors are {', '.join(common)}."
        return markup.table(repr(self), self.ranks.T.rename_axis("bin"), reading)
