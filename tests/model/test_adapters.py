"""Layers with the adapters of peft."""

import copy
import pickle

import pytest
import torch
from torch import nn

import frame_kernels as fk
from tests.networks import gradients, gradients_of
from tests.oracle import error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

BOUNDS = (0.25, 0.5)
CONFIGS = {
    "lora": lambda **more: peft.LoraConfig(r=2, lora_alpha=3, **more),
    "dora": lambda **more: peft.LoraConfig(r=2, use_dora=True, **more),
    "adalora": lambda **more: peft.AdaLoraConfig(init_r=2, total_step=9, **more),
    "ia3": lambda **more: peft.IA3Config(feedforward_modules=[], **more),
}


def gpt2_layer():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 8)


BASES = {
    "linear": lambda: nn.Linear(8, 3),
    "conv": lambda: nn.Conv2d(2, 3, 2),
    "gpt2": gpt2_layer,
    "grouped": lambda: nn.Conv2d(2, 4, 2, groups=2),
}


def adapt(model, kind, name="default"):
    peft.inject_adapter_in_model(CONFIGS[kind](target_modules=["0"]), model, name)
    for parameter in model.double().parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def adapted(kind, base="linear"):
    return adapt(nn.Sequential(BASES[base]()), kind)


def merged(model):
    return fk.FrameRegularizer(model, BOUNDS, strength=1, weighting="sum", merge_adapters=True)


def applied_penalty(model, base="linear"):
    """Of the weight that impulses show."""
    shape = (2, 2, 2) if base == "conv" else (8,)
    impulses = torch.eye(8, dtype=torch.float64).view(8, *shape)
    return fk.frame_penalty((model(impulses) - model(0 * impulses)).flatten(1).T.reshape(3, *shape))


@pytest.mark.parametrize(
    ("kind", "base"),
    [(kind, base) for kind in ("lora", "dora") for base in ("linear", "conv", "gpt2")]
    + [("adalora", "linear")],
)
def test_the_merged_weight_is_the_one_applied(kind, base):
    model = adapted(kind, base)
    regularizer = merged(model)
    assert regularizer.names == ["0"]
    assert not regularizer.passed_over
    assert "merged with its adapter" in repr(regularizer)
    assert error(regularizer(), applied_penalty(model, base)) < 1e-6
    regularizer().backward()
    slope = gradients(model).square().sum()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert all(parameter.grad.any() for parameter in trained)
    before = regularizer()
    torch.optim.SGD(trained, lr=1e-7).step()  # DoRA's own backward holds its norm constant
    assert error((before - regularizer()) / 1e-7, slope) < 1e-4


def test_by_default_factors_count_apart_and_an_adapter_with_none_is_merged():
    regularizer = fk.FrameRegularizer(adapted("lora"))
    assert regularizer.names == ["0.base_layer", "0.lora_A.default", "0.lora_B.default"]
    assert "merge_adapters=True" in regularizer.passed_over["0"]
    with pytest.raises(ValueError, match=r"use '0\.\*'"):
        fk.FrameRegularizer(adapted("lora"), exclude="0")
    model = adapted("adalora")
    fk.FrameRegularizer(model)().backward()
    assert model[0].lora_E["default"].grad.any()


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_the_merged_weight_follows_the_active_adapters(kind):
    model = adapted(kind)
    regularizer, seen = merged(model), set()
    layer = adapt(model, kind, "other")[0]
    for change in (
        lambda: layer.set_adapter("default"),
        lambda: layer.set_adapter(["default", "other"]),
        lambda: layer.enable_adapters(False),
        lambda: (layer.enable_adapters(True), layer.set_adapter("other"), layer.merge()),
    ):
        change()
        assert error(regularizer(), applied_penalty(model)) < 1e-6
        seen.add(regularizer().item())
    assert len(seen) == 4
    layer.enable_adapters(False)
    with pytest.raises(TypeError, match="layer '0' is disabled, but still merged"):
        regularizer()


@pytest.mark.parametrize("kind", ["lora", "dora", "adalora"])
def test_a_merged_layer_compiles_and_is_copied(kind):
    model = adapted(kind)
    model.regularizer = merged(model)
    wanted = gradients_of(model, model.regularizer())
    torch.compiler.reset()
    compiled = torch.compile(model.regularizer, fullgraph=True, backend="aot_eager")
    assert error(gradients_of(model, compiled()), wanted) < 1e-12
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(gradients_of(twin, twin.regularizer()), wanted)


def test_an_update_below_half_precision_counts():
    model = adapted("lora").bfloat16()
    model[0].lora_B["default"].weight.data.mul_(1e-4)
    assert error(merged(model)(), applied_penalty(copy.deepcopy(model).double())) < 1e-6


@pytest.mark.parametrize(
    ("kind", "base", "message"),
    [("ia3", "linear", "is a peft"), ("lora", "grouped", "mixes")],
)
def test_an_adapter_that_cannot_be_merged_is_named(kind, base, message):
    model = adapted(kind, base).append(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=f"adapter of layer '0' {message}.*exclude"):
        fk.FrameRegularizer(model, merge_adapters=kind == "lora")
    assert fk.FrameRegularizer(model, merge_adapters=True, exclude="0").names == ["1"]


def test_attention_with_an_adapter_can_be_excluded():
    model = adapt(nn.Sequential(nn.MultiheadAttention(4, 2), nn.Linear(2, 2)), "lora")
    assert fk.FrameRegularizer(model, merge_adapters=True, exclude="0.*").names == ["1"]


def test_an_adapter_that_is_added_later_is_named():
    model = nn.Sequential(nn.Linear(8, 3))
    regularizer = fk.FrameRegularizer(model)
    adapt(model, "lora")
    with pytest.raises(RuntimeError, match=r"layer '0' has been .* given an adapter"):
        regularizer()
