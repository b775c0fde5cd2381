"""Studies: resuming, sharing out, failing in part, and never mixing up results."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens import cli
from pdsf_lens.claims import lenses as report_lenses
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.of_scale import judge_widths
from pdsf_lens.models import locating
from pdsf_lens.study import processes


def only(*kept):
    return ["--skip", ",".join(name for name in EXPERIMENTS if name not in kept)]


QUICK = ["--prompts", "narrative", "--depth-layers", "1", *only("shell")]
OPTIONS = [
    *["--prompts", "narrative", "--tokens", "6", "--behaviour-prompts", "12"],
    *["--seeds", "1", "--depth-layers", "1"],
    *only("dimension", "generation", "temporal"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    llama = tiny.save_folder(root / "<i>llama", chat=True)
    return [str(llama), str(tiny.save_folder(root / "gpt2", "gpt2", hidden_size=64, seed=2))]


@pytest.fixture(scope="module")
def whole(models, tmp_path_factory):
    """A study by one process that nothing disturbed."""
    folder = tmp_path_factory.mktemp("whole")
    assert study(folder, *models, *OPTIONS) == 0
    return folder


@pytest.fixture
def loads(monkeypatch):
    """The options of each load, with how many earlier models were still in memory at the time."""
    seen, alive, load = [], weakref.WeakSet(), locating.load

    def counted(location, **options):
        seen.append(options | {"alive": len(alive)})
        alive.add(model := load(location, dtype=options["dtype"]))
        return model

    monkeypatch.setattr(locating, "load", counted)
    return seen


def study(folder, *args):
    return cli.main(["study", *map(str, args), "-o", str(folder)])


def start(folder, *args, launcher=()):
    command = [sys.executable, *launcher, "-m", "pdsf_lens", "study", *args, "-o", str(folder)]
    quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | quiet, **output)


def results(folder):
    return {path.relative_to(folder): path for path in folder.glob("runs/*/*/**/[!.]*.*")}


def stamps(folder):
    return {
        name: (path.stat().st_mtime_ns, path.read_bytes()) for name, path in results(folder).items()
    }


def assert_same(a, b):
    assert results(a).keys() == results(b).keys()
    close = {"rtol": 1e-3, "atol": 1e-5}
    for run in a.glob("runs/*/*"):
        ours, theirs = Findings.load(run), Findings.load(b / run.relative_to(a))
        for name in ours.found:
            pd.testing.assert_frame_equal(ours[name].frame, theirs[name].frame, **close)
    pd.testing.assert_frame_equal(*(pd.read_csv(f / "claims.csv") for f in (a, b)), **close)


def test_the_page_compares_the_models_and_links_their_reports(whole, models):
    content, claims = (whole / "index.html").read_text("utf-8"), pd.read_csv(whole / "claims.csv")
    assert claims.groupby("model", sort=False)["d_model"].first().to_dict() == dict(
        zip(models, (96, 64), strict=True)
    )
    assert claims.query("claim == 'Narrow D and S'")["control_value"].notna().all()
    assert "A trend needs 3 model widths" in content
    assert content.count("data-figure=") == 1 + claims.dropna(subset="value")["claim"].nunique()
    assert "&lt;i&gt;llama" in content
    assert "<i>llama" not in content
    reports = [path.as_posix() for path in results(whole) if path.name == "report.html"]
    assert [f'href="{path}"' in content for path in reports] == [True, True]
    for report in (whole / path for path in reports):
        back = re.search(r'href="([^"]*)">← The whole study', report.read_text("utf-8"))[1]
        assert (report.parent / back).resolve() == (whole / "index.html").resolve()
    for path, place in re.findall(r'href="(runs/[^"]*)#([^"]*)"', content):
        assert f'id="{place}"' in (whole / path).read_text("utf-8")
    assert re.search("Not run on these prompts:</b> Thin shell; .*Static scaffold", content)
    for saved in whole.glob("runs/*/*/lens.pdsf"):
        assert len(pdsf.Lens.load(saved).layers) == tiny.LAYERS


def test_a_finished_study_loads_no_model(whole, models, loads):
    before = stamps(whole)
    assert study(whole, *models, *OPTIONS) == 0
    assert loads == []
    assert stamps(whole) == before


def test_a_killed_study_resumes_to_the_same_result(whole, models, tmp_path):
    with start(tmp_path, *models, *OPTIONS) as process:
        while not list(tmp_path.glob("runs/*/*/generation.pdsf")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.005)
        process.kill()
    kept = stamps(tmp_path)
    assert process.returncode == -signal.SIGKILL
    assert len(kept) < len(results(whole))
    assert study(tmp_path, *models, *OPTIONS) == 0
    assert kept.items() <= stamps(tmp_path).items()
    assert_same(whole, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "temporal.pdsf",
        "lens.pdsf",
        "about.json",
        "report.html",
        "trials/timing.pdsf",
        "twin/timing.pdsf",
    ],
)
def test_a_damaged_file_is_made_again(whole, models, tmp_path, loads, name):
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    damaged = next(tmp_path.glob(f"runs/*/*/{name}"))
    size = damaged.stat().st_size
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert study(tmp_path, *models, *OPTIONS) == 0
    assert len(loads) == (name != "report.html")
    assert damaged.stat().st_size == pytest.approx(size, rel=0.01)
    assert_same(whole, tmp_path)


def test_two_processes_give_the_same_study_as_one_despite_a_missing_model(whole, models, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    with start(tmp_path, "./no-model", *models, *OPTIONS, launcher=torchrun) as process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            process.terminate()
    assert process.returncode == 1
    assert output.count("Measuring") == 4, output
    assert output.count("Wrote") == output.count("pdsf-lens: Cannot load ./no-model") == 1
    assert_same(whole, tmp_path)


def test_each_process_loads_on_its_own_gpu(models, tmp_path, loads, monkeypatch):
    member, current = processes.Processes(), []
    member.size = 8
    with monkeypatch.context() as patch:
        patch.setenv("LOCAL_RANK", "3")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "set_device", current.append)
        assert (member.own_gpu(), current) == ("cuda:3", [3])
    monkeypatch.setattr(processes.Processes, "own_gpu", lambda self: "cuda:3")
    study(tmp_path / "alone", models[0], *QUICK)
    study(tmp_path / "spread", models[0], *QUICK, "--device-map", "auto")
    placed = [(options.get("device"), options.get("device_map")) for options in loads]
    assert placed == [("cuda:3", None)] * 2 + [(None, "auto")] * 2


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="disk offload needs TransformerLens 4")
def test_a_model_partly_on_disk_gives_the_same_study(whole, models, tmp_path):
    kept = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    blocks = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(tiny.LAYERS)}
    placement = ["--device-map", json.dumps(dict.fromkeys(kept, "cpu") | blocks)]
    assert study(tmp_path, models[0], *OPTIONS, *placement, "--offload-folder", tmp_path / "w") == 0
    (saved,) = tmp_path.glob("runs/*/*/generation.pdsf")
    assert (
        pdsf.Result.load(saved).tokens
        == pdsf.Result.load(whole / saved.relative_to(tmp_path)).tokens
    )


@pytest.mark.ties
def test_one_model_or_twin_is_held_at_a_time(models, tmp_path, loads, monkeypatch):
    held, alive, fit = [], weakref.WeakSet(), report_lenses.fit

    def counted(model, *args, **options):
        alive.add(model)
        held.append(len(alive))
        return fit(model, *args, **options)

    monkeypatch.setattr(report_lenses, "fit", counted)
    sets = ["--prompts", "narrative", "--prompts", "factual", "--behaviour", "narrative"]
    assert study(tmp_path, *models, *sets, *only("generation"), "--tokens", "2") == 0
    assert {options["alive"] for options in loads} == {0}
    assert held == [1] * 6  # each model on both sets, and its twin on one
    edited = [path.parent.name.split("-")[0] for path in tmp_path.glob("runs/*/*/generation.pdsf")]
    assert edited == ["narrative", "narrative"]


def test_a_model_that_fails_midway_does_not_stop_the_next(models, tmp_path, monkeypatch, capsys):
    def shell(lenses):
        if lenses.lens.residuals.states.shape[-1] == tiny.WIDTH:
            raise torch.OutOfMemoryError("out of\nmemory")
        return lenses.lens.shell()

    with monkeypatch.context() as patch:
        patch.setitem(EXPERIMENTS, "shell", shell)
        assert study(tmp_path, *models, *QUICK) == 1
    assert "llama failed on narrative: out of memory" in capsys.readouterr().err
    assert "llama failed on narrative" in (tmp_path / "index.html").read_text("utf-8")
    assert set(pd.read_csv(tmp_path / "claims.csv")["model"]) == {models[1]}
    assert study(tmp_path, *models, *QUICK) == 0
    assert set(pd.read_csv(tmp_path / "claims.csv")["model"]) == set(models)


def test_a_study_in_which_everything_fails_leaves_the_earlier_page(whole):
    before = (whole / "index.html").read_bytes()
    assert study(whole, "./no-model", *OPTIONS) == 1
    assert (whole / "index.html").read_bytes() == before


def test_any_change_gets_new_results_and_keeps_the_old(tmp_path, loads, monkeypatch):
    model, file, folder = (
        tiny.save_folder(tmp_path / "model"),
        tmp_path / "mine.txt",
        tmp_path / "s",
    )
    texts, usual = pdsf.prompts.narrative().texts, ["--prompts", file, *only("shell")]

    def assert_fresh(*args):
        before, count = stamps(folder), len(loads)
        assert study(folder, *args, *usual) == 0
        assert len(loads) > count
        assert before.items() < stamps(folder).items()

    file.write_text("\n".join(texts[:20]), "utf-8")
    assert_fresh(model)
    assert_fresh(model, "--seed", "1")
    assert_fresh(model, "--dtype", "bfloat16")
    file.write_text("\n".join(texts[1:21]), "utf-8")
    assert_fresh(model)
    old = (model / "model.safetensors").stat()
    tiny.save_folder(model, seed=1)
    os.utime(model / "model.safetensors", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert_fresh(model)
    counted = locating.load
    monkeypatch.setattr(locating, "load", lambda name, **options: counted(model, **options))
    for commit in ("aaa", "bbb"):
        found = str(Path(commit, "config.json"))
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, f=found, **k: f)
        assert_fresh("someone/model")
        assert loads[-1]["revision"] == commit


@pytest.mark.parametrize(
    ("sizes", "power", "null_power", "verdict"),
    [
        ((256, 512, 1024), 0, 1, "holds"),
        ((256, 512, 1024), 0, 0, "seen only"),
        ((256, 512, 1024), 1, 1, "not seen"),
        ((256, 512, 512), 0, 1, "not tested"),
        ((256, 320, 384), 0, 1, "not tested"),
    ],
)
def test_widths_hold_only_if_flat_where_their_control_grows(sizes, power, null_power, verdict):
    rows = [(str(i), d, bin, 4.0 * d**power) for i, d in enumerate(sizes) for bin in "DS"]
    frame = pd.DataFrame(rows, columns=["model", "d_model", "bin", "value"])
    frame[["null", "no anchor", "twin"]] = frame[["d_model"] * 3].to_numpy(float) ** null_power
    assert judge_widths(frame).verdict == verdict


def test_a_fault_is_never_kept_as_a_reason_not_to_test(models, tmp_path, monkeypatch, capsys):
    def faulty(lenses):
        (_,) = lenses.lens.layers

    with monkeypatch.context() as patch:
        patch.setitem(EXPERIMENTS, "shell", faulty)
        assert study(tmp_path, models[0], *QUICK) == 1
        assert cli.main(["report", models[0], *QUICK, "-o", str(tmp_path / "page.html")]) == 1
    out, err = capsys.readouterr()
    assert "not tested" not in out
    assert "ValueError: too many values to unpack" in err
    assert study(tmp_path, models[0], *QUICK) == 0
    assert pd.read_csv(tmp_path / "claims.csv")["value"].notna().tolist() == [True, True]


def test_our_warnings_reach_the_console_and_the_pages_also_on_resuming(models, tmp_path, capsys):
    (few := tmp_path / "few.txt").write_text("one\ntwo\nthree\nfour", "utf-8")
    for _ in range(2):
        assert study(tmp_path, models[0], "--prompts", few, *only("generation")) == 0
        assert capsys.readouterr().err.count("Warning: Left out S, F-topK") == 1
    for page in (tmp_path / "index.html", *tmp_path.glob("runs/*/*/report.html")):
        assert "Left out S, F-topK" in page.read_text("utf-8")
