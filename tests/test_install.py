"""The package as users get it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(source, tmp_path):
    pip, site = (sys.executable, "-m", "pip", "-q"), tmp_path / "site"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This is not a git checkout")
    run(*pip, "install", "--no-deps", "--target", site, package)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = run(sys.executable, "-c", "import pdsf_lens; print(pdsf_lens.__file__)", **outside)
    assert Path(found.strip()).parent == site / "pdsf_lens"
    assert (site / "pdsf_lens" / "py.typed").exists()
    run(site / "bin" / "pdsf-lens", "report", tiny.save_folder(tmp_path / "model"), **outside)
    assert "Discrimination" in (tmp_path / "pdsf-report.html").read_text(encoding="utf-8")
