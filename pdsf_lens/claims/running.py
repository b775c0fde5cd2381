"""Running a task on a model's twin and on the model, and keeping each result as it comes."""

import gc
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.findings import TRIALS, Findings, RunInfo, keep, kept_in
from pdsf_lens.claims.lenses import Lenses, Task
from pdsf_lens.claims.trial import Trial
from pdsf_lens.decomposition.draws import generator
from pdsf_lens.errors import LensWarning, Refusal
from pdsf_lens.lens import Lens
from pdsf_lens.models.likelihood import scorer, scorer_name
from pdsf_lens.models.locating import one_line
from pdsf_lens.models.twin import blueprint
from pdsf_lens.results.result import Result
from pdsf_lens.storage import write_atomically

Say = Callable[[str], None]
"""Shows the user what is being done."""
LABELLED = {"generation", "temporal"}
DAMAGED = FileNotFoundError, Refusal, json.JSONDecodeError, UnicodeDecodeError


class Shelf:
    """Holds the model that `load` returns, but lets go of it to make room for its twin."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load, self._model = load, None
        self._blueprint: Callable[[int], Any] | None = None

    def model(self) -> Any:
        """The model, loaded if need be."""
        if self._model is None:
            _free_memory()
            self._model = self._load()
        return self._model

    def twin_maker(self) -> Callable[[int], Any]:
        """What builds the twin from a seed."""
        self._blueprint, self._model = self._blueprint or blueprint(self.model()), None
        _free_memory()
        return self._blueprint


def _free_memory() -> None:
    gc.collect()  # a model and its hooks refer to each other, so only this frees one
    torch.cuda.empty_cache()


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Collect the package's own warnings. Those of other libraries go their usual way."""
    noted, show = list[str](), warnings.showwarning
    with warnings.catch_warnings(action="always", category=LensWarning):
        warnings.showwarning = lambda message, kind, *where: (
            noted.append(str(message)) if kind is LensWarning else show(message, kind, *where)
        )
        yield noted


def _attempt(work: Callable[[Lenses], Any], lenses: Callable[[], Lenses]) -> Any:
    """What the work gives, or the reason why it cannot apply."""
    made = lenses()
    try:
        with _noting_warnings() as noted:
            found = work(made)
    except Refusal as reason:
        return str(reason)
    if isinstance(found, Result):
        return replace(found, provenance=found.provenance | {"warnings": noted})
    return found


def _describe(model: str, task: Task, lenses: Callable[[], Lenses]) -> RunInfo:
    with _noting_warnings() as noted:
        made = lenses()
    n_layers, prompts, d_model = made.lens.residuals.states.shape
    groups, sizes = len(set(task.prompts.groups or ())), (d_model, n_layers, made.block)
    more = {"warnings": noted, "request": made.request, "scorer": scorer_name()}
    settings, provenance = asdict(task.settings), made.lens.provenance | more
    return RunInfo(model, *sizes, task.name, prompts, groups, settings, provenance)


def _twins_trials(
    make: Callable[[int], Any], task: Task, names: list[str]
) -> Iterator[tuple[str, Trial | str]]:
    seed = int(generator(task.settings.seed, "twin").integers(2**31))
    lenses = cache(lambda: Lenses(make(seed), task, untrained=True))
    for done, name in enumerate(names):
        try:
            with _noting_warnings():
                found = _attempt(TRIALS[name][1], lenses)
        except (Refusal, torch.OutOfMemoryError) as reason:  # it cannot be built, or does not fit
            yield from ((left, one_line(reason)) for left in names[done:])
            return
        yield name, found


def _begun(folder: Path) -> Findings | None:
    """What a folder holds, unless its lens or its description is missing or damaged."""
    try:
        Lens.load(folder / "lens.pdsf")
        return Findings.load(folder)
    except DAMAGED:
        return None


def _as_begun(task: Task, folder: Path | None) -> Task:
    """The task with the template's options that its folder began with, which hold the date."""
    if folder is not None:
        with suppress(*DAMAGED):
            if options := Findings.load(folder).info.provenance["chat_options"]:
                return replace(task, settings=replace(task.settings, chat=options))
    return task


def run_task(
    name: str,
    shelf: Shelf,
    task: Task,
    say: Say,
    folder: Path | None = None,
    on_trial: Callable[[Findings, str], None] = lambda findings, trial: None,
) -> Findings:
    """Run a task on the shelf's model, which pages will call `name`.

    The twin goes first, so that each of the model's trials can be judged at once. With a `folder`,
    each result is saved there, and those already there are not run again. If that is all of them,
    the model is never loaded.
    """

    @cache
    def lenses() -> Lenses:
        model = shelf.model()
        say(f"Measuring {name} on {task.name}")
        return Lenses(model, _as_begun(task, folder))

    def note(held: dict[str, Any], place: str, key: str, found: Any) -> None:
        held[key] = found
        if folder is not None:
            keep(folder / place, key, found)

    skipped = set(task.settings.skip)
    trials = [key for key, (experiment, _) in TRIALS.items() if experiment not in skipped]
    twin = {} if folder is None else kept_in(folder / "twin", Trial)
    if LABELLED - skipped:
        scorer()  # fail now, if it cannot be loaded
    if missing := [key for key in trials if key not in twin]:
        make = shelf.twin_maker()
        say(f"Measuring an untrained twin of {name} on {task.name}")
        for key, found in _twins_trials(make, task, missing):
            note(twin, "twin", key, found)
    if (kept := None if folder is None else _begun(folder)) is None:
        kept = Findings(_describe(name, task, lenses), twin=twin)
        if folder is not None:
            lenses().lens.save(folder / "lens.pdsf")
            about = json.dumps(asdict(kept.info), indent=1)
            write_atomically(folder / "about.json", about.encode())
            kept = Findings.load(folder)
    for key in trials:
        if key not in kept.trials:
            note(kept.trials, "trials", key, _attempt(TRIALS[key][1], lenses))
        on_trial(kept, key)
    for key, experiment in EXPERIMENTS.items():
        if key not in skipped and key not in kept.found:
            note(kept.found, "", key, _attempt(experiment, lenses))
    for warning in kept.warnings:
        say(f"Warning: {warning}")
    return kept
