import sys

import pytest
import timm

from frame_kernels.cli import main
from tests.cli.support import NAME


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])


@pytest.fixture(scope="module")
def model():
    return timm.create_model(NAME, num_classes=7, zero_init_last=False)


@pytest.fixture
def run(capsys):
    def run(model, *arguments):
        capsys.readouterr()
        main(["report", model, "--device", "cpu", *arguments])
        return capsys.readouterr().out

    return run
