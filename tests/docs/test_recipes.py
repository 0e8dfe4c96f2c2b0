"""The recipes and the examples run, and the frameworks get the penalty's gradient once a step."""

import copy
import runpy

import pytest
import torch
import torch._inductor.config
from torch.nn.utils import parameters_to_vector

import frame_kernels as fk
from tests import ROOT, recipes
from tests.networks import SCALAR_CODE, gradients_of
from tests.oracle import error

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("snippet", recipes.LOCAL, ids=range(len(recipes.LOCAL)))
def test_recipe(snippet):
    with torch._inductor.config.patch(SCALAR_CODE):
        recipes.run(snippet)


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
@pytest.mark.parametrize(
    "path",
    [x for folder in recipes.RELEASES for x in sorted(folder.glob("*.py"))],
    ids=lambda x: x.stem,
)
def test_a_released_example_still_trains(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    values, call = [], fk.FrameRegularizer.__call__
    monkeypatch.setattr(
        fk.FrameRegularizer, "__call__", lambda self: (values.append(call(self)), values[-1])[1]
    )
    runpy.run_path(str(path), run_name="__main__")
    assert len(values) > 1
    assert all(value.isfinite() for value in values)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(device, monkeypatch, tmp_path):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "train_lightning.py"), run_name="__main__")
    plain = example["Classifier"]()
    plain.regularizer.strength = 0
    regularized = copy.deepcopy(plain)
    regularized.regularizer.strength = 4  # its layers get 0.3 of that
    for model in (plain, regularized):
        torch.manual_seed(0)
        for _ in range(2):
            example["train"](model, device)
    assert (regularized.regularizer.per_layer() < 0.8 * plain.regularizer.per_layer()).all()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("loss_averages", [True, False])
def test_trainer(device, loss_averages):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    example = runpy.run_path(str(EXAMPLES / "train_transformers.py"), run_name="__main__")
    start = example["small_gpt2"]().to(device)
    start.accepts_loss_kwargs = loss_averages

    def after_one_step(strength, bounds=None, **arguments):
        model = copy.deepcopy(start)
        torch.manual_seed(0)
        example["train"](
            model,
            fk.FrameRegularizer(model, bounds, strength=strength, exclude="lm_head"),
            **{"max_steps": 1, "gradient_accumulation_steps": 3, "max_grad_norm": 0},
            **{"learning_rate": 1.0, "use_cpu": device == "cpu", **arguments},
        )
        return model

    plain, regularized = (after_one_step(strength, optim="sgd") for strength in (0, 100))
    moved = parameters_to_vector(plain.parameters()) - parameters_to_vector(
        regularized.parameters()
    )
    term = fk.FrameRegularizer(start, strength=100, exclude="lm_head")()
    assert error(moved, gradients_of(start, term)) < 1e-5

    for bounds in [(0.25, 0.5), None]:
        free, decayed = (after_one_step(1, bounds, weight_decay=d).transformer for d in (0, 0.5))
        spared = torch.allclose(free.h[0].mlp.c_fc.weight, decayed.h[0].mlp.c_fc.weight, atol=1e-4)
        assert spared == (bounds is not None)
        assert not torch.allclose(free.wpe.weight, decayed.wpe.weight, atol=1e-4)
