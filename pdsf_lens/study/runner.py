"""Running each model on each task, in a folder named after everything that decides the result."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pdsf_lens.claims.lenses import Task
from pdsf_lens.claims.running import Say, Shelf, run_task
from pdsf_lens.models.likelihood import scorer_name
from pdsf_lens.models.locating import ModelError, ModelSource, locate, one_line
from pdsf_lens.report.page import render
from pdsf_lens.storage import write_atomically
from pdsf_lens.study.processes import Processes

PAGE, REPORT = "index.html", "report.html"


@dataclass(frozen=True)
class JobStatus:
    """One model on one prompt set: its folder inside the study's, or why it failed."""

    model: str
    set_name: str
    folder: str = ""
    error: str = ""


class _LazyModel:
    """A model that is found and loaded when first needed. If that fails, it is not tried again."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self.options, self.error = name, options, ""

    @cached_property
    def source(self) -> ModelSource:
        return locate(self.name, self.options)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf(partial(self.source.load, self.options))


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[-60:].strip(".-") or "unnamed"


def _folder(model: _LazyModel, task: Task) -> str:
    """Where the device ran is left out: it changes results by rounding alone."""
    decisive = {
        "model": [model.name, model.fingerprint, model.options["dtype"]],
        "quantization": model.options.get("quantization_config"),
        "prompts": task.prompts.to_dict(),
        "settings": asdict(task.settings),
        "scorer": scorer_name(),
        "version": version("pdsf-lens"),
    }
    key = hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:12]
    return f"runs/{_slug(model.name)}/{_slug(task.name)}-{key}"


def _whole(page: Path) -> bool:
    """Whether a page is there, with its end and with no stretch that a crash has zeroed."""
    content = page.read_bytes() if page.exists() else b""
    return content.rstrip().endswith(b"</html>") and bytes(64) not in content


def _run(model: _LazyModel, task: Task, study: Path, say: Say) -> JobStatus:
    if model.error:
        return JobStatus(model.name, task.name, error=model.error)
    try:
        folder = _folder(model, task)
        findings = run_task(model.name, model.shelf, task, say, study / folder)
        if not _whole(page := study / folder / REPORT):
            write_atomically(page, render([findings], study=f"../../../{PAGE}"))
    except ModelError as error:
        model.error = one_line(error)
        return JobStatus(model.name, task.name, error=model.error)
    except OSError:  # the study's own folder cannot be written, which the next model cannot fix
        raise
    except Exception as error:  # whatever one model does, the others still run
        reason = f"{model.name} failed on {task.name}: {one_line(error)}"
        return JobStatus(model.name, task.name, error=reason)
    return JobStatus(model.name, task.name, folder)


def run_all(
    models: Sequence[str],
    tasks: Sequence[Task],
    options: Mapping[str, Any],
    study: Path,
    processes: Processes,
    say: Say,
) -> list[JobStatus]:
    """Do this process's share, and return every process's runs in order.

    `options` are those of `pdsf_lens.load`.
    """
    if not {"device", "device_map"} & options.keys() and (gpu := processes.own_gpu()):
        options = {**options, "device": gpu}
    jobs = [(name, task) for name in models for task in tasks]
    model, done = _LazyModel(models[0], options), []
    for job in processes.take(len(jobs)):
        name, task = jobs[job]
        if model.name != name:
            model = _LazyModel(name, options)
        done.append([job, asdict(_run(model, task, study, say))])
    return [JobStatus(**run) for _, run in sorted(processes.pool(done))]
