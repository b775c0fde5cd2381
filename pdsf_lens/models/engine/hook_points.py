"""Callbacks as ordinary TransformerLens hooks, for passes that the user's own calls make."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.passes import Callbacks, Pass, Rows
from pdsf_lens.models.modules import without_hooks
from pdsf_lens.models.sites import POST, taps_at
from pdsf_lens.models.taps import Resid
from pdsf_lens.models.tokenizing import Ids, pad, stop_tokens

Hook = tuple[str, Callable[..., Tensor | None]]
# Steps that hooks allow for, when the model states no context length.
ENDLESS = 2**31


class PassFollower:
    """Follows a model's passes over known prompts, and runs callbacks that `begin` makes.

    A hook is told neither the step nor the padding. The step is counted from each pass over the
    whole prompt, and the padding's side is recognised from the embeddings.
    """

    def __init__(
        self,
        model: Model,
        ids: Sequence[Ids],
        layers: Sequence[int],
        begin: Callable[[], Callbacks],
    ) -> None:
        self.model, self._layers, self._begin = model, sorted(layers), begin
        self.tokens, self.mask = pad(model, ids)
        width = self.tokens.shape[1]
        columns, padding = torch.arange(width, device=model.device), (~self.mask).sum(1)[:, None]
        self._to_left, self._to_right = (columns - padding) % width, (columns + padding) % width
        with torch.no_grad():
            self._embedded = without_hooks(model.module.embed)(self.tokens).float()
        self._rows = Rows.of(np.arange(len(ids)), ENDLESS, model.device)
        self._callbacks: Callbacks = {}
        self._ids: Tensor | None = None  # the latest tokens, which no hook point of a list can see
        self._step, self._right_padded, self._keys, self._busy = -1, False, 1, False

    def generate_inputs(self) -> dict[str, Any]:
        """The keyword arguments for the model's own `generate`."""
        inputs = {"input": self.tokens, "padding_side": "left"}
        if (stops := stop_tokens(self.model)) != [self.model.tokenizer.eos_token_id]:
            inputs["eos_token_id"] = stops
        return inputs | self.model.generate_inputs(self.tokens, self.mask)

    def as_list(self) -> list[Hook]:
        """Names and functions, as `fwd_hooks=` takes them."""
        hooks: list[Hook] = [(self.model.embed_hook, self._see_embeddings)]
        if self.tokens.shape[1] == 1:  # then only the keys tell a prompt pass from a later one
            below = range(self._layers[0] + (self.model.site != "resid_pre"))
            patterns = (f"blocks.{i}.attn.hook_pattern" for i in below)
            hooks.append((self._first_present(patterns), self._see_keys))
        for layer in self._layers:
            hooks += taps_at(self.model, layer, partial(self._edit, layer)).items()
        return [(name, self._guarded(function)) for name, function in hooks]

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Attach the hooks by torch's own handles, which touch no hook of the user's."""
        with ExitStack() as stack:
            model, points = self.model, self.model.module.hook_dict

            def pdsf_hook(embed: Any, inputs: tuple[Tensor, ...]) -> None:
                self._ids = self._ids if self._busy else inputs[0][:, -1:]

            stack.enter_context(model.module.embed.register_forward_pre_hook(pdsf_hook))
            for name, function in self.as_list():
                forward = partial(lambda f, point, inputs, output: f(output, hook=point), function)
                # Before any hook that changes embeddings, or reads an output that is not yet whole.
                first = name == model.embed_hook or (name.endswith(POST) and model.site != POST)
                stack.enter_context(points[name].register_forward_hook(forward, prepend=first))
            yield

    def _guarded(self, function: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
        """An edit may run the model itself, as when it first asks for F-dynamic. Let that pass."""

        def pdsf_hook(activation: Tensor, hook: Any) -> Tensor | None:
            if self._busy:
                return None
            try:
                self._busy = True
                return function(activation)
            finally:
                self._busy = False

        return pdsf_hook

    def _first_present(self, names: Iterable[str]) -> str:
        for name in names:
            if name in self.model.module.hook_dict:
                return name
        raise Refusal(
            "With one-token prompts, hooks need attention before the edited place to count "
            "steps. Use a longer prompt, or lens.generate."
        )

    def _see_keys(self, pattern: Tensor) -> None:
        self._keys = pattern.shape[-1]

    def _see_embeddings(self, embedded: Resid) -> None:
        if embedded.shape != self._embedded.shape or embedded.shape[1] == 1:
            return
        for self._right_padded in (False, True):
            aligned = self._moved(embedded.detach(), self._to_left).to(self._embedded)
            alike = F.cosine_similarity(aligned, self._embedded, dim=-1) > 0.99
            if (alike | ~self._embedded.any(dim=-1))[self.mask].all():
                return
        self._right_padded = False
        raise self._other_prompts(embedded)

    def _moved(self, resid: Resid, columns: Tensor) -> Resid:
        if not self._right_padded:
            return resid
        return resid.take_along_dim(columns.to(resid.device)[..., None], dim=1)

    def _other_prompts(self, resid: Resid) -> Refusal:
        shapes = list(self.tokens.shape), list(resid.shape[:2])
        sizes = "" if shapes[0] == shapes[1] else ", of shape {}, not {}".format(*shapes)
        return Refusal(
            f"These hooks were made for other tokens{sizes}. Run the model on the inputs that "
            "lens.hooks yields, or on lens.inputs(prompts)."
        )

    def _count(self, resid: Resid) -> None:
        """Work out which step this pass is."""
        (rows, width), (batch, length) = self.tokens.shape, resid.shape[:2]
        if batch == rows and length == width and self._keys == 1:
            self._step, self._callbacks = 0, self._begin()
        elif batch == rows and length == 1 and self._step >= 0:
            self._step += 1
        elif batch == rows and self._step >= 0 and length == width + self._step + 1:
            raise Refusal(
                "Edits stay in the key-value cache, so generation without it would give other "
                "tokens. Leave use_past_kv_cache=True."
            )
        else:
            raise self._other_prompts(resid)

    def _edit(self, layer: int, resid: Resid) -> Resid:
        if layer == self._layers[0]:
            self._count(resid)
        steps = range(self._step, self._step + 1)
        at = Pass(self._rows, steps, self._ids if self._step else self.tokens[:, -1:])
        edited = self._callbacks[layer](self._moved(resid, self._to_left), at)
        edited = self._moved(edited, self._to_right)
        if layer == self._layers[-1]:
            self._right_padded = False
        return edited
