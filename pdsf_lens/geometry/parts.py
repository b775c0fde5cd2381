"""A state split into P, D, S and F."""

from __future__ import annotations

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry.frames import Frames
from pdsf_lens.geometry.subspaces import Bin, check_bin, visible

# Wide bins are whatever the narrow ones leave, so the parts always add up to the state.
REMAINDERS = {"F": ("P", "D", "S"), "F-static": ("P", "D", "S", "F-dynamic")}


class Parts:
    """States of shape `[..., d_model]` and their part in every bin, each computed on first use.

    A bin is one of `"P"`, `"D"`, `"S"`, `"F"`, `"F-topK"`, `"F-dynamic"`, `"F-static"` and
    `"random"`, or your own directions as a `[d_model, rank]` tensor.

    >>> parts = lens.decompose("The capital of France is")
    >>> torch.allclose(parts.P + parts.D + parts.S + parts.F, parts.state, atol=1e-5)
    True
    >>> parts["F-topK"].shape == parts.state.shape
    True
    """

    def __init__(self, state: Float[Tensor, "*batch d_model"], frames: Frames) -> None:
        self.state = state
        self._frames = frames
        self._parts: dict[Bin, Tensor] = {}

    def __getitem__(self, bin: Bin) -> Float[Tensor, "*batch d_model"]:
        """The part of the state that lies in `bin`."""
        check_bin(bin)
        if bin not in self._parts:
            if bin in REMAINDERS:
                self._parts[bin] = self.state - sum(self[name] for name in REMAINDERS[str(bin)])
            else:
                self._parts[bin] = self.from_coordinates(self.coordinates(bin), bin)
        return self._parts[bin]

    @property
    def P(self) -> Float[Tensor, "*batch d_model"]:
        """The part along the anchor token's direction."""
        return self["P"]

    @property
    def D(self) -> Float[Tensor, "*batch d_model"]:
        """The part in the first cut of variance across prompts."""
        return self["D"]

    @property
    def S(self) -> Float[Tensor, "*batch d_model"]:
        """The part in the second cut."""
        return self["S"]

    @property
    def F(self) -> Float[Tensor, "*batch d_model"]:
        """The rest."""
        return self["F"]

    def coordinates(self, bin: Bin) -> Float[Tensor, "*batch rank"]:
        """The part's coordinates. Over several layers, narrower ones are padded with zeros."""
        return self._frames[bin].read(self.state)

    def from_coordinates(
        self, coordinates: Float[Tensor, "*batch rank"], bin: Bin
    ) -> Float[Tensor, "*batch d_model"]:
        """The vectors in `bin` that have these coordinates."""
        return self._frames[bin].write(coordinates)

    def project(
        self, vector: Float[Tensor, "*#batch d_model"], bin: Bin
    ) -> Float[Tensor, "*batch d_model"]:
        """The part of `vector` in each row's `bin`."""
        seen = visible(vector.to(self.state), centred=self._frames.subspaces.centred)
        return self.of(seen.expand_as(self.state))[bin]

    def of(self, state: Float[Tensor, "*batch d_model"]) -> Parts:
        """The parts of other states under the same anchors."""
        return Parts(state, self._frames)

    def __repr__(self) -> str:
        return f"Parts(state, P, D, S, F: each {list(self.state.shape)})"
