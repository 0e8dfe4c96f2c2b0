import argparse
import json
import os
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import frame_kernels as fk
from frame_kernels.cli import main

NAME = "test_resnet"  # timm's smallest


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return timm.create_model(NAME, num_classes=7, zero_init_last=False)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        main(["report", *arguments, "--device", "cpu"])
        return capsys.readouterr().out

    return run


def assert_reports(text, model):
    regularizer = fk.FrameRegularizer(model, (0.25, 0.5))
    wanted = dict(zip(regularizer.names, regularizer.per_layer().tolist(), strict=True))
    assert {row["name"]: row["penalty"] for row in json.loads(text)["layers"]} == wanted


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


FORMS = {
    "safetensors": save_file,
    "bare": torch.save,
    "legacy": lambda s, f: torch.save(s, f, _use_new_zipfile_serialization=False),
    "timm": lambda s, f: torch.save({"state_dict": s, "args": argparse.Namespace(lr=1)}, f),
    "nested": lambda s, f: torch.save({"epoch": 3, "model": prefixed("module.", s)}, f),
    "compiled": lambda s, f: save_file(prefixed("_orig_mod.module.", s), f),
    "compiled blocks": lambda s, f: torch.save(
        {name.replace("layer1.", "layer1._orig_mod."): t for name, t in s.items()}, f
    ),
    "lightning": lambda s, f: torch.save(
        {"state_dict": prefixed("net.", s) | {"loss.weight": torch.ones(7)}}, f
    ),
    "no counters": lambda s, f: torch.save({k: t for k, t in s.items() if t.ndim}, f),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_checkpoint_reads_the_same(form, model, run):
    FORMS[form](model.state_dict(), "weights")
    assert_reports(run(NAME, "--checkpoint", "weights", "--json"), model)


def test_a_checkpoint_without_a_classifier(run):
    backbone = timm.create_model(NAME, num_classes=0)
    torch.save(backbone.state_dict(), "weights")
    assert_reports(run(f"timm/{NAME}", "--checkpoint", "weights", "--json"), backbone)


def test_torchvision_from_a_checkpoint_and_from_its_cache(run, tmp_path, monkeypatch):
    model = torchvision.models.squeezenet1_1(num_classes=3)
    torch.save(model.state_dict(), "weights")
    assert_reports(run("squeezenet1_1", "--checkpoint", "weights", "--json"), model)

    model = torchvision.models.squeezenet1_1()
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda _, to, *a, **k: torch.save(model.state_dict(), to)
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    text = run(
        "torchvision/squeezenet1_1.IMAGENET1K_V1", "--json", "--exact", "--layers", "features.0"
    )
    (row,) = json.loads(text[text.index("{") :])["layers"]
    assert row["spectrum"]["grid"] == [112, 112]
    assert row["spectrum"]["upper"] == fk.frame_bounds(model.features[0], 224).upper


def test_table_plot_and_options(model, run):
    torch.save(model.state_dict(), "weights")
    options = "--input-size 32 --plot --bounds 1 2 --exclude layer* --backend torch"
    text = run(NAME, "--checkpoint", "weights", *options.split())
    assert "\nfc " in text and "\nlayer1" not in text and "exact" in text
    assert "bounds (1, 2)" in text and "Back end: torch, " in text and " ms " in text
    assert Path("spectra.png").read_bytes().startswith(b"\x89PNG")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def cut_short(save):
    def write(state, file):
        save(state, file)
        os.truncate(file, 3000)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s, f: torch.save({"model": s, "x": MakesAFolder()}, f), "mkdir.*could run code"),
        (lambda s, f: torch.save(torch.nn.Linear(2, 2), f), "Linear.*state_dict"),
        (lambda s, f: torch.save([1], f), "holds a list"),
        (lambda s, f: torch.save({"teacher": s}, f), "its keys are 'teacher'"),
        (lambda s, f: torch.save(prefixed("a.", s) | prefixed("b.", s), f), "several models"),
        (lambda s, f: torch.save(s | {"more": torch.ones(1)}, f), "model has no 'more'"),
        (lambda s, f: torch.save(dict(list(s.items())[1:]), f), "lacks 'conv1.0.weight'"),
        (lambda s, f: torch.save(s | {"bn1.bias": torch.ones(1)}, f), r"'bn1.bias' has shape \(1,"),
        (cut_short(torch.save), "cut short"),
        (cut_short(save_file), "cut short"),
        (lambda s, f: Path(f).write_text(""), "cut short"),
        (lambda s, f: Path(f).write_text("<html>Not found</html>"), "neither a safetensors"),
        (lambda s, f: None, "No such file.*weights"),
    ],
)
def test_a_bad_checkpoint_gets_its_cause_named(write, message, model, run):
    write(model.state_dict(), "weights")
    with pytest.raises(SystemExit, match=message):
        run(NAME, "--checkpoint", "weights")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnett50", "did you mean resnet50"),
        ("resnet50.nope", "no weights 'nope'.*timm/resnet50.a1_in1k.*torchvision/resnet50.IMAG"),
        ("weights", "pass the file as --checkpoint"),
        (f"torchvision/{NAME}", "not a model of torchvision"),
        (f"{NAME} --bounds 2 1", "--bounds must"),
        (f"{NAME} --plot nowhere/a.png", "folder that does not exist"),
        (f"{NAME} --plot a.txt", "no image suffix"),
        (f"{NAME} --input-size 3 32 32", "without batch and channels"),
        (f"{NAME} --layers nope", "'nope'"),
        (f"{NAME} --backend cuda", "cannot run on cpu"),
    ],
)
def test_bad_arguments(arguments, message, model, run):
    torch.save(model.state_dict(), "weights")
    with pytest.raises(SystemExit, match=message):
        run(*arguments.split(), "--checkpoint", "weights")


def test_a_failed_download_and_a_missing_library(run, monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", refuse)
    with pytest.raises(SystemExit, match=r"pretrained weights of timm/resnet18: no route"):
        run("resnet18")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(SystemExit, match=r"needs timm.*frame-kernels\[report\]"):
        run("resnet18")


def test_a_real_pretrained_model_through_the_fused_kernel(run):
    text = run("resnet18.a1_in1k", "--json")
    assert_reports(text, timm.create_model("resnet18.a1_in1k", pretrained=True))
    assert json.loads(text)["backends"] == ["cpu"]
