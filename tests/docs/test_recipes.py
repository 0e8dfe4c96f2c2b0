"""The recipes and the examples run."""

import re
import runpy

import pytest
import torch
import torch._inductor.config

import frame_kernels as fk
from examples import audio_encoder, certified_classifier
from tests import ROOT, recipes
from tests.bench.test_thesis_commands import write_data
from tests.networks import SCALAR_CODE


@pytest.mark.parametrize("snippet", recipes.LOCAL, ids=range(len(recipes.LOCAL)))
def test_recipe(snippet):
    with torch._inductor.config.patch(SCALAR_CODE):
        recipes.run(snippet)


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
@pytest.mark.parametrize(
    "path",
    [
        x
        for folder in (ROOT / "examples", *recipes.RELEASES)
        for x in sorted(folder.glob("train_*.py"))
    ],
    ids=lambda x: f"{x.parent.name}/{x.stem}",
)
def test_an_example_trains(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    values, call = [], fk.FrameRegularizer.__call__
    monkeypatch.setattr(
        fk.FrameRegularizer, "__call__", lambda self: (values.append(call(self)), values[-1])[1]
    )
    runpy.run_path(str(path), run_name="__main__")
    assert len(values) > 1
    assert all(value.isfinite() for value in values)


def test_the_audio_example_ends_with_a_tight_frame():
    figures = audio_encoder.train(steps=8)
    assert figures["B / A, proved"] < 1.02 and figures["the transpose reconstructs, dB"] > 50


def test_the_classifier_example_ends_with_a_bound_of_one(tmp_path, capsys):
    certified_classifier.main(write_data(tmp_path / "images"), steps=8)
    assert re.search(r"Lipschitz bound (0\.9[4-9]|1\.0000).*\ncertified", capsys.readouterr().out)
