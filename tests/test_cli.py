"""The command's options, and the one line that it gives for each thing that can go wrong."""

import errno
import json
import logging
import os
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import tiny
from huggingface_hub import errors as hub

import pdsf_lens as pdsf
from pdsf_lens import cli
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.models import locating

EARLIER = "an earlier report"


def only(*kept):
    return ["--skip", ",".join(name for name in EXPERIMENTS if name not in kept)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny.save_folder(tmp_path_factory.mktemp("model"), chat=True))


@pytest.fixture(autouse=True)
def _beside_an_earlier_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    Path("pdsf-report.html").write_text(EARLIER)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, keep the earlier report and say one line, which it returns."""

    def run(*args):
        capsys.readouterr()
        try:
            status = cli.main(args)
        except SystemExit as stop:
            status = stop.code
        lines = capsys.readouterr().err.splitlines()
        (line,) = [line for line in lines if not line.startswith("Measuring")]
        assert status in (1, 2)
        assert line.startswith("pdsf-lens")
        assert Path("pdsf-report.html").read_text() == EARLIER
        assert not list(Path().rglob("*.partial"))
        return line

    return run


@pytest.fixture
def calls(monkeypatch):
    """What `report` would measure, with no model loaded and nothing run."""
    seen = {}

    def measure(name, shelf, task, say, on_trial):
        seen.update(model=name, task=task)
        shelf.model()

    def load(location, **options):
        seen.update(options=options)
        raise KeyboardInterrupt

    monkeypatch.setattr(cli, "run_task", measure)
    monkeypatch.setattr(locating, "load", load)
    return seen


def fail_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def hub_error(kind):
    return kind.__new__(kind, "many\nlines")  # its constructor wants a server's response


def test_a_report_prints_a_summary_and_none_of_the_libraries_noise(folder, capsys, monkeypatch):
    def noisy(lenses):
        print("noise")
        warnings.warn("noise", stacklevel=1)
        logging.getLogger("library").error("noise")
        return lenses.lens.shell()

    monkeypatch.setitem(EXPERIMENTS, "shell", noisy)
    capsys.readouterr()
    assert cli.main(["report", folder, *only("shell")]) == 0
    out, err = capsys.readouterr()
    assert "Thin shell" in out
    assert out.splitlines()[-1].startswith("Wrote pdsf-report.html")
    assert "noise" not in out
    assert err.splitlines() == [
        f"Measuring {who}{folder} on narrative" for who in ("an untrained twin of ", "")
    ]
    assert "Thin shell" in Path("pdsf-report.html").read_text(encoding="utf-8")
    assert logging.getLogger("library").isEnabledFor(logging.ERROR)


def test_with_no_arguments_it_takes_a_small_chat_model_at_one_commit(calls, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: "abc123/config.json")
    cli.main(["report"])
    assert calls["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert calls["task"].prompts == pdsf.prompts.narrative()
    assert calls["options"] == {"dtype": "float32", "revision": "abc123"}


def test_options_reach_the_experiments_and_the_loader(folder, calls):
    options = "--method paper --layer -2 --seed 7 --tokens 5 --dtype bfloat16 --prompts diverse"
    placement = {"model": 0, "lm_head": "cpu"}
    cli.main(["report", folder, *options.split(), "--device-map", json.dumps(placement)])
    settings = calls["task"].settings
    assert (settings.method, settings.layer, settings.seed, settings.tokens) == ("paper", -2, 7, 5)
    assert calls["task"].prompts == pdsf.prompts.diverse()
    assert calls["options"] == {"dtype": "bfloat16", "device_map": placement}


@pytest.mark.parametrize(("given", "kind"), [("1", int), ("1.0", float)])
def test_a_layer_with_a_point_is_a_depth(folder, calls, given, kind):
    cli.main(["report", folder, "--layer", given])
    assert type(calls["task"].settings.layer) is kind


def test_reader_options_choose_the_columns(folder, calls):
    Path("mine.dat").write_text("x|007|0\ny|NA|1\n")
    options = "--format csv --delimiter | --header none --text 2 --group 1 --factors 3"
    cli.main(["report", folder, "--prompts", "mine.dat", *options.split()])
    assert calls["task"].prompts == pdsf.PromptSet(["007", "NA"], ["x", "y"], {"3": [0, 1]}, "mine")


def test_a_readers_advice_names_a_flag_that_works(folder, refusal, calls):
    Path("mine.csv").write_text("prompt,group\none,a\ntwo,\n")
    assert "--no-group" in refusal("report", folder, "--prompts", "mine.csv")
    cli.main(["report", folder, "--prompts", "mine.csv", "--no-group"])
    assert calls["task"].prompts.texts == ("one", "two")


@pytest.mark.parametrize("command", ["report", "study"])
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("absent.csv", None, "There is no file absent.csv"),
        ("empty.txt", b"", "empty.txt"),
        ("broken.json", b'["one", ', "broken.json"),
        ("wide.txt", "hello".encode("utf-16-le"), "UTF-8"),
        ("mine.dat", b"one\n", "set --format to"),
    ],
)
def test_a_bad_prompt_file_is_refused_before_the_model(refusal, command, name, content, advice):
    if content is not None:
        Path(name).write_bytes(content)
    assert advice in refusal(command, "./no-model", "--prompts", name)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--tokens 0", "a whole number from 1"),
        ("--layer 1.5", "a depth"),
        ("--seed -1", "a whole number from 0"),
        ("--skip nothing", "among anchor-share"),
        ("--behaviour factual", "takes narrative or none"),
        ("--device cpu --device-map auto", "not both"),
        ("--replicate . --tokens 8", "Leave out --tokens"),
        ("--replicate .", "lacks SpecA_prompts_v4_full_factorial.json"),
        ("--output .", "is a folder"),
    ],
)
def test_a_bad_option_is_refused_before_the_model(refusal, options, advice):
    assert advice in refusal("report", "./no-model", *options.split())


def test_two_sets_of_one_name_are_refused(refusal):
    Path("narrative.txt").write_text("one\ntwo\nthree\n")
    sets = ["--prompts", "narrative", "--prompts", "narrative.txt"]
    assert "both called narrative" in refusal("study", "./no-model", *sets)


def test_a_layer_that_the_model_lacks_is_refused(folder, refusal):
    assert "Give a block from 0 to 3" in refusal("report", folder, "--layer", "9")


def test_too_few_prompts_are_refused(folder, refusal):
    Path("two.txt").write_text("one\ntwo\n")
    assert "at least 3 different prompts" in refusal("report", folder, "--prompts", "two.txt")


@pytest.mark.parametrize("command", ["report", "study"])
@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (hub.RepositoryNotFoundError, "nor a model on the Hub"),
        (hub.GatedRepoError, "it is gated"),
        (hub.RevisionNotFoundError, "no such revision"),
    ],
)
def test_the_hubs_refusals_are_explained(refusal, monkeypatch, command, kind, advice):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_with(hub_error(kind)))
    line = refusal(command, "someone/model")
    assert "someone/model" in line
    assert advice in line


def test_no_network_is_explained(refusal):
    assert "the Hub cannot be reached" in refusal("report", "someone/model")


def test_a_missing_folder_is_explained(refusal):
    assert "nor a folder with a config.json" in refusal("report", "./no-model")


def test_truncated_weights_are_explained(refusal):
    weights = tiny.save_folder(Path("cut")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    assert "Cannot load cut" in refusal("report", "cut")


def test_a_disk_that_fills_during_a_download_is_explained(folder, refusal, monkeypatch):
    wrapped = OSError("Can't load the model.\nIf you were trying to ...")
    wrapped.__cause__ = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(locating, "load", fail_with(wrapped))
    assert "the disk is full" in refusal("report", folder)


@pytest.mark.parametrize("command", ["report", "study"])
def test_a_full_disk_leaves_the_earlier_report(folder, refusal, monkeypatch, command):
    monkeypatch.setattr(os, "fsync", fail_with(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    assert "No space left on device" in refusal(command, folder, *only("shell"))


@pytest.mark.parametrize("command", ["report", "study"])
def test_an_unwritable_folder_is_refused_before_the_model(refusal, monkeypatch, command):
    assert "Not a directory" in refusal(command, "./no-model", "-o", "pdsf-report.html/below/out")
    denied = PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    monkeypatch.setattr(cli.tempfile, "TemporaryFile", fail_with(denied))  # root may write anywhere
    assert "Permission denied" in refusal(command, "./no-model", "-o", "locked/out")


@pytest.mark.parametrize("command", ["report", "study"])
def test_ctrl_c_exits_quietly(folder, capsys, monkeypatch, command):
    monkeypatch.setattr(locating, "load", fail_with(KeyboardInterrupt()))
    capsys.readouterr()
    assert cli.main([command, folder]) == 130
    assert capsys.readouterr() == ("", "")
    assert Path("pdsf-report.html").read_text() == EARLIER


def test_an_unexpected_error_has_its_traceback_only_with_debug(folder, refusal, monkeypatch):
    monkeypatch.setattr(cli, "run_task", fail_with(RuntimeError("out of\nmemory")))
    assert "RuntimeError: out of memory (--debug" in refusal("report", folder)
    with pytest.raises(RuntimeError):
        cli.main(["report", folder, "--debug"])


def test_verdicts_are_printed_as_they_come(folder, capsys, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS, "shell", fail_with(KeyboardInterrupt()))
    assert cli.main(["report", folder, *only("shell"), "--seed", "3", "--seeds", "2"]) == 130
    assert "Thin shell" in capsys.readouterr().out


def test_a_scorer_that_cannot_be_loaded_stops_the_run_before_the_model(
    folder, refusal, monkeypatch
):
    monkeypatch.setenv("PDSF_LENS_SCORER", "someone/scorer")
    monkeypatch.setattr(locating, "load", fail_with(AssertionError()))
    assert "set PDSF_LENS_SCORER to a folder" in refusal("report", folder)
