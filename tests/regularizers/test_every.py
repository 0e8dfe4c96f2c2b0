"""``every=k``: whatever the loop, the mean gradient is that of every call."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import frame_kernels as fk
from frame_kernels.model.layer import Layer
from frame_kernels.regularizers import frame
from tests.networks import COMPUTED, Network, batch, gradients, gradients_of, task_loss
from tests.oracle import error

CYCLES = [3, 0, 0, 3, 0, 0, 3]


@pytest.fixture
def model(device):
    model = Network().double().to(device)
    model.regularizer = fk.FrameRegularizer(model, every=3)
    return model


def plain(model):
    return fk.FrameRegularizer(model, strength=model.regularizer.strength)


def multiples(model, steps, step=None):
    """What each step leaves in the gradients, in units of the plain penalty's gradient."""
    unit, found = gradients_of(model, plain(model)()), []
    for _ in range(steps):
        step() if step else model.regularizer().backward()
        gradient = gradients(model)
        found.append(round((gradient @ unit / (unit @ unit)).item()))
        assert (gradient - found[-1] * unit).norm() < 1e-12 * unit.norm()
        model.zero_grad()
    return found


def move(model):
    with torch.no_grad():
        model.head.weight.add_(0.5)


def test_one_call_in_k_has_k_times_the_gradient(model):
    assert multiples(model, 7) == CYCLES


def test_between_turns_no_weight_is_computed_and_no_gradient_is_made(model, monkeypatch):
    COMPUTED["tanh"](model.stem)
    gradients_of(model, model.regularizer())
    monkeypatch.setattr(frame, "evaluate", None)
    monkeypatch.setattr(Layer, "weight", None)
    model.regularizer().backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_logging_takes_no_turn(model, mode):
    def step():
        with mode():
            model.regularizer().item()
        term = model.regularizer()
        with mode():
            model.regularizer().item()
        term.backward()

    assert multiples(model, 7, step) == CYCLES


def test_the_value_is_at_the_plain_strength_and_fresh_wherever_it_is_computed(model):
    regularizer, first = model.regularizer, plain(model)()
    term = regularizer()
    assert error(term, first) < 1e-12
    term.backward()
    move(model)
    regularizer.strength *= 2
    with torch.no_grad():
        assert error(regularizer(), plain(model)()) < 1e-12
    assert error(regularizer(), 2 * first) < 1e-12 < error(plain(model)(), 2 * first)
    assert multiples(model, 3) == [0, 0, 3]
    assert error(regularizer(), plain(model)()) < 1e-12


def test_per_layer_is_never_thinned_and_takes_no_turn(model):
    def step():
        move(model)
        found, wanted = (x.per_layer().sum() for x in (model.regularizer, plain(model)))
        assert torch.equal(found, wanted)
        assert torch.equal(gradients_of(model, found), gradients_of(model, wanted))

    for multiple in CYCLES[:4]:
        step()
        assert multiples(model, 1) == [multiple]


@pytest.mark.parametrize("backward", ["each", "once", "last piece"])
@pytest.mark.parametrize(("every", "pieces"), [(2, 2), (4, 2), (2, 4), (3, 2), (4, 6)])
def test_accumulation(model, every, pieces, backward):
    model.regularizer.every = every

    def step():
        if backward == "each":
            for _ in range(pieces):
                model.regularizer().backward()
        elif backward == "once":
            sum(model.regularizer() for _ in range(pieces)).backward()
        else:
            (pieces * model.regularizer()).backward()

    found = multiples(model, 2 * every, step)
    assert sum(found[:every]) == sum(found[every:]) == every * pieces


def test_a_second_backward_repeats_the_gradient_and_does_not_count(model):
    def step():
        term = model.regularizer()
        term.backward(retain_graph=True)
        term.backward()

    assert multiples(model, 7, step) == [2 * multiple for multiple in CYCLES]


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_counts(model, create_graph):
    def step():
        parameters = list(model.parameters())
        options = {"allow_unused": True, "create_graph": create_graph}
        found = torch.autograd.grad(model.regularizer(), parameters, **options)
        for parameter, gradient in zip(parameters, found, strict=True):
            parameter.grad = gradient

    assert multiples(model, 7, step) == CYCLES


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(model, device, reentrant):
    def objective(x):
        return 0 * task_loss(model, x) + model.regularizer()

    def step():
        x = batch(device).double().requires_grad_()
        checkpoint(objective, x, use_reentrant=reentrant).backward()

    assert multiples(model, 7, step) == CYCLES


