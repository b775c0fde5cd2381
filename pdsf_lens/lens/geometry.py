"""The lens's measures of geometry, and its looks inside the bins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, cast

from pdsf_lens.arguments import Layer, Layers
from pdsf_lens.experiments import inside, measuring
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.prompts import Prompts
from pdsf_lens.results.inside import Extremes, Projection, Readout, Trace
from pdsf_lens.results.measures import AnchorComparison, Measure, Spectrum


class ControlOptions(TypedDict, total=False):
    """`controls=False` skips controls and intervals; `seed=42` and `draws=39` say how they draw."""

    controls: bool
    seed: int
    draws: int


class Geometry:
    """Each measure takes `layers=`, and `controls=True`, `seed=42` and `draws=39`."""

    _fit: Fit

    def energy(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Each part's share of ‖h‖² and of the variance, beside a random subspace of its rank.

        >>> round(float(lens.energy(layers=-1, controls=False).frame["value"].sum()), 4)
        1.0
        """
        return measuring.measure(self._fit, "energy", layers, **options)

    def dimension(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How many directions share the variance where D, S and F begin, by seven estimators.

        >>> figure = lens.dimension().plot(estimator="90% rank")
        """
        return measuring.measure(self._fit, "dimension", layers, **options)

    def angle(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Degrees between the prediction and the states' main axes, beside random subspaces.

        >>> figure = lens.angle().plot()
        """
        return measuring.measure(self._fit, "angle", layers, **options)

    def shell(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How little ‖h‖ varies across prompts, beside two Gaussian references.

        >>> figure = lens.shell().plot(estimator="implied dimension")
        """
        return measuring.measure(self._fit, "shell", layers, **options)

    def complexity(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How folded each bin is, beside other cuts and a Gaussian null. It needs 10 prompts.

        >>> figure = lens.complexity().plot()
        """
        return measuring.measure(self._fit, "complexity", layers, **options)

    def discrimination(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Whether prompts of a group point the same way in each bin, beside four controls.

        >>> figure = lens.discrimination().plot()
        """
        return measuring.measure(self._fit, "discrimination", layers, **options)

    def factor_effects(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """The effect of each of the prompts' 0/1 factors on D, beside permuted levels.

        >>> factual = pdsf.fit(model, pdsf.prompts.factual()[:32], layers=-1)
        >>> factual.factor_effects().frame["estimator"].nunique()
        4
        """
        return measuring.measure(self._fit, "factor effects", layers, **options)

    def drift(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """Degrees between each bin and the same bin one layer down, beside its split-half angle.

        >>> figure = lens.drift().plot()
        """
        return measuring.measure(self._fit, "drift", layers, **options)

    def concentration(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How much of each part lies in the state's five largest coordinates, beside any five.

        >>> figure = lens.concentration().plot()
        """
        return measuring.measure(self._fit, "concentration", layers, **options)

    def anchor_share(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Measure:
        """How much of each bin's variance is the anchor's identity, beside the cut with none.

        >>> figure = lens.anchor_share().plot()
        """
        return measuring.measure(self._fit, "anchor share", layers, **options)

    def spectrum(self, layers: Layers = "all", **options: Unpack[ControlOptions]) -> Spectrum:
        """The variance of the first 100 principal axes, with the cuts between D, S and F.

        >>> figure = lens.spectrum().plot()
        """
        return cast(Spectrum, measuring.measure(self._fit, "spectrum", layers, **options))

    def discrimination_spectrum(
        self, layers: Layers = "all", **options: Unpack[ControlOptions]
    ) -> Spectrum:
        """Discrimination in windows of eight principal axes, beside the surrogate.

        >>> figure = lens.discrimination_spectrum().plot()
        """
        found = measuring.measure(self._fit, "discrimination spectrum", layers, **options)
        return cast(Spectrum, found)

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
        return measuring.compare_anchors(self._fit, anchors, measures, layers, **options)

    def trace(self, text: Prompts, *, layers: Layers = "all") -> Trace:
        """Each bin's share at every token and layer, each position anchored on its prediction.

        >>> figure = lens.trace("The capital of France is").plot()
        """
        return inside.trace(self._fit, text, layers)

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
        return inside.readout(self._fit, text, layer, bins, top)

    def contributions(self, layers: Layers = "all") -> Measure:
        """What each part adds to the predicted logit, and to its lead over the runner-up.

        >>> figure = lens.contributions().plot(estimator="predicted logit")
        """
        return inside.contributions(self._fit, layers)

    def projection(self, layers: Layers = "all") -> Projection:
        """The fitted prompts on the first two axes of D, S and F.

        >>> figure = lens.projection().plot()
        """
        return inside.projection(self._fit, layers)

    def extremes(self, *, layer: Layer = 0.7, count: int = 3) -> Extremes:
        """The `count` fitted prompts at each end of every axis of D and S.

        >>> list(lens.extremes().summary().columns)
        ['high', 'low']
        """
        return inside.extremes(self._fit, layer, count)
