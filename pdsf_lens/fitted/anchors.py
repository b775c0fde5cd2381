"""Anchors: the token that each prompt is viewed from, and that token's direction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.draws import generator
from pdsf_lens.decomposition.methods import METHODS, Method
from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import rank_tokens
from pdsf_lens.models.token_text import decode_text
from pdsf_lens.models.tokenizing import token_ids

RANKED = ("predicted", "runner-up", "least likely")
ANCHORS = (*RANKED, "random", "none")
SHOWN = 5


@dataclass(frozen=True)
class Anchor:
    """One token per prompt, with its unit direction under each method that the weights allow."""

    tokens: Int[Tensor, "prompt"] | None
    directions: dict[str, Float[Tensor, "prompt d_model"]]
    own: bool = False
    """Whether the directions are the user's, and were not looked up in a model."""
    spellings: dict[int, str] = field(default_factory=dict)
    """The text of the commonest tokens, so that they can be shown without the model."""

    @classmethod
    def of(cls, model: Model, tokens: Int[Tensor, "prompt"]) -> Anchor:
        """Look the tokens up. Processed weights no longer hold the raw rows."""
        methods = [m for m in map(Method.named, METHODS) if not (m.raw_rows and model.processed)]
        directions = {m.name: model.head.directions(tokens, raw=m.raw_rows) for m in methods}
        spellings = {token: decode_text(model, [token]) for token in _commonest(tokens)}
        return cls(tokens, directions, spellings=spellings)

    def commonest(self) -> dict[str, float]:
        """The most frequent tokens, each with its share of the rows."""
        shares = {} if self.tokens is None else _commonest(self.tokens)
        return {self.spellings.get(token, f"#{token}"): share for token, share in shares.items()}


def _commonest(tokens: Int[Tensor, "prompt"]) -> dict[int, float]:
    counts = Counter(tokens.tolist()).most_common(SHOWN)
    return {token: count / len(tokens) for token, count in counts}


def anchor_name(anchor: Any) -> str:
    """The anchor's name, which is `"given"` for tokens."""
    if anchor is None:
        return "none"
    if isinstance(anchor, str) and anchor not in (*ANCHORS, "given"):
        raise Refusal(
            f"Unknown anchor {anchor!r}. Choose from {', '.join(ANCHORS)}, or give tokens as ids "
            f"or in a list, such as [{anchor!r}]."
        )
    return anchor if isinstance(anchor, str) else "given"


def standard_tokens(
    model: Model, final: Float[Tensor, "prompt d_model"], texts: Sequence[str]
) -> dict[str, Int[Tensor, "prompt"]]:
    """Each prompt's ranked tokens, and a random one that depends on its text alone."""
    size = min(len(model.tokenizer), model.cfg.d_vocab)
    drawn = {text: int(generator(0, "anchor", text).integers(size)) for text in set(texts)}
    ranked = dict(zip(RANKED, rank_tokens(model, final), strict=True))
    return ranked | {"random": torch.tensor([drawn[text] for text in texts], device=model.device)}


def given_tokens(model: Model, tokens: Any, count: int) -> Int[Tensor, "prompt"]:
    """The user's tokens, one for each of `count` prompts."""
    ids = token_ids(model, tokens).flatten().to(model.device)
    if len(ids) not in (1, count):
        raise Refusal(f"Give one anchor token, or one for each of {count} prompts; got {len(ids)}.")
    return ids.expand(count).clone()


def check_rows(method: Method, model: Model) -> None:
    """Refuse a method that needs raw unembedding rows, if the model no longer has them."""
    if method.raw_rows and model.processed:
        raise processed_error(model.name)


def processed_error(name: str) -> Refusal:
    """The error for asking for raw unembedding rows when they are gone."""
    return Refusal(
        f'method="paper" needs the raw unembedding, but the weights of {name} were processed. '
        f"Load it with pdsf_lens.load({name!r}) or "
        f'HookedTransformer.from_pretrained_no_processing({name!r}), or use method="exact".'
    )
