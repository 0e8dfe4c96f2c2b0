"""The baselines compute what they claim, and the GPU script runs from end to end."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench.common import baselines, measure
from bench.gpu.__main__ import main, run, stages
from tests import ROOT
from tests.oracle import error


@pytest.mark.parametrize("name", baselines.GRAMS)
def test_baselines_are_exact_unless_labelled(name):
    layers = [nn.Linear(5, 7), nn.Conv1d(4, 6, 5, stride=2), nn.Conv2d(6, 9, 3, groups=3)]
    layers += [
        nn.Conv2d(4, 5, 1),
        nn.ConvTranspose2d(4, 3, 4, stride=2),
        nn.Conv3d(3, 2, (2, 3, 2)),
    ]
    model = nn.ModuleList(layers).double()
    penalties = measure.penalties(model, ["cpu"])
    ours, theirs = (
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(penalties[key](), [x.weight for x in layers])]
        )
        for key in ("cpu", name)
    )
    assert (error(theirs, ours) < 1e-12) == (name != baselines.INEXACT)


def test_a_stage_that_hangs_or_fails_is_reported(tmp_path):
    log = tmp_path / "log"
    assert run([["-c", "import time; time.sleep(900)"]], 0.1, log, {}) == "timed out"
    assert run([["-c", "raise SystemExit('broken')"]], 500, log, {}) == "failed"
    assert log.read_text() == "broken\n"


def test_an_interrupt_in_the_first_stage_leaves_a_report(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bench.gpu.__main__.run", interrupted)
    monkeypatch.setattr(sys, "argv", ["", "--rehearse", "--output", str(tmp_path)])
    assert main() == 1
    report = (tmp_path / "report.md").read_text()
    assert "rehearsal" in report and report.count("interrupted") == 1
    with pytest.raises(SystemExit):  # its rows would be mixed with the next run's
        main()


def test_gpu_script_rehearsal(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "--output", tmp_path]
    # With no compilers, the build leaves out the modules that the installation has just built.
    cold = os.environ | {"CXX": "no-compiler", "NVCC": "no-nvcc", "FRAME_KERNELS_REQUIRE": ""}
    done = subprocess.run(command, cwd=ROOT, env=cold, capture_output=True, text=True)
    logs = "\n".join(path.read_text()[-2000:] for path in tmp_path.glob("*.log"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    report = (tmp_path / "report.md").read_text()
    assert report.count("| passed |") == len(stages(tmp_path, rehearse=True))
    headings = [line[3:] for line in report.splitlines() if line.startswith("## ")]
    assert headings[:5] == ["Ours", "Constraint", "Tuned", "Ratios", "Step"]
    assert set(headings[5:]) == {"Stages", "All times", "Memory", "Models", "Sweep"}
    assert "| Toy | [1.0, 1.0] | cpu |" in report
    assert "| Toy | [0.25, 0.5] | cpu |" in report
    assert (tmp_path / "lib/frame_kernels/_cuda.missing").exists()
    assert "Best compiled or graphed" in report
    assert (tmp_path / "gpu.png").stat().st_size > 0


@pytest.mark.parametrize("given", ["folder", "zip", "git"])
def test_the_notebook_installs_measures_and_shows(tmp_path, monkeypatch, capsys, given):
    """On a copy whose pip and benchmark are stand-ins."""
    source = copy = tmp_path / "upload/project"
    (copy / "bench").mkdir(parents=True)
    (copy / "pyproject.toml").touch()
    (copy / "pip.py").write_text("import sys; print(*sys.argv[1:])")
    (copy / "bench/__init__.py").touch()
    (copy / "bench/gpu.py").write_text(
        "import sys; open(sys.argv[2] + '/report.md', 'w').write('#')"
    )
    if given == "zip":
        source = shutil.make_archive(tmp_path / "upload", "zip", copy.parent)
    if given == "git":
        for command in ("init -q", "add .", "-c user.name=a -c user.email=a commit -qm a"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        source = copy.as_uri()
    shown, names = [], {}
    display = SimpleNamespace(Image=str, Markdown=str, display=shown.append)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "bench/gpu/notebook.ipynb").read_text())["cells"]
    for cell in cells:
        exec("".join(cell["source"]).replace('SOURCE = ""', f'SOURCE = "{source}"'), names)
    assert (len(cells), shown) == (3, ["#"])
    assert capsys.readouterr().out.startswith("install -q -e .[test]\n")
    assert len(list(tmp_path.glob("gpu-report-*.zip"))) == 1
