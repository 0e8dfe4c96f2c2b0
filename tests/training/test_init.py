import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import frame_kernels as fk
from tests.jacobians import circular_matrix, random_layer, roomy_grid, smaller_gram


@pytest.mark.parametrize("seed", range(40))
def test_the_dense_gram_is_the_midpoint_times_the_identity(seed):
    layer = random_layer(seed)
    fk.init_tight_frame_(layer, (1, 2))
    gram = smaller_gram(circular_matrix(layer, roomy_grid(layer)))
    assert (gram - 1.5 * torch.eye(len(gram))).abs().max() < 1e-14


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_penalty_is_exactly_zero(dtype, device):
    layers = [nn.Conv2d(64, 64, 3), nn.Conv2d(3, 64, 7, 2), nn.Conv2d(32, 32, 5, groups=32)]
    layers += [nn.ConvTranspose2d(8, 6, 4, 2), nn.Linear(300, 200), nn.MultiheadAttention(16, 2)]
    model = nn.ModuleList(layers).to(device, dtype, memory_format=torch.channels_last)
    assert fk.FrameRegularizer(model).per_layer().all()
    fk.init_tight_frame_(model)
    assert not fk.FrameRegularizer(model).per_layer().any()


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "taps"),
    [(5, 1, 1, [2]), (7, 3, 1, [2, 3, 4]), (4, 2, 1, [1, 2]), (3, 2, 2, [1]), (2, 4, 1, [0, 1])],
)
def test_only_the_central_taps_are_used(kernel, stride, dilation, taps):
    layer = nn.Conv1d(2, 3, kernel, stride, dilation=dilation)
    fk.init_tight_frame_(layer)
    assert layer.weight.flatten(0, 1).any(0).nonzero().flatten().tolist() == taps


def test_selection_bounds_by_layer_and_generator():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    before, twin, state = copy.deepcopy(model), copy.deepcopy(model), torch.get_rng_state()
    for each in (model, twin):
        generator = torch.Generator().manual_seed(1)
        fk.init_tight_frame_(each, {"0": (1, 3)}, exclude="2", generator=generator)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(model[0].weight, twin[0].weight)
    assert fk.frame_bounds(model[0]) == pytest.approx((2, 2), rel=1e-5)
    gain = before[1].weight.square().sum().item() / 4
    assert fk.frame_bounds(model[1]) == pytest.approx((gain, gain), rel=1e-5)
    assert torch.equal(model[2].weight, before[2].weight)
    assert torch.equal(model[0].bias, before[0].bias)


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_computed_weight_is_refused_before_anything_is_written(wrap):
    model = nn.Sequential(nn.Linear(4, 4), wrap(nn.Linear(4, 4)))
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match="layer '1' has a computed"):
        fk.init_tight_frame_(model)
    assert torch.equal(model[0].weight, before)


def test_frozen_layers_and_heads_tied_to_an_embedding_wait_to_be_named():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[1].requires_grad_(False)
    model[3].weight = model[0].weight

    def changed(**selection):
        twin = copy.deepcopy(model)
        fk.init_tight_frame_(twin, **selection)
        return [i for i in (1, 2, 3) if not torch.equal(twin[i].weight, model[i].weight)]

    assert changed() == changed(layers=nn.Linear) == [2]
    assert changed(layers=["*", "3"]) == [2, 3] and changed(layers="1") == [1]
    with pytest.raises(ValueError, match="frozen or tied"):
        changed(exclude="2")


def test_an_interrupt_leaves_the_old_weight(monkeypatch):
    def interrupted(matrix):
        raise KeyboardInterrupt

    layer = nn.Linear(4, 8)
    before = layer.weight.clone()
    monkeypatch.setattr(torch.linalg, "qr", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fk.init_tight_frame_(layer)
    assert torch.equal(layer.weight, before)
