"""Checkpoints as people save them."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn

from frame_kernels.cli.checkpoints import read_states
from tests.cli.support import NAME, assert_reports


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
    "generator": lambda s, f: torch.save({"generator": s, "critic": {"w": torch.ones(1)}}, f),
    "params": lambda s, f: torch.save({"params": s}, f),
    "in a tuple": lambda s, f: torch.save((3, s), f),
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


class Settings(dict):
    class Kind(enum.Enum):
        FAST = 1

    @dataclasses.dataclass(slots=True)
    class Nested:
        rate: float


class History(list):
    pass


class Marked(torch.Tensor):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def clutter():
    circle = Settings(a=1)
    circle["self"] = circle
    return {
        "numpy": [np.float64(0.5), np.arange(3), np.random.default_rng(0), np.random.get_state()],
        "version": (torch.__version__, tuple(sys.version_info), os.stat(".")),
        "path": Path("runs"),
        "containers": [collections.defaultdict(list, a=[1]), collections.deque([1]), History([1])],
        "plain": [frozenset([1]), {Settings.Kind.FAST}, b"", bytearray(2), 10**900, range(2)],
        "config": OmegaConf.create({"a": [1, {"b": "${a}"}]}),
        "own": {Settings.Kind.FAST: Settings.Nested(0.1), Path("key"): circle},
        "function": functools.partial(nn.ReLU, inplace=True),
        "loss": nn.CrossEntropyLoss(torch.ones(2)),
        "code": [Calls(os.mkdir, "ran"), Calls(exec, "open('ran', 'w')")],
    }


@pytest.mark.oldest
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_whatever_lies_beside_the_weights_is_passed_over_and_never_run(protocol, zipped):
    base = torch.randn(4, 6)
    state = {
        "plain": base,
        "view": base[1:, ::2].T,
        "parameter": nn.Parameter(torch.randn(2)),
        "subclass": torch.randn(2).as_subclass(Marked),
        "half": torch.randn(3).bfloat16(),
        "count": torch.tensor(3),
        "empty": torch.ones(0),
    }
    if zipped:  # the legacy format has no room for the newer dtypes
        state["new"] = torch.tensor([1, 2], dtype=torch.uint16)
    content = clutter() | {"run": Settings(weights=collections.defaultdict(None, state))}
    torch.save(content, "weights", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    found = read_states(Path("weights"))["run.weights"]
    assert {name: (t.dtype, t.tolist()) for name, t in found.items()} == {
        name: (t.dtype, t.tolist()) for name, t in state.items()
    }
    assert os.listdir() == ["weights"]


def test_a_module_that_the_file_names_is_not_imported(model, run, monkeypatch):
    Path("trainer.py").write_text("open('ran', 'w').close()\nclass Config: pass")
    monkeypatch.syspath_prepend(".")
    config = __import__("trainer").Config()
    torch.save({"model": model.state_dict(), "config": config}, "weights")
    del sys.modules["trainer"]
    os.remove("ran")
    assert_reports(run(NAME, "--checkpoint", "weights", "--json"), model)
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_model_that_was_pickled_whole(zipped, run):
    model = timm.create_model(NAME)
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    torch.save(nn.DataParallel(model), "weights", _use_new_zipfile_serialization=zipped)
    assert_reports(run(NAME, "--checkpoint", "weights", "--json"), model)


def test_timms_saver_with_an_average(model, run):
    average = ModelEmaV3(timm.create_model(NAME, num_classes=7))
    optimizer = torch.optim.AdamW(model.parameters())
    arguments = argparse.Namespace(model=NAME, data=Path("data"))
    saver = CheckpointSaver(model, optimizer, arguments, average, checkpoint_dir=".")
    saver.save_checkpoint(0, metric=np.float64(0.7))
    words = [NAME, "--checkpoint", "model_best.pth.tar"]
    assert_reports(run(*words, "--json"), model)
    assert_reports(run(*words, "--json", "--key", "state_dict_ema"), average.module)
    assert "under 'state_dict'; --key picks from 'state_dict', 'state_dict_ema'" in run(*words)


def test_lightning_with_omegaconf(run):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.net = timm.create_model(NAME, num_classes=config.classes)
            self.loss = nn.CrossEntropyLoss(torch.ones(config.classes))

        def training_step(self, batch):
            return self.loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(OmegaConf.create({"classes": 3, "milestones": [1, 2]}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **quiet)
    trainer.fit(task, iter([(torch.randn(2, 3, 32, 32), torch.tensor([0, 1]))]))
    path = trainer.checkpoint_callback.best_model_path
    assert any(
        "omegaconf" in name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    )
    assert_reports(run(NAME, "--checkpoint", path, "--json"), task.net)


@pytest.mark.parametrize(
    ("arrange", "taken", "other"),
    [
        (lambda s, t: {"ema": t, "model": s}, "model", "ema"),
        (lambda s, t: {"params": s, "params_ema": t}, "params", "params_ema"),
        (lambda s, t: prefixed("ema.", t) | s, ".", "ema"),
        (lambda s, t: {"model": prefixed("a.", s) | prefixed("b.", t)}, "model.a", "model.b"),
    ],
)
def test_of_several_models_it_says_which_it_took(arrange, taken, other, model, run):
    second = timm.create_model(NAME)
    torch.save(arrange(model.state_dict(), second.state_dict()), "weights")
    text = run(NAME, "--checkpoint", "weights", "--json")
    assert_reports(text, model)
    origin = json.loads(text)["model"]
    assert (origin["key"], origin["other_keys"]) == (taken, [other])
    assert_reports(run(NAME, "--checkpoint", "weights", "--json", "--key", other), second)


def test_of_two_architectures_it_takes_the_one_that_fits(model, run):
    teacher = timm.create_model(NAME, in_chans=5).state_dict()
    torch.save({"teacher": teacher, "student": model.state_dict()}, "weights")
    assert_reports(run(NAME, "--checkpoint", "weights", "--json"), model)


def test_counters_and_auxiliary_heads_are_ignored_and_named(model, run):
    spare = ["total_ops", "layer1.total_params", "AuxLogits.fc.weight", "projector.weight"]
    torch.save(model.state_dict() | dict.fromkeys(spare, torch.ones(1)), "weights")
    words = [NAME, "--checkpoint", "weights", "--ignore", "projector.*"]
    text = run(*words, "--json")
    assert_reports(text, model)
    assert json.loads(text)["model"]["ignored"] == spare
    assert "no place for them: 'total_ops'" in run(*words)


def cut_short(save):
    def write(state, file):
        save(state, file)
        os.truncate(file, 3000)

    return write


def with_head(change):
    return lambda s, f: torch.save(s | {"fc.weight": change(s["fc.weight"])}, f)


def quantized(weight):
    return torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8)


def legacy(state, file):
    torch.save(state, file, pickle_protocol=4, _use_new_zipfile_serialization=False)


@pytest.mark.filterwarnings("ignore:.*(deprecated|not supported)")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s, f: torch.save(nn.Linear(2, 2), f), "the model has no 'weight', 'bias'"),
        (lambda s, f: torch.save([1], f), "holds no dict of tensors"),
        (lambda s, f: torch.jit.script(nn.ReLU()).save(f), "TorchScript"),
        (lambda s, f: torch.save(s | {"more": torch.ones(1)}, f), "model has no 'more'"),
        (lambda s, f: torch.save(dict(list(s.items())[1:]), f), "lacks 'conv1.0.weight'"),
        (lambda s, f: torch.save(s | {"bn1.bias": torch.ones(1)}, f), r"'bn1.bias' has shape \(1,"),
        (with_head(lambda w: w.to(torch.int8)), "'fc.weight' has dtype torch.int8"),
        (with_head(lambda w: w.to(torch.float8_e4m3fn)), "has dtype torch.float8"),
        (with_head(lambda w: w.to(torch.complex64)), "has dtype torch.complex64"),
        (with_head(lambda w: w.to("meta")), "meta device"),
        (lambda s, f: torch.save({"fc.weight": quantized(s["fc.weight"])}, f), "torch.qint8"),
        (cut_short(torch.save), "cut short"),
        (cut_short(legacy), "cut short"),
        (cut_short(save_file), "cut short"),
        (lambda s, f: Path(f).write_text(""), "cut short"),
        (lambda s, f: Path(f).write_text("<html>Not found</html>"), "neither a safetensors"),
        (lambda s, f: Path(f).mkdir(), "a folder with none of model.safetensors"),
        (lambda s, f: None, "No such file.*weights"),
    ],
)
def test_a_bad_checkpoint_gets_its_cause_named(write, message, model, run):
    write(model.state_dict(), "weights")
    with pytest.raises(SystemExit, match=message):
        run(NAME, "--checkpoint", "weights")
