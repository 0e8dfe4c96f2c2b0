"""`FrameRegularizer(model)`: how it treats each layer, and that it cannot overpower a task."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frame_kernels as fk
from frame_kernels.runtime.parts import parts_of
from tests import oracle
from tests.networks import case_of, dense_penalties, gradients_of, layers_of
from tests.oracle import error

FIXED = (0.25, 0.5)


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 2, stride=(1, 2)), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 2), nn.Linear(3, 2)
    ).double()


@pytest.mark.parametrize(
    ("bounds", "treated", "pulls"),
    [
        (None, [FIXED, None, None], [5, 0.3, 0.3]),
        ((0, 0.125), [(0, 0.125)] * 3, [1, 1, 1]),
        ({"2": (1, 2)}, [FIXED, (1, 2), None], [5, 1, 0.3]),
        ({"3": FIXED, "*": None}, [None, None, FIXED], [0.3, 0.3, 1]),
    ],
    ids=str,
)
def test_value_and_gradient(target, bounds, treated, pulls):
    model = network().to(target.device)
    regularizer = fk.FrameRegularizer(model, bounds, strength=0.5, backend=target.backend)
    assert list(regularizer.bounds.values()) == treated
    layers = [
        (x.weight.cpu(), case_of(x), b) for x, b in zip(layers_of(model), treated, strict=True)
    ]
    wanted = 0.5 * sum(p * oracle.log_term(*each) for p, each in zip(pulls, layers, strict=True))
    found = regularizer()
    assert error(found, wanted) < 1e-12
    assert error(gradients_of(model, found), gradients_of(model, wanted)) < 1e-12
    penalties = torch.stack([oracle.penalty(*each) for each in layers])
    assert error(regularizer.per_layer(), penalties) < 1e-12


@pytest.mark.parametrize("bounds", [None, {"0": None}], ids=str)
@pytest.mark.parametrize("weighting", ["scaled", "sum"])
def test_other_weightings_have_absolute_bounds_and_no_ceiling(weighting, bounds):
    model = network()
    regularizer = fk.FrameRegularizer(model, bounds, strength=2, weighting=weighting)
    assert list(regularizer.bounds.values()) == [FIXED] * 3
    wanted = dense_penalties(model)
    if weighting == "scaled":
        wanted = wanted / torch.tensor(
            [oracle.entries_per_row(case_of(x)) for x in layers_of(model)]
        )
    assert error(regularizer(), 2 * wanted.sum()) < 1e-12


def test_printing_shows_each_treatment():
    assert repr(fk.FrameRegularizer(network(), {"3": (0, 1)})).splitlines()[2:] == [
        "    0  Conv2d before a batch norm, bounds (0.25, 0.5), 5 x strength",
        "    2  Conv2d, bounds follow its scale, 0.3 x strength",
        "    3  Linear, bounds (0.0, 1.0)",
    ]


@pytest.mark.parametrize(
    ("after", "normalised"),
    [
        (lambda layer: [nn.BatchNorm1d(4)], True),
        (lambda layer: [nn.SyncBatchNorm(4)], True),
        (lambda layer: [nn.BatchNorm1d(3)], False),  # it belongs to another layer
        (lambda layer: [nn.LayerNorm(4)], False),
        (lambda layer: [nn.GroupNorm(2, 4)], False),
        (lambda layer: [nn.Tanh(), nn.BatchNorm1d(4)], False),
        (lambda layer: [nn.BatchNorm1d(4), layer], False),  # used again, with nothing after it
        (lambda layer: [], False),
    ],
)
def test_which_layers_keep_their_gain(after, normalised):
    layer = nn.Linear(4, 4)
    model = nn.Sequential(nn.Sequential(layer, *after(layer)), nn.BatchNorm1d(4))
    assert fk.FrameRegularizer(model).bounds == {"0.0": FIXED if normalised else None}


def test_a_resnet_and_a_transformer():
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    bounds = fk.FrameRegularizer(timm.create_model("test_resnet")).bounds
    following = [name for name, own in bounds.items() if own is None]
    assert following == ["conv1.6", "fc"]  # the stem's last norm lies outside its container
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4}
    bert = transformers.BertModel(transformers.BertConfig(intermediate_size=4, **sizes))
    assert set(fk.FrameRegularizer(bert).bounds.values()) == {None}


@pytest.mark.parametrize("normalised", [False, True])
def test_the_gradient_has_a_ceiling_at_every_size(normalised):
    """Under "scaled" it grows with the cube of the weights."""
    layer = nn.Conv2d(8, 8, 3, bias=False)
    model = nn.Sequential(layer, nn.BatchNorm2d(8) if normalised else nn.ReLU())
    regularizer, start = fk.FrameRegularizer(model), layer.weight.detach().clone()
    norms = []
    for exponent in range(-20, 21):
        layer.weight.data = start * 2.0**exponent
        norms.append(gradients_of(model, regularizer()).norm().item())
    assert all(0 < norm < 0.1 for norm in norms)
    assert max(norms[0], norms[-1]) < 1e-6


def test_following_bounds_leave_the_gain_alone():
    layer = nn.Conv2d(8, 8, 3, bias=False).double()
    layer.weight.data *= 100
    gradient = gradients_of(layer, fk.FrameRegularizer(layer)())
    assert F.cosine_similarity(gradient, layer.weight.flatten(), 0).abs() < 1e-5


def test_a_small_loss_is_still_learnt():
    """The layer needs a gain of 4, and the task's gradient is a hundredth of the usual."""

    def relative_error(**options):
        torch.manual_seed(0)
        layer, wanted = nn.Linear(16, 16, bias=False), 4 * torch.linalg.qr(torch.randn(16, 16)).Q
        nn.init.zeros_(layer.weight)
        regularizer = fk.FrameRegularizer(layer, **options)
        optimizer = torch.optim.Adam(layer.parameters(), 0.05)
        for _ in range(200):
            optimizer.zero_grad()
            (0.01 * F.mse_loss(layer.weight, wanted) + regularizer()).backward()
            optimizer.step()
        return error(layer.weight, wanted)

    assert relative_error() < 0.05 < 0.5 < relative_error(weighting="scaled")


def test_one_launch_gives_value_and_gradient(monkeypatch):
    model = network()
    regularizer = fk.FrameRegularizer(model)
    (part,) = parts_of(regularizer._job, regularizer._weights())
    launch, calls = part.program.launch, []
    monkeypatch.setattr(part.program, "launch", lambda *given: calls.append(launch(*given)))
    assert gradients_of(model, regularizer()).any()
    assert len(calls) == 1


def test_compiled(device):
    model = network().to(device)
    regularizer = fk.FrameRegularizer(model, {"3": (0, 0.125)})
    torch.compiler.reset()
    for function in (regularizer, regularizer.per_layer):
        found = torch.compile(function, fullgraph=True, backend="aot_eager")().sum()
        wanted = function().sum()
        assert error(found, wanted) < 1e-12
        assert error(gradients_of(model, found), gradients_of(model, wanted)) < 1e-12


def test_the_pretrained_resnet_trains_through_the_fused_kernel(device):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2).to(device)
    x, y = torch.randn(8, 3, 64, 64, device=device), torch.arange(8, device=device) % 2
    regularizer = fk.FrameRegularizer(model)
    assert regularizer.backends == fk.available_backends(device)[:1] != ["torch"]
    task = gradients_of(model, F.cross_entropy(model(x), y))
    assert 0 < gradients_of(model, regularizer()).norm() < 0.1 * task.norm()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), y))
        (losses[-1] + regularizer()).backward()
        optimizer.step()
    assert losses[-1] < losses[0]
