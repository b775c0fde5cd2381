"""A clean run of a batch, recorded for replay and for edits that read from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.models.engine.batching import window_width
from pdsf_lens.models.engine.decode import Decoded, decode
from pdsf_lens.models.engine.passes import Callbacks, Chooser, Pass, Recorder, Rows, bind, greedy
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.models.tokenizing import Ids


@dataclass(frozen=True)
class Baseline:
    """A clean run's tokens, with its states at some layers and the top.

    `states` has the steps, and `earlier` the prompt positions just before step 0.
    """

    batch: Batch
    decoded: Decoded
    states: dict[int, Float[Tensor, "prompt step d_model"]]
    earlier: dict[int, Float[Tensor, "prompt pos d_model"]]
    choose: Chooser

    @property
    def fed(self) -> Int[Tensor, "prompt step"]:
        """The token that is read at each step."""
        return _fed(self.batch, self.decoded)


def _fed(batch: Batch, decoded: Decoded) -> Int[Tensor, "prompt step"]:
    return torch.cat([batch.tokens[:, -1:], decoded.tokens[:, :-1]], dim=1)


def clean_run(
    batch: Batch,
    layers: Collection[int],
    steps: int | Sequence[Ids],
    *,
    reread: int = 0,
    choose: Chooser = greedy,
) -> Baseline:
    """Decode this many steps, or feed the continuations given for the call's prompts."""
    steps = [steps[prompt] for prompt in batch.prompts] if isinstance(steps, Sequence) else steps
    count = max(map(len, steps)) if isinstance(steps, Sequence) else steps
    recorder = Recorder(batch.model, {*layers, batch.model.top}, len(batch), count, reread)
    if not isinstance(steps, Sequence):
        quiet = replace(batch, tick=lambda share: None)  # the progress bar counts the edits
        decoded = decode(quiet, 1, steps, recorder.after({}), choose=choose, reread=reread)
    else:
        tokens = torch.tensor([ids + ids[-1:] * (count - len(ids)) for ids in steps])
        decoded = Decoded(tokens.to(batch.model.device), np.array([len(ids) for ids in steps]))
        _feed(batch, decoded, recorder.after({}), reread)
    return Baseline(batch, decoded, recorder.states, recorder.earlier, choose)


def _feed(batch: Batch, decoded: Decoded, callbacks: Callbacks, reread: int) -> None:
    fed, model = _fed(batch, decoded), batch.model
    rows, steps = Rows.of(np.arange(len(batch)), decoded.lengths, model.device), range(fed.shape[1])
    stream = batch.fork(rows.index, len(steps), reread=reread)
    touched, width = torch.zeros_like(fed, dtype=torch.bool), window_width(model, len(batch))
    for start in steps[::width]:
        at = Pass(rows, steps[start : start + width], fed[:, start : start + width])
        stream.advance(fed[:, start : start + width], bind(callbacks, at, touched))
