"""A fit with its model, which supplies new prompts' states and anchors, and F-dynamic."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.arguments import whole_number
from pdsf_lens.decomposition.dynamic import dynamic_basis
from pdsf_lens.decomposition.fit_and_split import Anchors, States, split
from pdsf_lens.decomposition.pca import stack_padded
from pdsf_lens.decomposition.subspaces import Subspaces
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.live.anchoring import anchors_of, encoding_of
from pdsf_lens.live.recognition import ASSUMED, CARRY_OVER, OTHER, recognised
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture
from pdsf_lens.models.engine.baseline import clean_run
from pdsf_lens.models.engine.streams import Batch, each_batch, in_prompt_order
from pdsf_lens.models.handle import running, wrap
from pdsf_lens.models.tokenizing import Ids
from pdsf_lens.models.weights import Fingerprint, changed
from pdsf_lens.prompts import Prompts, PromptSet

# The paper's length of generation, and enough prompts for 16,000 steps against a rank of 64.
DYNAMIC_STEPS = 64
DYNAMIC_PROMPTS = 256


@dataclass(frozen=True)
class CleanSteps:
    """Each prompt's anchor, the steps before its stop token, and its states at them by block."""

    anchors: Anchors
    unfinished: Bool[Tensor, "prompt step"]
    states: dict[int, Float[Tensor, "prompt step d_model"]]


