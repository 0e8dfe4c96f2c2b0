"""``python -m bench.defaults``, on tasks that are cut down to a few steps."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from bench.defaults import runs, text
from bench.defaults.command import main
from bench.defaults.penalties import PENALTIES
from bench.defaults.task import Setup
from bench.defaults.tasks import TASKS
from bench.defaults.train import median_ratio, train
from tests import ROOT
from tests.bench.test_thesis_commands import write_data

DOCS = ROOT / "docs"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def tiny(monkeypatch):
    for name, task in TASKS.items():
        sizes = {"train_size": 8, "validation_size": 4} if hasattr(task, "train_size") else {}
        monkeypatch.setitem(TASKS, name, replace(task, steps=2, batch=4, scored=4, **sizes))


@pytest.fixture
def command(data, tmp_path, capsys, tiny):
    def run(options):
        places = ["--data", str(data), "--runs", str(tmp_path), "--precision", "float32"]
        main([*places, *options.split()])
        return capsys.readouterr()

    return run


def test_it_resumes_after_an_interrupt_and_prints_the_same(command, monkeypatch, tmp_path, capsys):
    options, trained = "--device cpu --tasks denoiser-batchnorm-sgd small-adamw --seeds 0 1", []

    def interrupted(*arguments):
        trained.append(arguments)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(runs, "train", interrupted)
    with pytest.raises(SystemExit, match="repeat the command"):
        command(options)
    resumed = command(options).out
    assert len(trained) == 9
    assert command(options) == (resumed, "")
    assert command(f"{options} --runs {tmp_path / 'fresh'}").out == resumed
    main(["--show", str(tmp_path / "results.json")])
    assert capsys.readouterr().out == resumed
    records = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert len({record["ratio"] for record in records}) == 8  # the penalty and the seed both count


def test_other_settings_do_not_reuse_a_run(command, monkeypatch):
    command("--tasks plain-sgd --seeds 0")
    monkeypatch.setitem(TASKS, "plain-sgd", replace(TASKS["plain-sgd"], rate=0.01))
    assert command("--tasks plain-sgd --seeds 0").err.count("training") == 2


def test_a_run_that_diverges_is_shown_as_such(command, monkeypatch):
    monkeypatch.setitem(TASKS, "denoiser-sgd", replace(TASKS["denoiser-sgd"], rate=1e30))
    assert "| 1 diverged | 1 diverged |  |" in command("--tasks denoiser-sgd --seeds 0").out


def test_too_few_images_are_refused(data, tmp_path):
    with pytest.raises(SystemExit, match=r"50 training images.*pass CIFAR-10"):
        main(["--data", str(data), "--runs", str(tmp_path), "--tasks", "small-sgd"])


@pytest.mark.parametrize("penalty", PENALTIES)
def test_every_penalty_is_finite_on_every_kind_of_layer(penalty):
    regularizer = PENALTIES[penalty](TASKS["denoiser-batchnorm-adam"].model())
    assert regularizer is None if penalty == "none" else 0 < regularizer() < math.inf


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("name", ["distilgpt2-full", "distilgpt2-lora", "resnet18-sgd"])
def test_fine_tuning(name, data, device, monkeypatch):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16, n_positions=8)
    small = {"gpt2": transformers.GPT2LMHeadModel(config), "net": timm.create_model("test_resnet")}
    passages = dict.fromkeys(["train", "validation", "test"], torch.randint(16, (8, 8)))
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda _: small["gpt2"]
    )
    monkeypatch.setattr(timm, "create_model", lambda *_, **options: small["net"])
    monkeypatch.setattr(text, "_passages", lambda _: passages)
    setup = Setup(data, torch.device(device), "float32")
    assert None not in train(TASKS[name], PENALTIES["default"], 0, setup).values()


def test_the_ratio_is_the_median_over_layers_that_train():
    model = nn.Sequential(*(nn.Linear(size, size) for size in (2, 3, 5, 9)))
    for layer in model:
        nn.init.ones_(layer.weight)  # its radius is size - 1 diagonals
    model[3].requires_grad_(False)
    assert median_ratio(model) == 2


def test_the_docs_have_the_tables_of_the_stored_runs(capsys):
    page = (DOCS / "experiments.md").read_text()
    shown = re.findall(r"python -m bench.defaults --show docs/defaults.json(.*)", page)
    assert shown
    for options in shown:
        main(["--show", str(DOCS / "defaults.json"), *options.split()])
        assert capsys.readouterr().out in page
