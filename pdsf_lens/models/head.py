"""The unembedding as directions in the residual stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device

from pdsf_lens.models.modules import without_hooks
lazy from pdsf_lens.models.adapter import Model

# Rows per slice of the unembedding, so that a float32 copy of all of it never exists.
VOCAB_SLICE = 16384
# Rows that are found by one backward pass, which holds all of their logits.
ROWS_AT_ONCE = 128


class Head:
    """Reads the final norm and the unembedding. It remembers them, so it serves one call."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def stores_rows(self) -> bool:
        """Whether the unembedding is one matrix, with no adapter, quantisation or wrapper."""
        outer = self.model.unembedding
        kind = type(getattr(outer, "original_component", outer))
        return kind is nn.Linear or kind.__module__ == "transformer_lens.components.unembed"

    @contextmanager
    def _weights(self) -> Iterator[Float[Tensor, "d_vocab d_model"]]:
        """The unembedding's rows, fetched from disk for the moment if they were offloaded."""
        outer = self.model.unembedding
        with torch.no_grad(), align_module_device(getattr(outer, "original_component", outer)):
            yield (outer.W_U.T if hasattr(outer, "W_U") else outer.weight).detach()

    def _through(self, vectors: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """The unembedding as a function, for one that does not store its rows."""
        vectors = vectors.to(self.model.head_device, self.model.dtype)
        return without_hooks(self.model.unembedding)(vectors[:, None])[:, 0].float()

    def _slopes(self, count: int, read: Callable[[Tensor], Tensor]) -> Float[Tensor, "n d_model"]:
        """The gradient of what `read` takes from each of `count` rows of logits."""
        with torch.inference_mode(False), torch.enable_grad():
            origin = torch.zeros(count, self.model.d_model, requires_grad=True)
            (slopes,) = torch.autograd.grad(read(self._through(origin)).sum(), origin)
        return slopes.to(self.model.device)

    def _seen(self, vectors: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return vectors - vectors.mean(dim=-1, keepdim=True) if self.model.layer_norm else vectors

    @cached_property
    def _gain(self) -> Float[Tensor, "d_model"]:
        """The final norm's gain, by probing, which covers biases, folding and Gemma's 1 + w."""
        model = self.model
        probe = 64 - 128 * (torch.arange(model.d_model, device=model.head_device) % 2).float()
        with torch.no_grad():
            both = torch.stack([probe, -probe])[None].to(model.dtype)
            up, down = without_hooks(model.final_norm)(both)[0].float()
        normed = self._seen(probe) / self._seen(probe).square().mean().sqrt()
        return ((up - down) / 2 / normed).to(model.device)

    @cached_property
    def _mean_row(self) -> Float[Tensor, "d_model"]:
        if not self.stores_rows:
            return self._slopes(1, lambda logits: logits.mean())[0]
        with self._weights() as rows:
            total = sum(part.sum(dim=0, dtype=torch.float32) for part in rows.split(VOCAB_SLICE))
            return (total / len(rows)).to(self.model.device)  # type: ignore[union-attr]

    def rows(self, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
        """The tokens' rows of the unembedding, with any adapter's share in them."""
        if not self.stores_rows:
            distinct, places = tokens.cpu().unique(return_inverse=True)
            found = [
                self._slopes(len(ids), lambda x, ids=ids: x[:, ids.tolist()].diagonal())  # type: ignore[misc]
                for ids in distinct.split(ROWS_AT_ONCE)
            ]
            return torch.cat(found)[places]
        with self._weights() as rows:
            return rows[tokens.to(rows.device)].float().to(self.model.device)

    def gradients(self, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
        """What raises each token's logit above the mean logit, however the weights are stored."""
        return self._seen((self.rows(tokens) - self._mean_row) * self._gain)

    def directions(self, tokens: Int[Tensor, "*b"], *, raw: bool) -> Float[Tensor, "*b d_model"]:
        """Unit vectors along the tokens' rows if `raw`, and otherwise along their gradients."""
        return F.normalize(self.rows(tokens) if raw else self.gradients(tokens), dim=-1)

    def precise_logits(
        self, final: Float[Tensor, "row d_model"], tokens: Int[Tensor, "row k"]
    ) -> Float[Tensor, "row k"]:
        """A few tokens' logits summed in float64, before any scale or cap."""
        model = self.model
        normed = model.final_norm(final.to(model.head_device, model.dtype)[:, None])
        with self._weights() as rows:
            tokens = tokens.to(rows.device)
            products = rows[tokens].double() * normed.to(rows.device)
            return (products.sum(dim=-1) + model.unembedding.b_U[tokens]).to(model.device)

    def scale(self, states: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        """What the final norm and the model would multiply these states' parts by."""
        spread = self._seen(states).square().mean(dim=-1, keepdim=True) + self.model.cfg.eps
        return self.model.logit_scale * spread.rsqrt()

    def read(self, vectors: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """How much each vector adds to every logit, relative to the mean logit."""
        normed = self._seen(vectors.to(self._gain)) * self._gain
        if self.stores_rows:
            with self._weights() as rows:
                parts, normed = rows.split(VOCAB_SLICE), normed.to(rows.device)
                logits = torch.cat([F.linear(normed, part.float()) for part in parts], dim=-1)
        else:
            logits = (self._through(normed) - self._through(0 * normed[:1])).detach()
        return logits - logits.mean(dim=-1, keepdim=True)
