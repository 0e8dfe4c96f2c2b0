import contextlib
import copy
import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from timm.optim import Lookahead
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import parameters_to_vector, parametrizations

import frame_kernels as fk
from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import Bounds
from frame_kernels.model.selection import find_layers
from frame_kernels.training import gauge, readings, wide_pull
from tests.analysis.test_certificate import finely
from tests.jacobians import random_layer
from tests.networks import Network, batch, layers_of

BOUNDS = [(1, 1), (0.25, 0.5), (0, 0.5)]


def pushing_out(model, x):
    """A loss that wants every layer larger."""
    return -model(x).square().mean()


def train(model, optimizer, steps=12, device="cpu"):
    for _ in range(steps):
        optimizer.zero_grad()
        pushing_out(model, batch(device)).backward()
        optimizer.step()


def extremes(model):
    pairs = [fk.unbounded_grid_bounds(layer, tolerance=0.005) for layer in layers_of(model)]
    return min(pair.lower for pair in pairs), max(pair.upper for pair in pairs)


def assert_near(found, bounds, share=0.05):
    assert (1 - share) * bounds[0] <= found[0] and found[1] <= (1 + share) * bounds[1]


def counted(monkeypatch):
    calls, step = [], fk.FrameConstraint.step
    monkeypatch.setattr(fk.FrameConstraint, "step", lambda self: (calls.append(None), step(self)))
    return calls


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
@pytest.mark.oldest
def test_it_holds_at_every_step_what_the_optimizer_would_break(bounds, device):
    model = Network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    constraint = fk.FrameConstraint(model, bounds, optimizer=optimizer)
    assert constraint.names == list(constraint.projection) == ["stem", "body.1", "head"]
    for _ in range(30):
        train(model, optimizer, 1, device)
        assert_near(extremes(model), bounds)
    assert max(x.moved for x in fk.project_(model, bounds).values()) < 0.03
    constraint.remove()
    train(model, optimizer, 30, device)
    assert extremes(model)[1] > 1.3 * bounds[1]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d, (6, 6, 7, 1, 0, 1, 6)),
        (nn.Conv2d, (3, 6, 5, 2, 0, 1, 3)),
        (nn.Conv1d, (2, 8, 90, 1, 0, 1, 2)),
        (nn.Conv1d, (4, 12, 1, 1, 0, 1, 4)),
        (nn.Conv1d, (3, 1, 9)),
        (nn.Conv2d, (4, 6, 5, 1, 0, 1, 2)),
        (nn.Conv1d, (2, 5, 70)),
    ],
)
def test_the_gauge_finds_the_top_of_each_narrow_group(layer, shape):
    layer = layer(*shape)
    weight = layer.weight.detach()
    (found,) = find_layers(layer)
    measured = gauge.Gauge(bank_of(weight.shape, found.geometry), Bounds(0.25, 0.5), weight).most
    for most, part in zip(measured, weight.chunk(layer.groups), strict=True):
        wanted = fk.unbounded_grid_bounds(part, stride=layer.stride, tolerance=0.001).upper
        assert most.item() == pytest.approx(wanted, rel=0.04)


@pytest.mark.parametrize("seed", range(36))
def test_every_geometry_under_a_push_on_both_ends(seed):
    layer, bounds = random_layer(seed).float(), BOUNDS[seed % 3]
    constraint = fk.FrameConstraint(layer, bounds)
    push = torch.randn_like(layer.weight)
    push *= 0.01 * layer.weight.norm().item() / push.norm()
    for _ in range(25):
        layer.weight.data += push + 0.01 * (-1) ** seed * layer.weight.data
        constraint.step()
    assert_near(finely(layer), bounds)


