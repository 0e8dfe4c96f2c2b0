"""The baselines compute what they claim, and the GPU script runs from end to end."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from bench.common import baselines, measure
from bench.gpu.__main__ import run, stages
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


def test_gpu_script_rehearsal(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "--output", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    logs = "\n".join(path.read_text()[-2000:] for path in tmp_path.glob("*.log"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    report = (tmp_path / "report.md").read_text()
    assert report.count("| passed |") == len(stages(tmp_path, rehearse=True))
    for heading in ("Ours", "Ratios", "All times", "Memory", "Step", "Models", "Sweep"):
        assert f"## {heading}" in report
    assert "Best compiled or graphed" in report
    assert (tmp_path / "gpu.png").stat().st_size > 0
