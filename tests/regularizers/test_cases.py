"""Kinds of input that have broken other regularizers and fused losses, on every back end."""

import gc
import math
from functools import partial

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.runtime import parts, program
from tests import oracle
from tests.networks import (
    COMPUTED,
    HOOK_WARNING,
    Network,
    batch,
    dense_penalties,
    gradients,
    gradients_of,
)
from tests.oracle import Case, error, value_and_gradient

SMALL = Case((4, 3, 3, 3))


@pytest.fixture
def penalty(target):
    return partial(fk.frame_penalty, backend=target.backend)


@pytest.fixture
def regularize(target):
    return partial(fk.FrameRegularizer, strength=1, weighting="sum", backend=target.backend)


@pytest.fixture
def full_precision(monkeypatch):
    """For weights that are not small integers, where half operands could flip a sign."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(parts, "_cache", {})


@pytest.fixture
def launches(monkeypatch):
    """The plan of every forward launch."""
    plans, forward = [], program.Program.forward
    monkeypatch.setattr(
        program.Program,
        "forward",
        lambda self, *a: (plans.append(self.plan), forward(self, *a))[1],
    )
    return plans


def integer_network(target, seed=0):
    model = Network(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randint_like(parameter, -2, 3))
    return model.to(target.device)


def assert_like_oracle(target, weight, case):
    function = partial(fk.frame_penalty, backend=target.backend, **case.options)
    value, gradient = value_and_gradient(function, weight)
    wanted = oracle.expected(weight, case)
    assert error(value, wanted[0]) < 1e-5
    assert error(gradient, wanted[1]) < target.tolerance()


def test_strided_dirac_is_a_tight_frame(target, penalty):
    weight = nn.init.dirac_(torch.empty(4, 4, 3, 3, device=target.device))
    value, gradient = value_and_gradient(lambda w: penalty(w, (1, 1), stride=2), weight)
    assert 0 <= value < 1e-10
    assert gradient.abs().max() < 1e-5


def test_all_ones_kernel(target):
    weight = torch.ones(1, 1, 3, 3, device=target.device)
    diagonal, radius = fk.gram_row_sums(weight, backend=target.backend)
    assert (diagonal.item(), radius.item()) == pytest.approx((9, 72))


def test_two_by_two_matrix(target, penalty):
    weight = torch.tensor([[1.0, 0], [-1, 1]], device=target.device)
    diagonal, radius = fk.gram_row_sums(weight, backend=target.backend)
    assert diagonal.tolist() == pytest.approx([2, 1])
    assert radius.tolist() == pytest.approx([1, 1])
    assert penalty(weight, (1, 1)).item() == pytest.approx(3)


def test_grouped_transposed_convolution(target, regularize):
    case = Case((4, 3, 4, 4), stride=2, groups=2, transposed=True)
    layer = nn.ConvTranspose2d(4, 6, 4, stride=2, groups=2)
    layer.weight.data.copy_(case.integers())
    value = regularize(layer.to(target.device))()
    value.backward()
    wanted = oracle.expected(layer.weight, case)
    assert error(value, wanted[0]) < 1e-5
    assert error(layer.weight.grad, wanted[1]) < target.tolerance()


LAYOUTS = {
    "channels_last": lambda w: w.contiguous(memory_format=torch.channels_last),
    "transposed": lambda w: w.transpose(0, 1).transpose(2, 3),
    "sliced": lambda w: w.repeat(2, 2, 1, 2)[1::2, 1:4, :, ::2],
    "expanded": lambda w: w[:, :1, :1].expand(w.shape),
    "misaligned": lambda w: w.new_empty(w.numel() + 1)[1:].view(w.shape).copy_(w),
    "far_rows": lambda w: w.new_empty_strided(w.shape, (2**31 // 3 + 1, 9, 3, 1)).copy_(w),
    "far_taps": lambda w: w.new_empty_strided(w.shape, (9, 3, 2**30 + 1, 1)).copy_(w),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layouts(target, layout):
    weight = LAYOUTS[layout](SMALL.integers().to(target.device))
    assert_like_oracle(target, weight, Case(weight.shape))


@pytest.mark.filterwarnings(HOOK_WARNING)
@pytest.mark.parametrize("kind", COMPUTED)
def test_computed_weights(target, regularize, full_precision, kind):
    model = Network()
    COMPUTED[kind](model.stem)
    regularizer = regularize(model.to(target.device))
    with torch.no_grad():  # an optimizer's step, after which a hook-made weight is stale
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attributes = dict(vars(model.stem))

    value = regularizer()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(vars(model.stem)[name] is held for name, held in attributes.items())
    assert all(module.training for module in model.modules())
    model(batch(target.device))  # spectral_norm iterates in place, and backward must not mind
    gradient = gradients_of(model, value)

    model.load_state_dict(state)
    model.eval()(batch(target.device))
    wanted = dense_penalties(model).sum()
    assert error(value, wanted) < 1e-5
    assert error(gradient, gradients_of(model, wanted)) < 1e-5


def test_input_is_untouched(target, penalty):
    original = SMALL.normal(dtype=torch.float32).to(target.device).requires_grad_()
    weight = original.tanh()  # whose backward reads its own result
    before = weight.detach().clone()
    penalty(weight).backward()
    assert torch.equal(weight, before)
    assert error(original.grad, value_and_gradient(penalty, before)[1] * (1 - before**2)) < 1e-6


def test_tied_weight_counts_once(target, regularize, penalty):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(target.device)
    model[1].weight = model[0].weight
    regularizer = regularize(model.append(model[0]))
    value = regularizer()
    value.backward()
    wanted = value_and_gradient(penalty, model[0].weight)
    assert regularizer.names == ["0"]
    assert error(value, wanted[0]) < 1e-6
    assert error(model[0].weight.grad, wanted[1]) < 1e-6


def test_frozen_layer_has_a_value_and_no_gradient_work(target, regularize, launches):
    model = integer_network(target)
    regularizer = regularize(model)
    regularizer()
    model.body.requires_grad_(False)
    value, wanted = regularizer(), dense_penalties(model).sum()
    assert [layer.gradient_start >= 0 for layer in launches[-1].layers] == [True, False, True]
    assert error(value, wanted) < 1e-5
    assert error(gradients_of(model, value), gradients_of(model, wanted)) < target.tolerance()


def test_loss_scale_is_exact(target, penalty):
    weight = SMALL.normal(dtype=torch.float32).to(target.device)
    scaled = value_and_gradient(lambda w: 65536 * penalty(w), weight)[1]
    assert torch.equal(scaled, 65536 * value_and_gradient(penalty, weight)[1])


def test_loss_scale_comes_before_rounding_to_half(target, regularize):
    layer = nn.Conv2d(3, 4, 3).to(target.device)
    layer.weight.data.copy_(SMALL.integers())
    wanted = oracle.expected(layer.weight, SMALL)[1] * 1e-13
    assert not wanted.half().any()
    (65536 * regularize(layer.half(), strength=1e-13)()).backward()
    assert error(layer.weight.grad, 65536 * wanted) < target.tolerance() + 2**-11


def test_per_layer_upstream(target, regularize):
    model = integer_network(target)
    upstream = torch.tensor([0.0, 2, -3])
    found = gradients_of(model, (regularize(model).per_layer().cpu() * upstream).sum())
    wanted = gradients_of(model, (dense_penalties(model) * upstream).sum())
    sizes = [parameter.numel() for parameter in model.parameters()]
    for own, expected in zip(found.split(sizes), wanted.split(sizes), strict=True):
        assert error(own, expected) < target.tolerance()


def test_retained_graph(target, penalty):
    weight = SMALL.integers().to(target.device).requires_grad_()
    value = penalty(weight)
    (first,) = torch.autograd.grad(2 * value, weight, retain_graph=True)
    (second,) = torch.autograd.grad(3 * value, weight)
    wanted = oracle.expected(weight, SMALL)[1]
    assert error(first, 2 * wanted) < target.tolerance()
    assert error(second, 3 * wanted) < target.tolerance()


def test_two_forwards_before_one_backward(target, penalty):
    weights = [SMALL.integers(seed).to(target.device).requires_grad_() for seed in (0, 1)]
    values = [penalty(weight) for weight in weights]
    sum(values).backward()
    for weight, value in zip(weights, values, strict=True):
        wanted = oracle.expected(weight, SMALL)
        assert error(value, wanted[0]) < 1e-5
        assert error(weight.grad, wanted[1]) < target.tolerance()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_large_half_weights(target, penalty, dtype):
    weight = (100 * SMALL.integers()).to(target.device, dtype)
    value, gradient = value_and_gradient(lambda w: 2**-24 * penalty(w), weight)
    wanted = [2**-24 * part for part in oracle.expected(weight, SMALL)]
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    assert error(value, wanted[0]) < 1e-5
    assert error(gradient, wanted[1]) < target.tolerance() + torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(target, penalty, dtype):
    weight = 100 * SMALL.normal(dtype=torch.float32).to(target.device)
    with torch.autocast(target.device, dtype):
        found = value_and_gradient(penalty, weight)
    torch.testing.assert_close(found, value_and_gradient(penalty, weight), rtol=0, atol=0)


def test_zero_weight(target, penalty):
    value, gradient = value_and_gradient(penalty, torch.zeros(SMALL.shape, device=target.device))
    assert value.item() == pytest.approx(0.25**2)
    assert not gradient.any()


@pytest.mark.parametrize("case", [Case((4, 5, 3, 3)), Case((4, 9))], ids=str)
@pytest.mark.parametrize("scales", [(1, 0, 1, 0), (1, 2**-50, 1, 1), (2**10, 2**-40, 1, 2**-40)])
def test_dead_and_lopsided_rows(target, penalty, case, scales):
    rows = torch.tensor(scales).view(-1, *[1] * (len(case.shape) - 1))
    weight = (case.integers() * rows).to(target.device)
    assert_like_oracle(target, weight, case)
    found, wanted = value_and_gradient(penalty, weight)[1], oracle.expected(weight, case)[1]
    assert error(found[1], wanted[1]) < target.tolerance()  # the smallest row, on its own


@pytest.mark.parametrize("case", [SMALL, Case((3, 5)), Case((2, 1, 3, 3), groups=2)], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_non_finite_weight(target, penalty, case, poison):
    weight = case.normal(dtype=torch.float32).to(target.device)
    weight.view(-1)[-2] = poison
    assert not value_and_gradient(partial(penalty, **case.options), weight)[0].isfinite()
    assert_like_oracle(target, case.integers().to(target.device), case)  # none is left behind


CHANGES = {
    "double": lambda model, other: model.double(),
    "half": lambda model, other: model.half(),
    "channels_last": lambda model, other: model.to(memory_format=torch.channels_last),
    "assign": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "data": lambda model, other: setattr(model.head.weight, "data", other.head.weight.data),
    "resize": lambda model, other: setattr(
        model.head, "weight", nn.Parameter(other.head.weight[1:])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_current_weights_are_used(target, regularize, change):
    model = integer_network(target)
    regularizer = regularize(model, strength=1e-4)
    regularizer()
    CHANGES[change](model, integer_network(target, seed=1))
    value, wanted = regularizer(), 1e-4 * dense_penalties(model).sum()
    rounding = 2**-10 * (change == "half")
    assert error(value, wanted) < 1e-5
    found = gradients_of(model, value)
    assert error(found, gradients_of(model, wanted)) < target.tolerance() + rounding


def test_model_built_on_meta_and_loaded_later(target, regularize):
    with torch.device("meta"):
        model = Network()
        regularizer = regularize(model)
    model.load_state_dict(integer_network(target).state_dict(), assign=True)
    assert error(regularizer.per_layer(), dense_penalties(model)) < 1e-5


def assert_two_launches(regularizer, model, launches, tolerance):
    assert error(regularizer.per_layer(), dense_penalties(model)) < 1e-5
    assert [len(plan.layers) for plan in launches] == [2, 1]
    value, wanted = regularizer(), dense_penalties(model).sum()
    assert error(value, wanted) < 1e-5
    found = torch.autograd.grad(value, model.body[1].weight)[0]
    assert error(found, torch.autograd.grad(wanted, model.body[1].weight)[0]) < tolerance


def test_several_dtypes(target, regularize, launches):
    model = integer_network(target)
    model.body.double()
    assert_two_launches(regularize(model), model, launches, target.tolerance(torch.float64))


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
@pytest.mark.gpu
def test_several_devices(target, launches, elsewhere):
    if target.device != "cuda" or (elsewhere != "cpu" and torch.cuda.device_count() < 2):
        pytest.skip("needs two devices")
    model = integer_network(target)
    backend = "auto" if elsewhere == "cpu" else target.backend
    regularizer = fk.FrameRegularizer(model, strength=1, weighting="sum", backend=backend)
    model.body.to(elsewhere)
    assert_two_launches(regularizer, model, launches, target.tolerance())
    assert torch.cuda.current_device() == 0


def test_gradient_past_the_budget_is_recomputed(target, regularize, monkeypatch):
    model = integer_network(target)
    saved = gradients_of(model, 3 * regularize(model)())
    monkeypatch.setattr(program, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(parts, "_cache", {})
    value = regularize(model)()
    assert value.grad_fn.unclaimed["gradient"] is None
    assert torch.equal(gradients_of(model, 3 * value), saved)


def test_steps_leave_no_tensors_or_plans_behind(target, regularize):
    layer = nn.Linear(3, 4).to(target.device)
    regularizer = regularize(layer)

    def census_after(steps):
        for step in range(steps):
            regularizer.strength = 1 + step
            regularizer().backward()
        gc.collect()
        tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
        return tensors, len(parts._cache)

    gc.freeze()  # hides what other tests have left, which takes seconds to go through
    try:
        assert census_after(2) == census_after(5 if target.simulated else 100)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("shape", [(2048, 2048, 3, 3), (4096, 25088)], ids=str)
@pytest.mark.gpu
def test_large_layers_in_flat_memory(target, penalty, shape):
    if target.device != "cuda":
        pytest.skip("takes minutes on a CPU, where bench/endurance.py runs it")
    weight = torch.randn(shape, device="cuda").div_(200).requires_grad_()
    held = []
    for _ in range(100):
        penalty(weight).backward()
        held.append(torch.cuda.memory_allocated())
    assert weight.grad.isfinite().all()
    assert max(held[2:]) <= held[1]


def test_two_calls_agree_to_the_bit(target, regularize):
    model = Network().to(target.device)
    generators = torch.get_device_module(target.device) if target.device != "cpu" else torch
    state = generators.get_rng_state()
    regularizer = regularize(model)
    first, second = regularizer(), regularizer()
    assert torch.equal(first, second)
    second.backward()
    assert torch.equal(gradients(model), gradients_of(model, first))
    assert torch.equal(generators.get_rng_state(), state)
