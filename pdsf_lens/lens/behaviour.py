"""The lens's interventions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor

from pdsf_lens.arguments import Layer, Layers
from pdsf_lens.edits import Edit, Freeze
from pdsf_lens.experiments import divergence, effects, generation, splitting, tracking
from pdsf_lens.experiments.conditions import Edits
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.models.hooks import Hook
from pdsf_lens.models.text import pad
from pdsf_lens.prompts import Prompts, PromptSet
from pdsf_lens.results.comparison import Divergence
from pdsf_lens.results.effects import Effects, Tracking
from pdsf_lens.results.generation import Generation

StepAnchor = Literal["fixed", "follow"]


class Behaviour:
    """An edit acts on the prompt's last position and on every generated one."""

    _fit: Fit

    def generate(
        self,
        prompts: Prompts,
        edits: Edits = None,
        *,
        layer: Layers = 0.7,
        max_new_tokens: int = 64,
        seed: int = 42,
        temperature: float = 0.0,
        anchor: StepAnchor = "fixed",
    ) -> Generation:
        """Generate the baseline and every edited condition in one batched loop.

        Args:
            edits: one edit or a dict of named ones. By default D, S, F-topK and the random bin
                are rotated, and S and random also matched to D.
            layer: where to edit. With a list, all of those layers are edited at once.
            temperature: above 0, sample, with the same draws for the baseline and every edit.
            anchor: `"fixed"` keeps the prompt's first clean prediction. `"follow"` takes at each
                step what the unedited model would predict after the same tokens, at twice the cost.

        >>> run = lens.generate(prompts, {"no S": lambda parts, step: parts.state - parts.S},
        ...                     max_new_tokens=8)
        >>> run.summary()["condition"].tolist()
        ['no S']
        """
        return generation.generate(
            self._fit,
            PromptSet.of(prompts),
            edits,
            layer=layer,
            max_new_tokens=max_new_tokens,
            seed=seed,
            temperature=temperature,
            anchor=anchor,
        )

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
        return divergence.divergence(
            self._fit,
            PromptSet.of(prompts),
            edits,
            layers=layers,
            seeds=seeds,
            pushes=pushes,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            anchor=anchor,
            stop_early=stop_early,
        )

    def effects(
        self, prompts: Prompts, edits: Edits = None, *, layer: Layers = 0.15, seed: int = 42
    ) -> Effects:
        """Edit one pass: the next token's KL, and how the parts recover in the layers above.

        The default edits are those of `generate`, and F mixed and halved.

        >>> figure = lens.effects(prompts).plot_recovery()
        """
        return effects.effects(self._fit, PromptSet.of(prompts), edits, layer=layer, seed=seed)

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
        return self.effects(
            prompts, effects.direction_and_magnitude(pushes), layer=layer, seed=seed
        )

    def track(
        self,
        prompts: Prompts,
        edit: Edit | None = None,
        *,
        layer: Layer = 0.7,
        bins: str | Sequence[str] = ("P", "D", "S", "F"),
        max_new_tokens: int = 64,
        seed: int = 42,
    ) -> Tracking:
        """Record the parts at every step of generation, after `edit` if given, and fit F's decay.

        >>> figure = lens.track(prompts, bins=["F-static", "F-dynamic"], max_new_tokens=8).plot()
        """
        options: Any = {
            "layer": layer,
            "bins": bins,
            "max_new_tokens": max_new_tokens,
            "seed": seed,
        }
        return tracking.track(self._fit, PromptSet.of(prompts), edit, **options)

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

        Call this only to choose the prompts or the length. Otherwise it is fitted on first use,
        on up to 64 tokens from each of up to 256 of the fitted prompts.

        >>> lens.fit_dynamic(prompts[:8], layers=-1, max_new_tokens=12)
        >>> lens.basis("F-dynamic", -1).shape[0] == model.cfg.d_model
        True
        """
        splitting.fit_dynamic(self._fit, self._fit.blocks(layers), prompts, max_new_tokens)

    @contextmanager
    def hooks(
        self, edit: Edit, prompts: Prompts, *, layer: Layers = 0.7, seed: int = 42
    ) -> Iterator[dict[str, Any]]:
        """Attach an edit as ordinary hooks, and yield the arguments for the model's `generate`.

        Steps restart at each pass over the prompts. The hooks come off when the block ends.

        >>> with lens.hooks(pdsf.Rotate("S"), ["Once upon a time"], layer=0.7) as inputs:
        ...     tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False, verbose=False)
        """
        hooks = generation.hooks(self._fit, edit, PromptSet.of(prompts), layer=layer, seed=seed)
        with hooks.registered():
            yield hooks.generate_inputs()

    def fwd_hooks(
        self, edit: Edit, prompts: Prompts, *, layer: Layers = 0.7, seed: int = 42
    ) -> list[Hook]:
        """The same hooks as a list, for `run_with_hooks`, or `hooks` around `run_with_cache`.

        >>> hooks = lens.fwd_hooks(pdsf.Rotate("D"), prompts, layer=0.7)
        >>> logits = model.run_with_hooks(**lens.inputs(prompts), fwd_hooks=hooks)
        """
        return generation.hooks(
            self._fit, edit, PromptSet.of(prompts), layer=layer, seed=seed
        ).as_list()

    def inputs(self, prompts: Prompts) -> dict[str, Tensor]:
        """Arguments for a forward pass: tokenized as in the fit, and padded on the left.

        >>> _, cache = model.run_with_cache(**lens.inputs(prompts))
        >>> parts = lens.split(cache["resid_post", 1][:, -1], 1, lens.residuals.tokens)
        """
        model = self._fit.model()
        tokens, mask = pad(model, self._fit.encode(model, PromptSet.of(prompts)))
        return {"input": tokens, "attention_mask": mask.long()}
