import errno
import os
import signal
import subprocess
import sys
from dataclasses import fields

import pandas as pd
import pytest
import safetensors.torch
import tiny
import torch
from examples import every_result

import pdsf_lens as pdsf
from pdsf_lens import storage

STEPS = {"max_new_tokens": 6}


def test_every_result_comes_back_whole(lens, tmp_path):
    for name, result in every_result(lens).items():
        loaded = pdsf.Result.load(result.save(tmp_path / name))
        assert type(loaded) is type(result)
        assert loaded.provenance["model"] == "tiny-llama"
        for field in fields(result):
            a, b = getattr(loaded, field.name), getattr(result, field.name)
            if isinstance(a, pd.DataFrame):
                pd.testing.assert_frame_equal(a, b, check_exact=True)
            elif field.name in ("kl", "parts", "before", "after"):
                torch.testing.assert_close(a, b, atol=0, rtol=0, equal_nan=True)
            else:
                assert a == b, (name, field.name)
        assert loaded._repr_html_() == result._repr_html_()


@pytest.mark.parametrize("options", [{}, {"method": "paper", "anchor": "random", "layers": [1, 2]}])
def test_a_saved_lens_measures_with_no_model_and_generates_with_its_own(
    model, prompts, options, tmp_path
):
    lens = pdsf.fit(model, prompts, ranks={"D": 5}, prepend_bos=False, **options)
    lens.fit_dynamic(prompts[:6], layers=1, **STEPS)
    path = lens.save(tmp_path / "new folder" / "lens.pdsf")
    alone, joined = pdsf.Lens.load(path), pdsf.Lens.load(path, tiny.bridge("llama"))
    pd.testing.assert_frame_equal(alone.discrimination().frame, lens.discrimination().frame)
    assert alone.provenance == lens.provenance
    assert alone.provenance["F-dynamic"] == {1: {"prompts": 6, "max_new_tokens": 6}}
    assert torch.equal(alone.basis("F-dynamic", 1), lens.basis("F-dynamic", 1).cpu())
    assert (
        joined.generate(prompts[:3], **STEPS).tokens == lens.generate(prompts[:3], **STEPS).tokens
    )
    assert pdsf.Residuals.load(lens.residuals.save(path)).prompts == prompts


def test_a_lens_refuses_another_model_and_even_a_fine_tuned_one(lens, tmp_path):
    path, tuned = lens.save(tmp_path / "lens"), tiny.bridge("llama")
    with torch.no_grad():
        tuned.blocks[2].mlp.out.weight *= 1.05
    others = {
        "layers and width": tiny.bridge(num_hidden_layers=3),
        "unembedding differs": tiny.bridge(seed=1),
        "activations differ": tuned,
    }
    for reason, other in others.items():
        with pytest.raises(ValueError, match=f"is another model: .*{reason}"):
            pdsf.Lens.load(path, other)


def test_a_lens_on_low_layers_refuses_a_model_that_differs_above_them(model, prompts, tmp_path):
    path, other = pdsf.fit(model, prompts, layers=0).save(tmp_path / "lens"), tiny.bridge("llama")
    with torch.no_grad():
        other.blocks[3].mlp.out.weight *= 1.05
    with pytest.raises(ValueError, match="its activations differ"):
        pdsf.Lens.load(path, other)


