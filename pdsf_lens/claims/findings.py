"""What a task has found: results to draw, trials of the model and of its twin, and verdicts."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pdsf_lens import storage
from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.behaviour_trials import BEHAVIOUR_TRIALS
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.geometry_trials import geometry_trial
from pdsf_lens.claims.judgement import Judgement, judge
from pdsf_lens.claims.trial import Trial
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.definition import definitions
from pdsf_lens.results.generation import Outcomes
from pdsf_lens.results.result import Result

NOT_RUN = "This experiment was not among those chosen for these prompts."
_KNOWN = {k.key: (k.key, partial(geometry_trial, k)) for k in definitions().values()}
TRIALS = {claim.trial: (_KNOWN | BEHAVIOUR_TRIALS)[claim.trial] for claim in CLAIMS}
"""The trials that claims need, each after the experiment that `skip` knows it by."""


@dataclass(frozen=True)
class RunInfo:
    """The model, the prompts and the settings that findings come from."""

    model: str
    d_model: int
    n_layers: int
    block: int
    set_name: str
    prompts: int
    groups: int
    settings: dict[str, Any]
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """Each experiment's result and each trial, or in its place the reason why it cannot apply."""

    info: RunInfo
    found: dict[str, Result | str] = field(default_factory=dict)
    trials: dict[str, Trial | str] = field(default_factory=dict)
    twin: dict[str, Trial | str] = field(default_factory=dict)
    _outcomes: dict[str, Outcomes] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, experiment: str) -> Any:
        if isinstance(result := self.found.get(experiment, NOT_RUN), str):
            raise Refusal(result)
        return result

    @property
    def warnings(self) -> list[str]:
        """What the fit and the experiments warned of."""
        sources: list[Any] = [self.info, *(r for r in self.found.values() if isinstance(r, Result))]
        return [*{w: w for s in sources for w in s.provenance.get("warnings", ())}]

    def outcomes(self, experiment: str) -> Outcomes:
        """The automatic labels of an experiment that generated text."""
        if experiment not in self._outcomes:
            self._outcomes[experiment] = self[experiment].outcomes()
        return self._outcomes[experiment]

    def judgements(self, trial: str | None = None) -> list[Judgement]:
        """The verdict on every claim, or on those that rest on one trial."""
        return [
            judge(claim, *(held.get(claim.trial, NOT_RUN) for held in (self.trials, self.twin)))
            for claim in CLAIMS
            if trial in (None, claim.trial)
        ]

    @classmethod
    def load(cls, folder: str | Path) -> Findings:
        """Open what `run_task` kept in a folder."""
        info = RunInfo(**json.loads(Path(folder, "about.json").read_bytes()))
        trials = (kept_in(Path(folder, name), Trial) for name in ("trials", "twin"))
        return cls(info, kept_in(Path(folder), Result), *trials)


def kept_in(folder: Path, kind: Any) -> dict[str, Any]:
    """The results or trials in a folder. One that is missing or damaged is still to be run."""
    kept = {}
    for name in TRIALS if kind is Trial else EXPERIMENTS:
        if (reason := folder / f"{name}.txt").exists() and reason.read_bytes().endswith(b"\n"):
            kept[name] = reason.read_text(encoding="utf-8").strip()
            continue
        with suppress(FileNotFoundError, Refusal):
            kept[name] = kind.load(folder / f"{name}.pdsf")
    return kept


def keep(folder: Path, name: str, found: Result | Trial | str) -> None:
    """Save a result or a trial, or the reason why there is none."""
    if isinstance(found, str):
        storage.write_atomically(folder / f"{name}.txt", f"{found}\n".encode())
    else:
        found.save(folder / f"{name}.pdsf")
