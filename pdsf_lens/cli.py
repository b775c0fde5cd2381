"""The `pdsf-lens` command."""

import argparse
import io
import json
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from pdsf_lens import prompts
from pdsf_lens.claims import replication
from pdsf_lens.claims.experiments import BEHAVIOUR, EXPERIMENTS
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.lenses import ReportOptions, Task
from pdsf_lens.claims.running import Say, Shelf, run_task
from pdsf_lens.errors import Refusal
from pdsf_lens.models.fast.choice import fast_paths
from pdsf_lens.models.loading import hub_access
from pdsf_lens.models.locating import locate, one_line
from pdsf_lens.prompts import PromptSet
from pdsf_lens.report import page
from pdsf_lens.storage import write_atomically
from pdsf_lens.study.overview import compare, errors_of
from pdsf_lens.study.processes import Processes
from pdsf_lens.study.runner import run_all

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED = {"factual": prompts.factual, "narrative": prompts.narrative, "diverse": prompts.diverse}
READER = ("text", "group", "factors", "format", "header", "delimiter", "sheet")
SETTINGS = ("method", "layer", "seed", "seeds", "tokens", "behaviour_prompts", "depth_layers")
CHAT = ("chat", "system")
LOADING = ("dtype", "device", "device_map", "offload_folder", "quantization_config", "adapter")
ACCESS = ("token", "local_files_only", "trust_remote_code")
FIXED_BY_PAPER = (
    "prompts",
    "behaviour",
    "method",
    "layer",
    "tokens",
    "behaviour_prompts",
    *READER,
    *CHAT,
    "drop_last_reply",
)
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _typed(parse: Callable[[str], Any], valid: Callable[[Any], bool], wanted: str) -> Any:
    """An argument type that says what it wanted."""

    def convert(text: str) -> Any:
        try:
            if valid(value := parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


_count = _typed(int, lambda n: n >= 1, "a whole number from 1")
_seed = _typed(int, lambda n: 0 <= n < 2**31, "a whole number from 0 to 2**31 - 1")
_layer = _typed(
    lambda text: float(text) if "." in text else int(text),
    lambda layer: isinstance(layer, int) or 0 < layer <= 1,
    "a block, such as 8 or -2, or a depth above 0 and up to 1.0",
)
_header = _typed(
    lambda text: None if text.lower() == "none" else int(text),
    lambda row: row is None or row >= 1,
    "a row number from 1, or none",
)
_skip = _typed(_names, lambda names: {*names} <= {*EXPERIMENTS}, f"among {', '.join(EXPERIMENTS)}")
_options = _typed(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_name_or_json = _typed(
    lambda text: json.loads(text) if text.startswith("{") else text, bool, "a name or a JSON object"
)


def _add_prompt_options(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument_group("prompts").add_argument
    names = ", ".join(BUNDLED)
    add(
        "--prompts",
        action="append",
        metavar="FILE",
        help=f"a prompt file, or one of {names}; repeat it for several (default: {default})",
    )
    add("--replicate", metavar="FOLDER", help="run the paper's three files under its settings")
    add("--text", metavar="COLUMN", help="the column of prompts")
    add("--group", metavar="COLUMN", help="the column of groups")
    add("--no-group", dest="group", action="store_false", help="read no groups")
    add("--factors", type=_names, metavar="A,B", help="the columns of 0/1 factors")
    add("--format", help="text, csv, tsv, xlsx, json, jsonl or parquet (default: by its ending)")
    add("--header", type=_header, metavar="ROW", help="the header's row from 1, or none")
    add("--delimiter", type=lambda text: text.replace(r"\t", "\t"), help="of a CSV or TSV file")
    add("--sheet", help="the sheet of a workbook")
    add("--chat", type=_options, metavar="JSON", help="options for the chat template")
    add("--no-chat", dest="chat", action="store_false", help="do not apply the chat template")
    add("--system", metavar="TEXT", help="a system prompt for prompts that have none")
    add("--drop-last-reply", action="store_true", help="measure before a conversation's last reply")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument_group("experiments").add_argument, ReportOptions()
    add("--method", choices=["exact", "paper"], help=f"(default: {usual.method})")
    add("--layer", type=_layer, help=f"the block or depth to edit (default: {usual.layer})")
    add("--seed", type=_seed, help=f"the first seed (default: {usual.seed})")
    for name, meaning in {
        "seeds": "seeds for each verdict",
        "tokens": "tokens to generate",
        "behaviour_prompts": "prompts with whole outputs, from all over the set",
        "depth_layers": "layers in the depth map and the verdicts on geometry",
    }.items():
        add(_flag(name), type=_count, metavar="N", help=f"{meaning} (default: {vars(usual)[name]})")
    add(
        "--behaviour",
        type=_names,
        metavar="SET,SET",
        help="the sets on which to run edits, by name, or none (default: all)",
    )
    add("--skip", type=_skip, metavar="A,B", help=f"leave out some of {', '.join(EXPERIMENTS)}")
    add = parser.add_argument_group("loading").add_argument
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, default=dtypes[0], help="(default: %(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: CUDA if there is one)")
    add("--device-map", type=_name_or_json, metavar="MAP", help="auto, or a map as JSON")
    add("--offload-folder", metavar="FOLDER", help="for weights that the map sends to disk")
    add("--quantization-config", type=_name_or_json, metavar="HOW", help="4bit, or options as JSON")
    add("--adapter", metavar="ADAPTER", help="a PEFT adapter to put on the model")
    add("--token", help="a Hub token; the variable HF_TOKEN keeps it out of the shell's history")
    add("--local-files-only", action="store_true", help="use the cache, and never the network")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--plain", action="store_true", default=False, help="switch every fast path off")
    parser.add_argument(
        "--debug", action="store_true", default=False, help="show library logs and tracebacks"
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pdsf-lens", description="Test the claims of PDSF beside their controls.")
    parser.add_argument("--version", action="version", version=version("pdsf-lens"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model = "a folder, or NAME or NAME@REVISION on the Hugging Face Hub"

    def command(name: str, job: Any, about: str, sets: list[str], out: str) -> Any:
        sub = commands.add_parser(
            name,
            help=about,
            description=about,
            usage="%(prog)s [MODEL] [options]" if job is _report else "%(prog)s MODEL... [options]",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        sub.set_defaults(job=job, default_prompts=sets)
        where = f"where to write (default: {out})"
        sub.add_argument("-o", "--output", type=Path, default=out, metavar="PATH", help=where)
        _add_prompt_options(sub, ", ".join(sets))
        _add_run_options(sub)
        return sub

    about = "Test each claim on one model, and write one HTML file."
    command("report", _report, about, ["narrative"], "pdsf-report.html").add_argument(
        "model", nargs="?", default=DEFAULT_MODEL, help=f"{model} (default: %(default)s)"
    )
    about = "Run models × prompt sets into a folder. The same command resumes it."
    command("study", _study, about, list(BUNDLED), "pdsf-study").add_argument(
        "models", nargs="+", metavar="MODEL", help=model
    )
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if name in args}


def _read(name: str, options: dict[str, Any]) -> PromptSet:
    if name in BUNDLED:
        return BUNDLED[name]()
    if not Path(name).expanduser().exists():
        raise Refusal(f"There is no file {name}. Give a file, or one of {', '.join(BUNDLED)}.")
    try:
        return PromptSet.read(name, **options)
    except Refusal as error:
        message = str(error).replace("group=False", "--no-group").replace("=None", "=none")
        as_flags = re.sub(rf"(?<= )({'|'.join(READER)})=(?=[\w'\"])", r"--\1 ", message)
        raise Refusal(re.sub(rf"(?<= )({'|'.join(READER)})=", r"--\1", as_flags)) from error


def _tasks(args: argparse.Namespace) -> list[Task]:
    skipped = set(getattr(args, "skip", ()))
    settings = ReportOptions(**_given(args, SETTINGS + CHAT), skip=tuple(sorted(skipped)))
    if "replicate" in args:
        if clash := list(_given(args, FIXED_BY_PAPER)):
            raise Refusal(f"--replicate uses the paper's settings. Leave out {_flag(clash[0])}.")
        tasks, edited = replication.paper_tasks(args.replicate, settings), [replication.EDITED_SET]
    else:
        files = dict.fromkeys(getattr(args, "prompts", args.default_prompts))
        sets = [_read(name, _given(args, READER)) for name in files]
        drop = "drop_last_reply" in args
        tasks = [Task(s.without_last_reply() if drop and s.messages else s, settings) for s in sets]
        edited = getattr(args, "behaviour", [task.name for task in tasks])
    names = [task.name for task in tasks]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Refusal(f"Two prompt sets are both called {repeated[0]}. Rename one file.")
    if unknown := [name for name in edited if name not in (*names, "none")]:
        raise Refusal(f"--behaviour takes {', '.join(names)} or none; got {unknown[0]}.")
    geometry = tuple(sorted(skipped | set(BEHAVIOUR)))
    return [
        task if task.name in edited else Task(task.prompts, replace(task.settings, skip=geometry))
        for task in tasks
    ]


def _loading(args: argparse.Namespace) -> dict[str, Any]:
    if "device" in args and "device_map" in args:
        raise Refusal("Give --device or --device-map, and not both.")
    return _given(args, LOADING + ACCESS)


def _check_writable(folder: Path) -> None:
    """Fail now, and not after the experiments."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error


def _report(args: argparse.Namespace, show: Say, say: Say) -> int:
    tasks, options, output = _tasks(args), _loading(args), args.output.expanduser()
    if output.exists() and not output.is_file():
        raise Refusal(f"{output} is a folder or a device. Give --output the name of a file.")
    _check_writable(output.absolute().parent)
    shelf = Shelf(partial(locate(args.model, options).load, options))

    def announce(findings: Findings, trial: str) -> None:
        show("\n".join(page.summary(findings, trial)))

    runs = [run_task(args.model, shelf, task, say, on_trial=announce) for task in tasks]
    if not (beside := replication.beside_published(runs)).empty:
        show(beside.to_string(index=False))
    write_atomically(output, page.render(runs))
    show(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    return 0


def _study(args: argparse.Namespace, show: Say, say: Say) -> int:
    tasks, options, folder = _tasks(args), _loading(args), args.output.expanduser()
    _check_writable(folder)
    processes = Processes()
    runs = run_all(list(dict.fromkeys(args.models)), tasks, options, folder, processes, say)
    if processes.rank == 0:
        for line in compare(folder, runs):
            show(line)
        for error in errors_of(runs):
            say(f"pdsf-lens: {error}")
    processes.part()
    return int(any(run.error for run in runs))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what other libraries log, warn and print. A terminal keeps its progress bars."""
    with ExitStack() as stack:
        discard = io.StringIO()  # never closed, as a library may keep it for its log
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(discard))
        if not sys.stderr.isatty():
            stack.enter_context(redirect_stderr(discard))
        yield


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"Cannot use {os.fsdecode(error.filename)}: {error.strerror}."
    if isinstance(error, Refusal | OSError):
        return one_line(error)
    return f"{type(error).__name__}: {one_line(error)} (--debug shows where)"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 after an error, and 130 after Ctrl-C."""
    args = _parser().parse_args(argv)
    show, say = (partial(print, file=stream, flush=True) for stream in (sys.stdout, sys.stderr))

    def job() -> int:
        with fast_paths(not args.plain), hub_access(None, "local_files_only" in args):
            return args.job(args, show, say)

    if args.debug:
        return job()
    try:
        with _quiet():
            return job()
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # the last stop before the user, who gets one line
        say(f"pdsf-lens: {_explained(error)}")
        return 1
