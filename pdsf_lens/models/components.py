"""What the embedding, each head and each MLP write into the residual stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.batching import pass_tokens
from pdsf_lens.models.engine.streams import BatchReader, in_prompt_order
from pdsf_lens.models.modules import without_hooks
from pdsf_lens.models.sites import POST, point_name
from pdsf_lens.models.taps import tapped
from pdsf_lens.models.tokenizing import Ids

Rows = Float[Tensor, "prompt d_model"]
Writes = Float[Tensor, "writer prompt d_model"]


@dataclass(frozen=True)
class Components:
    """What was seen at each prompt's last position, by block and place, up to `layer`."""

    model: Model
    layer: int
    seen: dict[tuple[int, str], Tensor]

    @classmethod
    def read(cls, model: Model, ids: Sequence[Ids], layer: int) -> "Components":
        """Run the prompts. The model must be on the plain path, where its hook points act."""
        modules = {(layer, POST): model.points[point_name(model, layer, POST)]}
        modules[0, "resid_pre"] = model.points[point_name(model, 0, "resid_pre")]
        for i in range(layer + 1):
            modules |= {
                (i, s): model.points[point_name(model, i, s)] for s in ("attn_out", "mlp_out")
            }
            modules[i, "projected"] = _projection(model, i)
        latest: dict[tuple[int, str], Tensor] = {}

        def keep(key: tuple[int, str], activation: Tensor) -> Tensor:
            rows = activation
            if rows.ndim == 2:  # OPT's MLP sees all positions in one axis
                rows = rows.unflatten(0, (len(latest[0, "resid_pre"]), -1))
            latest[key] = rows[:, -1].flatten(1).to(model.device, torch.float32, copy=True)
            return activation

        # Taps see a point before the user's hooks do, so what those add fails `_check`. Only z is
        # seen after them, so that a head which is ablated there writes nothing.
        z = {(i, "z"): model.points[f"blocks.{i}.attn.hook_z"] for i in range(layer + 1)}
        taps = {key: partial(keep, key) for key in modules | z}
        with tapped(modules | z, taps, first=modules.keys() - {(layer, POST), (0, "resid_pre")}):
            found = BatchReader(model, ids).each(
                lambda batch: (batch.final, *(latest[key] for key in taps)),
                lambda length: max(1, pass_tokens(model) // length),
                "Capturing",
            )
            seen = dict(zip([(layer, "final"), *taps], in_prompt_order(found), strict=True))
        return cls(model, layer, seen)

    @property
    def state(self) -> Rows:
        """The `resid_post` that the writes add up to."""
        return self.seen[self.layer, POST]

    @property
    def final(self) -> Rows:
        """The last block's output."""
        return self.seen[self.layer, "final"]

    def writes(self) -> Iterator[tuple[int, list[str], Writes]]:
        """Each block's writers by name, with what they write. They must add up to the state."""
        total = self.seen[0, "resid_pre"]
        yield 0, ["embedding"], total[None]
        for i in range(self.layer + 1):
            attention = self._attention(i)
            writes = torch.cat([attention, self.seen[i, "mlp_out"][None]])
            heads = [f"head {h}" for h in range(len(attention) - 1)]
            yield i, [*heads, "attention bias", "MLP"], writes
            total = total + writes.sum(dim=0)
        self._check(total)

    def _attention(self, layer: int) -> Writes:
        """Each head's output, then the bias. A norm or factor after them scales them all alike."""
        model, attention = self.model, self.model.module.blocks[layer].attn
        z = rearrange(self.seen[layer, "z"], "p (head d) -> p head d", head=model.cfg.n_heads)
        if hasattr(attention, "o"):  # a bridge's layer, which may be quantised or have an adapter
            project, alone = without_hooks(attention.o), torch.eye(z.shape[1] + 1, z.shape[1]).to(z)
            inputs = einsum(z, alone, "p head d, writer head -> writer p head d").flatten(2)
            weight = next(project.parameters())
            place = model.device if weight.is_meta else weight.device
            outputs = project(inputs.to(place, model.dtype)).to(z)
            heads, bias = outputs[:-1] - outputs[-1], outputs[-1:]
        else:
            heads = einsum(z, attention.W_O.to(z), "p head d, head d d_model -> head p d_model")
            bias = attention.b_O.to(z).expand_as(heads[:1])
        scale = self.seen[layer, "attn_out"] / self.seen[layer, "projected"]
        return torch.cat([heads, bias]) * scale.nan_to_num(1, 1, 1)

    def _check(self, total: Rows) -> None:
        error = float(((total - self.state).norm(dim=-1) / self.state.norm(dim=-1)).max())
        if not error <= self.model.tolerance:
            raise Refusal(
                f"The heads and MLPs of {self.model.name} miss its state by {error:.1%}, so "
                "something else writes there. Remove any hook or module of yours."
            )


def _projection(model: Model, layer: int) -> Any:
    """The module whose output is the heads' sum, before any norm or factor."""
    attention = model.module.blocks[layer].attn
    return getattr(attention, "o", attention)
