"""`Turn` and `Stretch`: change the whole state's direction, or its length."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.draws import gaussian, per_text
from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.pca import centre
from pdsf_lens.decomposition.vectors import turn
from pdsf_lens.edits.protocol import Builtin, EditFunction, Run, Step
from pdsf_lens.errors import Refusal


@dataclass(frozen=True, eq=False, repr=False)
class Turn(Builtin):
    """Turn the state in a random direction until it has moved `push` times its norm.

    Every direction is as likely as any other, unless `like` gives rows, `[n, d_model]`, such as
    the fitted states. The direction is then drawn from a Gaussian with their covariance.

    >>> effects = lens.effects(prompts, pdsf.Turn(0.2))
    >>> round(float(effects.frame["push"].mean()), 3)
    0.2
    """

    push: float
    _: KW_ONLY
    like: Float[Tensor, "row d_model"] | None = None
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 <= self.push <= 2:
            raise Refusal(f"A turn moves a state by 0 to 2 times its norm; got {self.push!r}.")

    def start(self, run: Run) -> EditFunction:
        """Draw each prompt's direction."""
        like = None if self.like is None else centre(self.like.to(run.mean))
        if like is not None and (like.shape[1:] != run.mean.shape or not like.any()):
            raise Refusal(f"like needs rows that differ, of shape [n, {len(run.mean)}].")

        def draw(texts: tuple[str, ...], numbers: tuple[int, ...]) -> Tensor:
            size = len(run.mean if like is None else like)
            drawn = per_text(gaussian, texts, run.seed, "turn", size).to(run.mean)
            return run.subspaces.method.visible(drawn if like is None else drawn @ like)

        towards = run.per_prompt(draw)
        angle = run.mean.new_tensor(2 * math.asin(self.push / 2))
        return lambda parts, step: turn(parts.state, towards[step.prompts], angle)


@dataclass(frozen=True, eq=False, repr=False)
class Stretch(Builtin):
    """Lengthen the state by `push` times its norm, or shorten it if `push` is negative.

    >>> effects = lens.effects(prompts, {"longer": pdsf.Stretch(0.2), "turned": pdsf.Turn(0.2)})
    """

    push: float

    def __call__(self, parts: Parts, step: Step) -> Tensor:
        return parts.state * (1 + self.push)