def test_a_loss_scale_comes_before_rounding_to_half(device):
    model = Network().half().to(device)
    thinned, whole = (fk.FrameRegularizer(model, strength=2**-26, every=k) for k in (4, 1))
    scaler = torch.amp.GradScaler(device)
    wanted = gradients_of(model, scaler.scale(4 * whole()))
    assert error(gradients_of(model, scaler.scale(thinned())), wanted) < 2**-11
    assert wanted.any()
    assert not gradients_of(model, scaler.scale(thinned())).any()


def test_a_closure_counts_and_lbfgs_is_refused(model):
    def closure():
        loss = model.regularizer()
        loss.backward()
        return loss

    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    assert multiples(model, 4, lambda: optimizer.step(closure)) == CYCLES[:4]
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    with pytest.raises(RuntimeError, match=r"LBFGS .* set regularizer.every = 1"):
        optimizer.step(closure)
    model.regularizer.every = 1
    optimizer.step(closure)


def test_a_transform_gets_the_plain_gradient(model):
    def penalty(weight):
        return torch.func.functional_call(model, {"head.weight": weight}, ())

    model.forward = model.regularizer
    (wanted,) = torch.autograd.grad(plain(model)(), model.head.weight)
    for multiple in CYCLES[:2]:
        assert error(torch.func.grad(penalty)(model.head.weight), wanted) < 1e-12
        assert multiples(model, 1) == [multiple]


def test_a_frozen_model_gets_a_fresh_value_with_no_gradient(model):
    model.regularizer().backward()
    move(model.requires_grad_(False))
    assert not model.regularizer().requires_grad
    assert error(model.regularizer(), plain(model)()) < 1e-12


def test_a_new_every_waits_out_the_calls_that_the_last_turn_stood_for(model):
    regularizer = model.regularizer
    term = regularizer()
    regularizer.every = 2
    assert multiples(model, 1, term.backward) == [3]
    assert multiples(model, 1) == [0]
    regularizer.every = 1
    assert multiples(model, 2) == [1, 1]

    def step():
        regularizer.every = 2
        regularizer().backward()

    assert multiples(model, 4, step) == [0, 2, 0, 2]


@pytest.mark.parametrize("way", ["copy", "pickle", "resume"])
@pytest.mark.parametrize("done", [1, 3])
def test_a_twin_goes_on_from_the_same_place_and_counts_alone(model, way, done):
    multiples(model, done)
    twin = pickle.loads(pickle.dumps(model)) if way == "pickle" else copy.deepcopy(model)
    if way == "resume":
        twin.regularizer = fk.FrameRegularizer(twin, every=3)
        twin.regularizer.resume(done)
    assert error(twin.regularizer(), plain(model)()) < 1e-12
    assert multiples(twin, 4) == multiples(model, 4) == CYCLES[done : done + 4]


def test_a_replaced_layer_is_noticed_between_turns(model):
    model.regularizer().backward()
    model.head = nn.Linear(4, 3)
    with pytest.raises(RuntimeError, match="layer 'head' has been replaced"):
        model.regularizer()


@pytest.mark.parametrize(
    ("value", "kind"),
    [(-1, ValueError), (0, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)],
)
def test_bad_values(model, value, kind):
    with pytest.raises(kind, match="every must be"):
        fk.FrameRegularizer(model, every=value)
    with pytest.raises(kind, match="every must be"):
        model.regularizer.every = value
    with pytest.raises(kind, match="calls must be"):
        model.regularizer.resume(-1 if value == 0 else value)
    assert repr(model.regularizer).startswith("FrameRegularizer(strength=0.01, every=3, weighting")
