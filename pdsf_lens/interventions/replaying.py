"""Running many arms along one baseline, which `divergence`, `effects` and `score` all do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors
from pdsf_lens.interventions.cohort import Cohort
from pdsf_lens.interventions.comparison_frame import comparison_frame
from pdsf_lens.interventions.conditions import Arm
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.sampling import chooser
from pdsf_lens.models.capture import rank_tokens
from pdsf_lens.models.engine.baseline import Baseline, clean_run
from pdsf_lens.models.engine.batching import Indices, in_batches, pass_tokens, row_limit
from pdsf_lens.models.engine.passes import Recorder
from pdsf_lens.models.engine.replay import Reader, Replayed, replay
from pdsf_lens.models.engine.streams import Batch

# Batches leave room for this many arms of one layer. More share a pass only where room is left.
ARMS_AT_ONCE = 6


@dataclass(frozen=True)
class ReplayedArms:
    """Some arms on one batch. Row r is its prompt r mod n under arm r // n."""

    arms: Sequence[Arm]
    baseline: Baseline
    anchors: Anchors
    found: Replayed
    pushes: np.ndarray
    states: dict[int, Float[Tensor, "row step d_model"]]

    def frame(self, first: Indices | None = None) -> pd.DataFrame:
        """The comparison with the baseline, up to each row's `first` change."""
        prompts, lengths = self.baseline.batch.prompts, self.baseline.decoded.lengths
        first = self.found.first if first is None else first
        return comparison_frame(self.arms, prompts, first, lengths, self.pushes)


def _turns(call: EditingCall, arms: Sequence[Arm], baseline: Baseline) -> list[Indices]:
    """The arms that share their passes, lowest layer first, as far as memory and a pass's size go.

    They begin at the same position. On the plain path, other layers have nothing to share.
    """
    model, batch, steps = call.model, baseline.batch, baseline.decoded.tokens.shape[1]
    alike: dict[tuple[int, int], list[int]] = {}
    for index, arm in sorted(enumerate(arms), key=lambda pair: pair[1].layers[0]):
        apart = 0 if model.shortcuts.share_passes else arm.layers[0]
        alike.setdefault((apart, call.reach([arm], batch.prompts)), []).append(index)
    rows, turns = row_limit(model, batch.tokens.shape[1] + steps) - len(batch), []
    for (_, reach), group in alike.items():
        size = max(1, min(rows, 2 * pass_tokens(model) // (reach + 1)) // len(batch))
        turns += np.array_split(group, -(-len(group) // size))
    return turns


def replay_arms[T](
    call: EditingCall,
    arms: Sequence[Arm],
    keep: Callable[[ReplayedArms], T],
    title: str,
    *,
    stop_early: bool = False,
    reader: Callable[[Baseline], Reader] | None = None,
    recorded: Sequence[int] = (),
) -> list[T]:
    """Replay every arm on every prompt, and return what `keep` makes of each turn."""
    model, seeds = call.model, list(dict.fromkeys(arm.seed for arm in arms))

    def along(served: Sequence[Arm], batch: Batch, anchors: Anchors) -> Iterator[T]:
        choose = chooser(call.prompts.texts, batch, call.steps, call.temperature, served[0].seed)
        reach, predicted = call.reach(served, batch.prompts), None
        baseline = clean_run(batch, call.bases, call.steps, reread=reach, choose=choose)
        cohort, steps = (
            Cohort(call, served, batch.prompts, anchors, baseline),
            baseline.fed.shape[1],
        )
        if call.follow:
            predicted = rank_tokens(model, baseline.states[model.top].flatten(0, 1))[0].view(
                -1, steps
            )
        options = {
            "stop_early": stop_early,
            "predicted": predicted,
            "read": reader and reader(baseline),
        }

        def turn(indices: Indices) -> T:
            some = [served[index] for index in indices]
            hook, reread = EditHook(cohort, some, steps), call.reach(some, batch.prompts)
            recorder = Recorder(model, recorded, len(some) * len(batch), steps)
            callbacks = recorder.after(hook.callbacks)
            entries = [min([arm.layers[0], *recorded]) for arm in some]
            found = replay(baseline, entries, callbacks, reread=reread, **options)  # type: ignore[arg-type]
            return keep(
                ReplayedArms(some, baseline, anchors, found, hook.pushes(), recorder.states)
            )

        for indices, kept in in_batches(_turns(call, served, baseline), turn):
            yield kept
            batch.tick(len(indices) / len(arms))

    def work(batch: Batch, anchors: Anchors) -> list[T]:
        # A sampled baseline depends on the seed, and a greedy one serves all seeds.
        groups = [[a for a in arms if a.seed == s] for s in seeds] if call.temperature else [arms]
        return [kept for served in groups for kept in along(served, batch, anchors)]

    at_once = min(sum(arm.layers == arms[0].layers for arm in arms), ARMS_AT_ONCE)
    return [kept for _, turns in call.each_batch(work, title, 1 + at_once) for kept in turns]
