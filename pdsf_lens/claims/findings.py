"""Running a task's experiments, and keeping each result as soon as it is there."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from pdsf_lens.claims.experiments import EXPERIMENTS, Lenses, Task
from pdsf_lens.errors import LensWarning, Refusal
from pdsf_lens.lens import Lens
from pdsf_lens.results.generation import Outcomes
from pdsf_lens.results.result import Result
from pdsf_lens.storage import write_atomically

Say = Callable[[str], None]
"""Shows the user what is being done."""
NOT_RUN = "This experiment was not among those chosen for these prompts."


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
    """Each experiment's result, or in its place the reason why it cannot apply."""

    info: RunInfo
    found: dict[str, Result | str]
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

    @classmethod
    def load(cls, folder: str | Path) -> Findings:
        """Open what `run_task` kept in a folder."""
        kept = {name: _kept(Path(folder), name) for name in EXPERIMENTS}
        info = RunInfo(**json.loads(Path(folder, "about.json").read_bytes()))
        return cls(info, {name: result for name, result in kept.items() if result is not None})


def _kept(folder: Path, name: str) -> Result | str | None:
    if (reason := folder / f"{name}.txt").exists() and reason.read_bytes().endswith(b"\n"):
        return reason.read_text(encoding="utf-8").strip()
    try:
        return Result.load(folder / f"{name}.pdsf")
    except (FileNotFoundError, Refusal):  # missing or damaged, and so still to be run
        return None


def _begun(folder: Path) -> Findings | None:
    """What a folder holds, unless its lens or its description is missing or damaged."""
    try:
        Lens.load(folder / "lens.pdsf")
        return Findings.load(folder)
    except (FileNotFoundError, Refusal, json.JSONDecodeError, UnicodeDecodeError):
        return None


def _keep(folder: Path, name: str, result: Result | str) -> None:
    if isinstance(result, str):
        write_atomically(folder / f"{name}.txt", f"{result}\n".encode())
    else:
        result.save(folder / f"{name}.pdsf")


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Collect the package's own warnings. Those of other libraries go their usual way."""
    noted, show = list[str](), warnings.showwarning
    with warnings.catch_warnings(action="always", category=LensWarning):
        warnings.showwarning = lambda message, kind, *where: (
            noted.append(str(message)) if kind is LensWarning else show(message, kind, *where)
        )
        yield noted


def _run(lenses: Lenses, name: str) -> Result | str:
    try:
        with _noting_warnings() as noted:
            result = EXPERIMENTS[name](lenses)
    except Refusal as reason:
        return str(reason)
    return replace(result, provenance=result.provenance | {"warnings": noted})


def _describe(model: str, task: Task, lenses: Callable[[], Lenses]) -> RunInfo:
    with _noting_warnings() as noted:
        lens, block = lenses().lens, lenses().block
    n_layers, prompts, d_model = lens.residuals.states.shape
    groups, provenance = len(set(task.prompts.groups or ())), lens.provenance | {"warnings": noted}
    sizes = d_model, n_layers, block
    return RunInfo(model, *sizes, task.name, prompts, groups, asdict(task.settings), provenance)


def run_task(
    name: str, model: Callable[[], Any], task: Task, say: Say, folder: Path | None = None
) -> Findings:
    """Run a task on the model that `model` returns, which pages will call `name`.

    With a `folder`, each result is saved there, and those already there are not run again. If
    that is all of them, `model` is never called.
    """

    @cache
    def lenses() -> Lenses:
        loaded = model()
        say(f"Measuring {name} on {task.name}")
        return Lenses(loaded, task)

    if (kept := None if folder is None else _begun(folder)) is None:
        kept = Findings(_describe(name, task, lenses), {})
        if folder is not None:
            lenses().lens.save(folder / "lens.pdsf")
            about = json.dumps(asdict(kept.info), indent=1)
            write_atomically(folder / "about.json", about.encode())
            kept = Findings.load(folder)
    for experiment in task.settings.experiments:
        if experiment not in kept.found:
            kept.found[experiment] = _run(lenses(), experiment)
            if folder is not None:
                _keep(folder, experiment, kept.found[experiment])
    for warning in kept.warnings:
        say(f"Warning: {warning}")
    return kept