def test_damaged_foreign_and_newer_files_are_refused(lens, tmp_path, monkeypatch):
    whole = lens.save(tmp_path / "lens").read_bytes()
    for content in (b"", b"plain text", whole[:100], whole[:-1]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a pdsf_lens file"):
            pdsf.Lens.load(tmp_path / "bad")
    with pytest.raises(ValueError, match=r"holds a Lens. Open it with pdsf_lens\.Lens\.load"):
        pdsf.Result.load(tmp_path / "lens")
    with pytest.raises(ValueError, match="did not save it"):
        pdsf.Lens.load(tiny.save_folder(tmp_path / "model") / "model.safetensors")
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT", storage.FORMAT + 1)
        lens.save(tmp_path / "newer")
    with pytest.raises(ValueError, match="Upgrade pdsf_lens"):
        pdsf.Lens.load(tmp_path / "newer")


def test_a_full_disk_leaves_the_earlier_file_whole(lens, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = lens.save(tmp_path / "lens").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*lens"):
        lens.with_anchor("none").save(tmp_path / "lens")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("lens", before)]


def test_a_lens_from_states_and_tokens_refuses_a_model_of_another_depth(lens, tmp_path):
    states, tokens = lens.residuals.states, lens.residuals.tokens
    path = pdsf.fit(lens.model, pdsf.Residuals(states[:2], tokens)).save(tmp_path / "lens")
    assert pdsf.Lens.load(path, lens.model).layers == (0, 1)
    with pytest.raises(pdsf.Refusal, match="its layers and width"):
        pdsf.Lens.load(path, tiny.bridge(num_hidden_layers=6))
    with pytest.raises(pdsf.Refusal, match="its unembedding differs"):
        pdsf.Lens.load(path, tiny.bridge(seed=1))


def test_some_layers_of_captured_residuals_still_know_the_top_block(lens, tmp_path):
    path, other = pdsf.fit(lens.residuals, layers=0).save(tmp_path / "lens"), tiny.bridge()
    assert pdsf.Lens.load(path, other).layers == (0,)
    other.blocks[3].mlp.out.weight.data *= 1.05
    with pytest.raises(pdsf.Refusal, match="its activations differ"):
        pdsf.Lens.load(path, other)


def test_a_tilde_means_the_home_folder(lens, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert lens.save("~/lens") == tmp_path / "home" / "lens"
    assert pdsf.Lens.load("~/lens").ranks.equals(lens.ranks)
    assert lens.energy(0).to_csv("~/energy.csv").parent == tmp_path / "home"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_file_with_any_stretch_zeroed_is_refused(lens, tmp_path):
    whole = lens.save(tmp_path / "lens").read_bytes()
    for start in range(0, len(whole), 4096):
        damaged = (whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)]
        (tmp_path / "bad").write_bytes(damaged)
        if damaged != whole:
            with pytest.raises(pdsf.Refusal, match="truncated, damaged"):
                pdsf.Lens.load(tmp_path / "bad")


def test_the_checksum_is_a_tensor_that_a_file_may_lack(lens, tmp_path):
    tensors = safetensors.torch.load_file(lens.save(tmp_path / "lens"))
    del tensors["checksum"]
    safetensors.torch.save_file(
        tensors, tmp_path / "old", {"pdsf_lens_format": "1", "kind": "Lens"}
    )
    assert torch.equal(pdsf.Lens.load(tmp_path / "old").basis("D", 1), lens.basis("D", 1).cpu())


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    code = "import os, sys; from pdsf_lens import storage; "
    code += (
        "os.fsync = lambda _: os.kill(os.getpid(), 9); storage.write_atomically(sys.argv[1], b'1')"
    )
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "a[1]"])
    assert killed.returncode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    storage.write_atomically(tmp_path / "a[1]", b"2")
    assert [path.name for path in tmp_path.iterdir()] == ["a[1]"]


def test_of_two_saves_at_once_one_wins_whole(tmp_path, monkeypatch):
    def overtaken(descriptor):
        monkeypatch.undo()
        storage.write_atomically(tmp_path / "file", b"second")

    monkeypatch.setattr(os, "fsync", overtaken)
    storage.write_atomically(tmp_path / "file", b"first")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"second")]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(lens, tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    lens.save(link)
    assert link.is_symlink()
    assert (real.stat().st_mode & 0o777, pdsf.Lens.load(real).layers) == (0o600, lens.layers)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a folder or a device"):
        lens.save(tmp_path / "pipe")
