"""`Rotate` and `Mix`: keep a part's length, and scramble its direction.

With B the bin's basis, c the part's coordinates and Q a random rotation, h becomes h + B(Qc − c).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition import draws
from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import Bin
from pdsf_lens.edits.protocol import BinEdit, EditFunction, PivotedEdit, Run, Step, describe
from pdsf_lens.errors import Refusal

# Up to this rank every prompt has a matrix of its own. F has thousands of coordinates, so there
# prompts share one Haar matrix between signs of their own, which is Haar for each of them.
OWN_MATRIX = 64

Map = Callable[[Float[Tensor, "batch rank"], Int[Tensor, "batch"]], Float[Tensor, "batch rank"]]


@lru_cache(maxsize=4)
def _shared_rotation(seed: int, rank: int, device: torch.device) -> Float[Tensor, "rank rank"]:
    drawn = draws.gaussian(draws.generator(seed, "shared rotation"), rank, rank)
    return draws.haar(drawn.to(device, torch.float32))


def _own_signs(run: Run, rank: int, label: str) -> Float[Tensor, "prompt rank"]:
    return run.per_prompt(
        lambda texts, _: draws.per_text(draws.signs, texts, run.seed, label, rank)
    )


def _wide_rank(run: Run, bin: Bin) -> int:
    if (rank := run.rank(bin)) == 1:
        raise Refusal(
            f"{describe(bin)} has rank 1 at layer {run.layer}, and a line cannot be rotated or "
            "mixed. Use Scale(bin, -1) to flip it, or choose a wider bin."
        )
    return rank


def _rotation(run: Run, rank: int) -> Map:
    if rank <= OWN_MATRIX:
        q = run.per_prompt(lambda *some: run.subspaces.method.rotations(*some, run.seed, rank))
        return lambda c, prompts: einsum(q[prompts], c, "batch i j, batch j -> batch i")
    shared = _shared_rotation(run.seed, rank, run.mean.device).to(run.mean)
    before, after = _own_signs(run, rank, "before"), _own_signs(run, rank, "after")
    return lambda c, prompts: (c * before[prompts]) @ shared * after[prompts]


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(PivotedEdit):
    """Turn a bin's coordinates by one random rotation per prompt, the same at every step.

    About the origin, which is the default, the part keeps its length. `about="mean"` turns only
    what sets a prompt apart from the mean of the fitted prompts.

    >>> run = lens.generate(prompts, pdsf.Rotate("D"), layer=0.7, max_new_tokens=4)
    >>> list(run.tokens)
    ['baseline', "Rotate('D')"]
    """

    def start(self, run: Run) -> EditFunction:
        """Draw each prompt's rotation."""
        rank = _wide_rank(run, self.bin)
        turn = _rotation(run, rank)

        def rotate(parts: Parts, step: Step) -> Tensor:
            old = self._arm(parts, run).coordinates(self.bin)
            return parts.state + parts.from_coordinates(turn(old, step.prompts) - old, self.bin)

        return rotate


@dataclass(frozen=True, eq=False, repr=False)
class Mix(BinEdit):
    """Permute a bin's coordinates and flip their signs, in one random way per prompt.

    The part keeps its length and stays inside the bin.

    >>> effects = lens.effects(prompts, {"mixed": pdsf.Mix("F")})
    """

    stateless: ClassVar[bool] = True

    def start(self, run: Run) -> EditFunction:
        """Draw each prompt's permutation and signs."""
        rank = _wide_rank(run, self.bin)
        orders = run.per_prompt(
            lambda texts, _: draws.per_text(draws.permutation, texts, run.seed, "order", rank)
        )
        flips = _own_signs(run, rank, "flips")

        def mix(parts: Parts, step: Step) -> Tensor:
            old = parts.coordinates(self.bin)
            new = old.gather(-1, orders[step.prompts]) * flips[step.prompts]
            return parts.state + parts.from_coordinates(new - old, self.bin)

        return mix
