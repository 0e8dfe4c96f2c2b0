"""The command's options, its output, and the models of timm and torchvision."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from matplotlib.figure import Figure

import frame_kernels as fk
from frame_kernels.cli import command
from tests import ROOT
from tests.cli.support import NAME, assert_reports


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnett50", "did you mean resnet50"),
        ("resnet50.nope", "no weights 'nope'.*timm/resnet50.a1_in1k.*torchvision/resnet50.IMAG"),
        ("weights", "pass the file as --checkpoint"),
        (f"torchvision/{NAME}", "not a model of torchvision"),
        (f"{NAME} --input-size 100000", "over 268,435,456 values"),
        (f"{NAME} --args nope=1", r"create_model\('test_resnet', nope=1\) failed.*'nope'"),
        (f"{NAME} --key ema", "no weights under 'ema'; give --key one of '.'"),
        (f"{NAME} --input-shape 1 5 8 8", r"cannot run on an input of shape \(1, 5, 8, 8\)"),
        (f"{NAME} --args output_stride=7", "failed: assert output_stride in"),
        ("./nowhere", "no folder ./nowhere"),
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--bounds 2 1", "--bounds must"),
        ("--plot nowhere/a.png", "folder that does not exist"),
        ("--plot a.txt", "no image suffix"),
        ("--plot folder.png", "is a folder"),
        (f"--input-size {10**20}", "--input-size gives an input of over"),
        ("--input-size 0", "positive"),
        ("--input-shape 1 3 100000 100000", "--input-shape gives an input of over"),
        ("--example nowhere:batch", "could not import nowhere:batch"),
        ("--key ema", "pass it as --checkpoint"),
        ("--args num_classes=3", "another head would be random"),
        ("--checkpoint nowhere", "No such file"),
        ("--device gpu", "--device gpu cannot be used"),
        ("--device cuda:99", "no device cuda:99"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_is_built(arguments, message, run, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: pytest.fail("built"))
    Path("folder.png").mkdir()
    with pytest.raises(SystemExit, match=message):
        run(NAME, *arguments.split())


def test_values_of_arguments(capsys):
    words = ["a=8", "b=false", "c=[1, True]", "d=max", "e=None", "--args", "f=1e-3"]
    parsed = command._parser().parse_args(["report", NAME, "--args", *words])
    assert dict(parsed.args) == {
        "a": 8,
        "b": False,
        "c": [1, True],
        "d": "max",
        "e": None,
        "f": 1e-3,
    }
    for word, message in [("a", "not KEY=VALUE"), ("a=[1,", "not a Python literal")]:
        with pytest.raises(SystemExit):
            command.main(["report", NAME, "--args", word])
        assert message in capsys.readouterr().err


def test_timms_arguments_reach_the_geometry_and_the_example(run):
    model = timm.create_model(NAME, output_stride=8, in_chans=1, num_classes=7)
    torch.save(model.state_dict(), "weights")
    words = [NAME, "--checkpoint", "weights", "--args", "in_chans=1"]
    report = json.loads(run(*words, "output_stride=8", "--input-size", "32", "--json"))
    wanted = json.loads(fk.frame_report(model, torch.zeros(1, 1, 32, 32)).to_json())
    assert report["layers"] == wanted["layers"]
    assert report.keys() == {*wanted, "model"}
    assert json.loads(run(*words, "--input-size", "32", "--json"))["layers"] != wanted["layers"]
    builder = "timm.create_model('test_resnet', num_classes=7, in_chans=1, output_stride=8)"
    assert report["model"]["builder"] == builder
    assert run(*words, "output_stride=8").startswith(f"Model: {builder}\n")


def test_torchvisions_arguments_and_versioned_modules(run):
    model = torchvision.models.mnasnet0_5(num_classes=3)
    torch.save(model.state_dict(), "weights")
    text = run("mnasnet0_5", "--checkpoint", "weights", "--args", "num_classes=3", "--json")
    assert_reports(text, model)
    with pytest.raises(SystemExit, match=r"has shape \(3, 1280\), not \(4, 1280\)"):
        run("mnasnet0_5", "--checkpoint", "weights", "--args", "num_classes=4")


def test_a_model_saved_without_its_auxiliary_heads(run):
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False, num_classes=3)
    torch.save(model.state_dict(), "weights")
    options = "--checkpoint weights --args init_weights=False --json --layers fc aux*"
    with pytest.raises(SystemExit, match=r"'aux\*' in layers names no layer"):
        run("googlenet", *options.split())
    report = json.loads(run("googlenet", *options.split()[:-1]))
    assert "num_classes=3, aux_logits=False" in report["model"]["builder"]


def test_a_diverged_checkpoint_has_a_table_and_no_plot(model, run, capsys):
    torch.save({k: t * torch.nan for k, t in model.state_dict().items()}, "weights")
    with pytest.raises(SystemExit, match="every layer has a NaN"):
        run(NAME, "--checkpoint", "weights", "--plot")
    assert "not finite" in capsys.readouterr().out
    assert os.listdir() == ["weights"]


@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt, "130"), (OSError("full"), "write spectra.png: full")]
)
def test_a_plot_that_is_cut_short_costs_nothing(error, message, model, run, monkeypatch, capsys):
    def half(figure, path):
        Path(path).write_text("half")
        raise error

    torch.save(model.state_dict(), "weights")
    Path("spectra.png").write_text("old")
    monkeypatch.setattr(Figure, "savefig", half)
    with pytest.raises(SystemExit, match=message):
        run(NAME, "--checkpoint", "weights", "--plot", "--layers", "fc")
    assert Path("spectra.png").read_text() == "old"
    assert sorted(os.listdir()) == ["spectra.png", "weights"]
    assert "\nfc " in capsys.readouterr().out


def test_the_manuals_commands_parse_and_it_names_every_option(capsys):
    page = (ROOT / "docs/command.md").read_text("utf-8")
    lines = re.findall(r"^frame-kernels (.*)", page, re.MULTILINE)
    assert lines
    for line in lines:
        command._parser().parse_args(shlex.split(line))
    with pytest.raises(SystemExit):
        command.main(["report", "--help"])
    options = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert options == set(re.findall(r"`(--[a-z-]+)", page))