@pytest.mark.parametrize("bounds", [(1, 1), (0.25, 0.5)], ids=str)
def test_every_back_end_takes_the_same_step(bounds, target):
    model = Network().to(target.device)
    fk.init_tight_frame_(model, bounds)
    twin = copy.deepcopy(model)
    for each, backend in [(model, target.backend), (twin, "torch")]:
        constraint = fk.FrameConstraint(each, bounds, passes=1, backend=backend)
        for layer in layers_of(each):
            layer.weight.data *= 1.25
        constraint.step()
    assert extremes(model)[1] < 1.1 * bounds[1]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3)


def test_the_inside_of_wide_bounds_is_left_alone_to_the_bit():
    model = nn.Sequential(nn.Conv2d(4, 24, 3), nn.Conv1d(2, 9, 80), nn.Linear(8, 30))
    before = parameters_to_vector(model.parameters())
    for bounds in [(0, 10), (0.02, 10)]:
        constraint = fk.FrameConstraint(model, bounds)
        for _ in range(20):
            constraint.step()
    assert torch.equal(parameters_to_vector(model.parameters()), before)


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
def test_it_comes_back_from_a_huge_step_and_from_nan(bounds):
    model = Network()
    constraint = fk.FrameConstraint(model, bounds)
    good = copy.deepcopy(model.state_dict())
    model.stem.weight.data[0, 0] = math.nan
    constraint.step()
    model.load_state_dict(good)
    for layer in layers_of(model):
        layer.weight.data *= 10
    for _ in range(60):
        constraint.step()
    assert extremes(model)[1] < 1.05 * bounds[1]


@pytest.mark.parametrize("fused", [False, True])
def test_with_autocast_a_loss_scale_and_accumulation(fused, monkeypatch):
    model, calls = Network(), counted(monkeypatch)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=fused)
    fk.FrameConstraint(model, (0.25, 0.5), optimizer=optimizer)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            for part in batch().chunk(2):
                scaler.scale(pushing_out(model, part) * (math.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
        scaler.update()
    assert len(calls) == 11 + fused
    assert_near(extremes(model), (0.25, 0.5))


def test_lbfgs_with_its_closure():
    model = Network()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)
    fk.FrameConstraint(model, (1, 1), optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch()), torch.ones(4, 3))
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(8)]
    assert losses[-1] < 0.8 * losses[0]
    assert_near(extremes(model), (1, 1))


