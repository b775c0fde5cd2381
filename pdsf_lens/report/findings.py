"""Running a task's experiments, and keeping each result as soon as it is there."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pdsf_lens.report.experiments import RUN, Bench
from pdsf_lens.report.settings import EXPERIMENTS, Task
from pdsf_lens.results.base import Result
from pdsf_lens.results.generation import Outcomes
from pdsf_lens.storage import write_atomically

Say = Callable[[str], None]
"""Shows the user what is being done."""
NOT_RUN = "This experiment was not among those chosen for these prompts."


class Untested(Exception):
    """A result that was asked for is not there. The message says why."""


@dataclass(frozen=True)
class About:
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
    """Each experiment's result, or in its place the reason why it cannot apply."""

    about: About
    found: dict[str, Result | str]
    _outcomes: dict[str, Outcomes] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, experiment: str) -> Any:
        if isinstance(result := self.found.get(experiment, NOT_RUN), str):
            raise Untested(result)
        return result

    def outcomes(self, experiment: str) -> Outcomes:
        """The automatic labels of an experiment that generated text."""
        if experiment not in self._outcomes:
            self._outcomes[experiment] = self[experiment].outcomes()
        return self._outcomes[experiment]

    @classmethod
    def load(cls, folder: str | Path) -> Findings:
        """Open what `measure` kept in a folder."""
        kept = {name: _kept(Path(folder), name) for name in EXPERIMENTS}
        about = About(**json.loads(Path(folder, "about.json").read_bytes()))
        return cls(about, {name: result for name, result in kept.items() if result is not None})


def _kept(folder: Path, name: str) -> Result | str | None:
    if (reason := folder / f"{name}.txt").exists():
        return reason.read_text(encoding="utf-8")
    try:
        return Result.load(folder / f"{name}.pdsf")
    except (FileNotFoundError, ValueError):  # missing or damaged, and so still to be run
        return None


def _keep(folder: Path, name: str, result: Result | str) -> None:
    if isinstance(result, str):
        write_atomically(folder / f"{name}.txt", result.encode())
    else:
        result.save(folder / f"{name}.pdsf")


def _run(bench: Bench, name: str) -> Result | str:
    try:
        return RUN[name](bench)
    except ValueError as reason:  # how the lens refuses a measure that these prompts cannot give
        return str(reason)


def _about(model: str, task: Task, bench: Bench) -> About:
    n_layers, prompts, d_model = bench.lens.residuals.states.shape
    groups, provenance = len(set(task.prompts.groups or ())), bench.lens.provenance
    sizes = d_model, n_layers, bench.block
    return About(model, *sizes, task.name, prompts, groups, asdict(task.settings), provenance)


def measure(
    name: str, model: Callable[[], Any], task: Task, say: Say, folder: Path | None = None
) -> Findings:
    """Run a task on the model that `model` returns, which pages will call `name`.

    With a `folder`, each result is saved there, and those already there are not run again. If
    that is all of them, `model` is never called.
    """

    @cache
    def bench() -> Bench:
        loaded = model()
        say(f"Measuring {name} on {task.name}")
        return Bench(loaded, task)

    if folder is not None and not (folder / "about.json").exists():
        bench().lens.save(folder / "lens.pdsf")
        about = json.dumps(asdict(_about(name, task, bench())), indent=1)
        write_atomically(folder / "about.json", about.encode())
    kept = Findings(_about(name, task, bench()), {}) if folder is None else Findings.load(folder)
    for experiment in task.settings.experiments:
        if experiment not in kept.found:
            kept.found[experiment] = _run(bench(), experiment)
            if folder is not None:
                _keep(folder, experiment, kept.found[experiment])
    return kept