@dataclass(eq=False)
class FittedModel:
    """What a lens holds. Fitting F-dynamic puts a new `fit` in the place of the old.

    `weights` and `processed` are those of the model when the fit was made or recognised it.
    """

    fit: Fit
    module: Any = None
    weights: Fingerprint = field(default_factory=dict)
    processed: bool = False

    @classmethod
    def of(cls, fit: Fit, model: Model) -> FittedModel:
        """A fit with the model that it has just come from."""
        return cls(fit, model.given, model.weights, model.processed)

    @classmethod
    def joined(cls, fit: Fit, module: Any) -> FittedModel:
        """A fit from elsewhere, with `module` if there is one. Another model is refused."""
        if module is None:
            return cls(fit)
        with running(wrap(module, fit.residuals.site)) as model:
            return cls.of(recognised(fit, model), model)

    def wrapped(self, site: str | None = None) -> Model:
        """The model's adapter, whatever its weights."""
        if self.module is None:
            raise Refusal(
                "This lens has no model, and this call runs one. Use Lens.load(path, model) or "
                "fit(model, residuals)."
            )
        return wrap(self.module, self.fit.residuals.site if site is None else site)

    def model(self, site: str | None = None) -> Model:
        """The model as it is now, unless it has other weights than the bases were fitted on."""
        model = self.wrapped(site)
        if model.processed != self.processed:  # which changes weights, but not what they compute
            vars(self).update(vars(self.joined(self.fit, self.module)))
        if model.n_layers != (depth := self.fit.residuals.n_layers):
            raise Refusal(f"{model.name} now has {model.n_layers} blocks, not {depth}. Fit anew.")
        if names := changed(self.weights, model.weights, model.spliced):
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            raise Refusal(
                f"The weights of {model.name} have changed since this lens was fitted "
                f"({names[0]}{more}), so its bases may no longer be the model's. Fit a new lens. "
                f"{CARRY_OVER}."
            )
        return model

    def check_site(self, model: Model) -> None:
        """Refuse states that proved not to be from the site at which the model would be read."""
        site = self.fit.residuals.site
        if (found := self.fit.residuals.source.get("site")) == OTHER + site:
            raise Refusal(
                f"The states of this lens are not the {site} of {model.name}, which this call "
                "reads and edits. Give Residuals their site=, or use lens.split in a hook of your "
                "own."
            )
        if found == ASSUMED + site:
            warn(f"Nothing shows that the lens's states are {site}. Give Residuals prompts=.")

    def running(self, site: str | None = None) -> AbstractContextManager[Model]:
        """The model, ready for passes that are tapped at `site`, or where the lens was fitted."""
        model = self.model(site)
        if model.site == self.fit.residuals.site:
            self.check_site(model)
        return running(model)

    def encode(
        self, model: Model, prompts: PromptSet, steps: int | Sequence[Ids] = 1, noun: str = "Prompt"
    ) -> list[Ids]:
        """Tokenize as the fit did, leaving room for `steps` new tokens, or for those given."""
        given = isinstance(steps, list) and all(isinstance(ids, tuple) for ids in steps)
        room = list(map(len, steps)) if given else whole_number("max_new_tokens", steps)  # type: ignore[arg-type]
        return encoding_of(self.fit, model).encode(model, prompts, room, noun)

    def observe(self, prompts: Prompts | None, blocks: Sequence[int]) -> tuple[States, Anchors]:
        """Clean states and anchors: of the fitted prompts if `prompts` is None."""
        if prompts is None:
            return self.fit.held.states[self.fit.rows(blocks)], self.fit.directions
        with self.running() as model:
            return self.observe_in(model, PromptSet.of(prompts), blocks)

    def observe_in(
        self, model: Model, prompts: PromptSet, blocks: Sequence[int]
    ) -> tuple[States, Anchors]:
        """The same, in a model that is running."""
        states, final = capture(model, self.encode(model, prompts), blocks)
        return states, anchors_of(self.fit, model, final, prompts.texts)

    def subspaces(self, blocks: Sequence[int]) -> Subspaces:
        """These blocks' bases, which can fit F-dynamic but keep no model alive to do so."""
        owner, rest = weakref.ref(self), replace(self, module=None)
        module = None if self.module is None else weakref.ref(self.module)

        @cache
        def dynamic() -> Float[Tensor, "layer d_model rank"]:
            found = (owner() or replace(rest, module=module and module()))._dynamic(blocks)
            return stack_padded([found[block][None].to(rest.fit.directions) for block in blocks])

        return replace(self.fit.subspaces(blocks), dynamic=dynamic)

    def _dynamic(self, blocks: Sequence[int]) -> Mapping[int, Tensor]:
        """F-dynamic, fitted where it is missing on the model as the other bases were.

        Hooks added since the fit are left out. If the model differs in any other way, the
        bases serve this call alone.
        """
        if not (missing := [block for block in blocks if block not in self.fit.dynamic]):
            return self.fit.dynamic
        fitted = [self.fit.residuals.source.get(key) or None for key in ("hooks", "spliced")]
        with self.running() as now, running(now if any(fitted) else now.unhooked()) as model:
            fit = self.with_dynamic(model, missing, None, None)
        if fitted == [model.hooks or None, model.spliced or None]:
            self.fit = fit
        return fit.dynamic

    def clean_steps(
        self, model: Model, blocks: Sequence[int], given: Prompts | None, steps: int | None
    ) -> CleanSteps:
        """The states of unedited generation, by default from the fitted prompts."""
        prompts = self._some_fitted_prompts() if given is None else PromptSet.of(given)
        if steps is None:  # as many as most prompts have room for; the others are left out
            room = np.array([model.room(len(ids)) for ids in self.encode(model, prompts)])
            steps = min(DYNAMIC_STEPS, int(np.median(room)))
            prompts = prompts[room >= steps]

        def record(batch: Batch) -> tuple[Tensor, ...]:
            run = clean_run(batch, blocks, steps)
            return batch.final, run.decoded.live(), *(run.states[block] for block in blocks)

        ids = self.encode(model, prompts, steps)
        final, live, *states = in_prompt_order(
            each_batch(model, ids, steps, record, "Following steps")
        )
        anchors = anchors_of(self.fit, model, final, prompts.texts)
        return CleanSteps(anchors, live, dict(zip(blocks, states, strict=True)))

    def with_dynamic(
        self, model: Model, blocks: Sequence[int], given: Prompts | None, steps: int | None
    ) -> Fit:
        """The fit with F-dynamic from clean generation."""
        run, bases = self.clean_steps(model, blocks, given, steps), dict(self.fit.dynamic)
        for block, states in run.states.items():
            fitted = self.fit.subspaces([block]).at(0)
            parts = split(states, fitted, rearrange(run.anchors, "prompt d -> prompt 1 d"))
            bases[block] = dynamic_basis(parts.F, run.unfinished, fitted)
        now, source = model.provenance(), self.fit.residuals.source
        how = {
            key: now[key] for key in ("dtype", "hooks", "spliced") if now[key] != source.get(key)
        }
        how |= {"prompts": len(run.anchors), "max_new_tokens": run.unfinished.shape[1]}
        fits = {**self.fit.dynamic_fits, **dict.fromkeys(blocks, how)}
        return replace(self.fit, dynamic=bases, dynamic_fits=fits)

    def _some_fitted_prompts(self) -> PromptSet:
        if (fitted := self.fit.residuals.prompts) is None or self.fit.bare:
            raise Refusal(
                "This lens holds no prompts to generate from: call lens.fit_dynamic(prompts)."
            )
        return fitted[:: -(-len(fitted) // DYNAMIC_PROMPTS)]