@pytest.mark.oldest
def test_a_compiled_optimizer_step_gives_the_same_weights():
    results = []
    for compiled in (False, True):
        model = Network()
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        fk.FrameConstraint(model, (1, 1), optimizer=optimizer)
        if compiled:
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(model, optimizer, 3)
        results.append(parameters_to_vector(model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("bounds", "passes"), [((1, 1), 1), ((1, 1), 4), ((0.25, 0.5), 4)], ids=str
)
def test_a_resumed_run_goes_on_as_it_would_have(bounds, passes):
    def started(seed):
        model = Network(seed)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        model.constraint = fk.FrameConstraint(model, bounds, optimizer=optimizer, passes=passes)
        return model, optimizer

    (model, optimizer), (resumed, its_optimizer), file = started(0), started(1), io.BytesIO()
    train(model, optimizer)
    torch.save((model, optimizer.state_dict()), file)
    saved, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(RuntimeError, match="build a new one"):
        saved.constraint.step()
    resumed.load_state_dict(saved.state_dict())
    its_optimizer.load_state_dict(state)
    train(model, optimizer)
    train(resumed, its_optimizer)
    assert_near(extremes(resumed), bounds, 0.1 if passes == 1 else 0.05)
    if passes == 1:  # a single tight pass has no state
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_distributed_checkpointing_makes_its_state_without_a_step(monkeypatch):
    model, calls = Network(), counted(monkeypatch)
    optimizer = torch.optim.Adam(model.parameters())
    fk.FrameConstraint(model, (1, 1), optimizer=optimizer)
    get_state_dict(model, optimizer)
    assert optimizer.state and not calls


def test_frozen_weights_are_left_alone_until_they_thaw():
    model = Network()
    model.stem.requires_grad_(False)
    before, optimizer = model.stem.weight.clone(), torch.optim.Adam(model.parameters(), 3e-3)
    constraint = fk.FrameConstraint(model, (1, 1), optimizer=optimizer)
    train(model, optimizer, 2)
    assert torch.equal(model.stem.weight, before) and "stem" not in constraint.names
    model.stem.requires_grad_()
    model.head.requires_grad_(False)
    before = model.head.weight.clone()
    train(model, optimizer, 2)
    assert torch.equal(model.head.weight, before)
    assert_near(extremes(model), (1, 1))


def test_two_optimizers_whose_layers_are_frozen_in_turn():
    for hooked in (False, True):
        model = Network()
        halves = [model.stem, nn.ModuleList([model.body, model.head])]
        optimizers = [torch.optim.Adam(half.parameters(), 3e-3) for half in halves]
        constraint = fk.FrameConstraint(model, (0, 0.5), optimizer=optimizers * hooked)
        for _ in range(20):
            for half, optimizer in zip(halves, optimizers, strict=True):
                model.requires_grad_(False)
                half.requires_grad_()
                train(model, optimizer, 1)
            constraint.step()
        assert_near(extremes(model), (0, 0.5))


@pytest.mark.parametrize("spike", [1.5, 3, 36])
def test_a_cap_takes_a_spike_to_the_bound_and_spares_the_rest(spike):
    layer = nn.Linear(32, 32)
    constraint = fk.FrameConstraint(layer, (0, 1))
    layer.weight.data = torch.tensor([spike] + [0.5] * 31).sqrt().diag()
    for _ in range(10):
        constraint.step()
    top, *others = layer.weight.diagonal().tolist()
    assert 0.8 < top < 1.01 and all(0.4 < value**2 < 0.6 for value in others)


@pytest.mark.parametrize("size", [0, 1e-3, 0.1])
@pytest.mark.parametrize("bounds", [(1, 1), (0.25, 0.5)], ids=str)
@pytest.mark.parametrize("taps", [1, 3])
def test_a_dead_row_throws_no_other_out_and_takes_few_passes(taps, bounds, size):
    layer = nn.Conv1d(64, 32, taps)
    constraint = fk.FrameConstraint(layer, bounds)
    layer.weight.data[0] *= size
    for _ in range(12):
        constraint.step()
        assert fk.frame_bounds(layer, 24)[1] < 1.05 * bounds[1]
    assert constraint.passes < 32


@pytest.mark.parametrize("taps", [1, 3])
def test_a_tight_layer_far_from_square_under_a_push_on_one_direction(taps):
    layer = nn.Conv1d(512, 128, taps)
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    fk.FrameConstraint(layer, (1, 1), optimizer=optimizer)
    for _ in range(6):
        optimizer.zero_grad()
        (layer(torch.randn(32, 512, 3).relu()) - 1).square().mean().backward()
        optimizer.step()
        assert_near(fk.frame_bounds(layer, 8), (1, 1))


@pytest.mark.parametrize("size", [2, 2.5, 6])
def test_a_tight_step_from_far_out_keeps_the_sign(size):
    layer = nn.Linear(32, 1)
    constraint = fk.FrameConstraint(layer, (1, 1))
    before = layer.weight.detach().clone()
    layer.weight.data *= size
    for _ in range(5):
        constraint.step()
    torch.testing.assert_close(layer.weight, F.normalize(before))


@pytest.mark.parametrize("lag", [0, 4], ids=["at once", "late, as on a GPU"])
@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
def test_the_passes_follow_the_size_of_the_updates(bounds, lag, monkeypatch):
    monkeypatch.setattr(readings, "lag_on", lambda device: lag)
    layer = nn.Conv1d(16, 16, 3)
    constraint, passes = fk.FrameConstraint(layer, bounds), []
    push = torch.randn(16, 1, 1) * torch.randn(1, 16, 3)
    for size in (1e-4, 0.3, 1e-4):
        for _ in range(60):
            layer.weight.data += size * push / push.norm()
            constraint.step()
        assert_near(finely(layer), bounds)
        passes.append(constraint.passes)
    assert passes[0] == passes[2] == 1 < passes[1]


@pytest.mark.parametrize("lag", [0, 4])
def test_a_costly_gauge_rests_while_the_ends_are_still(lag, monkeypatch):
    monkeypatch.setattr(readings, "lag_on", lambda device: lag)
    monkeypatch.setattr(wide_pull, "_COSTLY", 0)
    looks, look = [], gauge.Gauge.look
    monkeypatch.setattr(gauge.Gauge, "look", lambda *args: looks.append(None) or look(*args))
    layer, counts = nn.Conv2d(8, 12, 3), []
    constraint = fk.FrameConstraint(layer, (0, 0.5))
    for growth in (1.0005, 1.1):
        for _ in range(40):
            layer.weight.data *= growth
            constraint.step()
        assert 0.35 < finely(layer)[1] < 0.525
        counts.append(len(looks))
    assert counts[0] < 18 < counts[1] - counts[0]


@pytest.mark.parametrize("when", range(4))
def test_an_interrupted_look_leaves_the_inside_alone(when, monkeypatch):
    monkeypatch.setattr(wide_pull, "_COSTLY", 0)
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Conv1d(4, 9, 3))
    constraint, before = fk.FrameConstraint(model, (0, 9)), parameters_to_vector(model.parameters())
    calls, factors = itertools.count(), gauge.Gauge.factors

    def interrupted(*args):
        if next(calls) == when:
            raise KeyboardInterrupt
        return factors(*args)

    monkeypatch.setattr(gauge.Gauge, "factors", interrupted)
    for _ in range(10):
        with contextlib.suppress(KeyboardInterrupt):
            constraint.step()
    assert next(calls) > 4 and torch.equal(parameters_to_vector(model.parameters()), before)


