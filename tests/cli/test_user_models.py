"""Models and examples from the user's own functions."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model

import frame_kernels as fk
from tests.cli.support import assert_reports

NETS = """
import torch, torchvision
from torch import nn

def small(width, stride=1):
    print("building")
    torch.manual_seed(width)
    return nn.Sequential(nn.Conv2d(1, width, 3, stride, 1), nn.Flatten(), nn.LazyBatchNorm1d())

def cifar():
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 9)
        self.head.weight = self.embed.weight

    def forward(self, tokens, scale):
        return self.head(self.mix(scale * self.embed(tokens).mT).mT)

def batch():
    return {"tokens": torch.zeros(1, 12, dtype=torch.long), "scale": 2}

def nothing():
    pass

built = Text()
"""


@pytest.fixture(autouse=True)
def nets(_in_a_folder_of_its_own):
    Path("project").mkdir()
    Path("project/nets.py").write_text(NETS)
    Path("project/script.py").write_text("raise SystemExit(2)")
    yield runpy.run_path("project/nets.py")
    for name in ("project", "project.nets"):
        sys.modules.pop(name, None)


def test_a_function_with_arguments_and_a_shape(nets, run):
    words = "project.nets:small --args width=3 stride=2 --input-shape 2 1 8 6 --json"
    report = json.loads(run(*words.split()))
    wanted = fk.frame_report(nets["small"](3, 2), torch.zeros(2, 1, 8, 6))
    assert report["layers"] == json.loads(wanted.to_json())["layers"]
    assert report["layers"][0]["spectrum"]["grid"] == [4, 3]
    assert report["model"]["builder"] == "project.nets:small(width=3, stride=2)"


def test_a_checkpoint_fills_lazy_modules(nets, run):
    model = nets["small"](3)
    model(torch.randn(2, 1, 4, 4))
    torch.nn.init.normal_(model[0].weight)
    torch.save(model.state_dict(), "weights")
    words = "project.nets:small --args width=3 --checkpoint weights --json"
    assert_reports(run(*words.split()), model)


def test_another_stem(nets, run):
    model = nets["cifar"]()
    torch.save(model.state_dict(), "weights")
    words = "project.nets:cifar --checkpoint weights --layers conv1 --input-shape 1 3 32 32 --json"
    (row,) = json.loads(run(*words.split()))["layers"]
    assert row["spectrum"]["upper"] == fk.frame_bounds(model.conv1, 32).upper


def test_a_class_with_tied_weights_and_an_example(nets, run):
    model = nets["Text"]()
    save_model(model, "weights")
    words = "project.nets:Text --checkpoint weights --example project.nets:batch --json"
    text = run(*words.split())
    assert_reports(text, model)
    assert json.loads(text)["layers"][0]["spectrum"]["grid"] == [12]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("project.nope:small", "No module named 'project.nope'"),
        ("project/nets.py:small", "without .py"),
        ("project.nets:nope", "no attribute 'nope'"),
        ("project.script:build", "ran a script"),
        ("project.nets:built", "is a Text; name a function"),
        ("project.nets:nothing", "returned a NoneType"),
        ("project.nets:small", r"small\(\) failed.*'width'.*\n.*--args"),
        ("project.nets:small --exact", "--input-shape 1 3 32 32"),
        ("project.nets:Text --input-shape 1 4", "cannot run on.*'scale'.*\n.*--example"),
        ("project.nets:Text --example project.nets:nothing", "returned None"),
        ("project", "no config.json"),
    ],
)
def test_a_bad_function_gets_its_cause_named(arguments, message, run):
    with pytest.raises(SystemExit, match=message):
        run(*arguments.split())


def test_the_exit_status_says_whether_every_layer_is_proved(run):
    Path("gated.py").write_text(
        "import torch, frame_kernels as fk\n"
        "def net(mode):\n"
        "    layer = torch.nn.Conv2d(2, 4, 3, padding=1, padding_mode=mode)\n"
        "    fk.init_tight_frame_(layer, (1, 1))\n"
        "    return torch.nn.Sequential(layer)\n"
    )

    def status(mode, *arguments):
        try:
            run("gated:net", "--args", f"mode={mode}", "--bounds", *arguments)
        except SystemExit as stop:
            return stop.code
        return 0

    assert status("circular", "0.9", "1.1", "--check") == 0
    assert status("circular", "0", "0.9", "--check") == 3
    assert status("circular", "0", "0.9") == 0
    assert status("zeros", "0.9", "1.1", "--check") == 3
    assert status("zeros", "0.9", "1.1", "--check", "grid") == 0
    assert status("zeros", "0", "1.1", "--check") == 0
    assert status("reflect", "0", "1.1", "--check") == 3