def test_it_follows_a_cast_and_refuses_a_replaced_layer():
    model = Network()
    constraint = fk.FrameConstraint(model, (1, 1))
    model.to(torch.float64, memory_format=torch.channels_last).stem.weight.data *= 1.1
    constraint.step()
    assert_near(extremes(model), (1, 1), 0.02)
    model.head = nn.Linear(4, 3)
    with pytest.raises(RuntimeError, match="'head' has been replaced"):
        constraint.step()


def test_a_backward_through_weights_that_it_has_written_is_an_error():
    model = Network()
    constraint, loss = fk.FrameConstraint(model, (1, 1), passes=1), pushing_out(model, batch())
    constraint.step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_accelerates_wrapper_is_seen_through(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    model, calls = Network(), counted(monkeypatch)
    optimizer = accelerate.Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters()))
    fk.FrameConstraint(model, (1, 1), optimizer=optimizer)
    train(model, optimizer, 2)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"optimizer": Lookahead(torch.optim.SGD(m.parameters()))}, "never calls"),
        (lambda m: {"optimizer": torch.optim.SGD(m.stem.parameters())}, "not train layer 'body.1'"),
        (lambda m: {"optimizer": m}, "must be a torch.optim.Optimizer"),
        (lambda m: parametrizations.weight_norm(m.head) and {}, "'head' has a computed"),
        (lambda m: m.head.bfloat16() and {}, "'head' has a weight in torch.bfloat16"),
        (lambda m: m.requires_grad_(False) and {}, "frozen"),
        (lambda m: {"passes": 0}, "passes must be"),
        (lambda m: {"backend": "cuda"}, "cannot run"),
    ],
)
def test_what_would_do_nothing_is_an_error_at_once(change, message):
    model = Network()
    options, before = change(model), model.stem.weight.clone()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fk.FrameConstraint(model, (1, 1), **options)
    assert torch.equal(model.stem.weight, before)
