"""torch.compile: no graph break, no recompile, and the results of eager mode."""

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.runtime import custom_ops, parts, program
from frame_kernels.runtime.dispatch import evaluate
from tests import oracle
from tests.networks import (
    COMPUTED,
    HOOK_WARNING,
    SCALAR_CODE,
    Network,
    batch,
    gradients,
    gradients_of,
    task_loss,
)
from tests.oracle import Case, error, value_and_gradient

SPECS = (
    LayerSpec("first", Geometry((2, 1), (1, 2), groups=2), Bounds(0.1, 0.2)),
    LayerSpec("second", Geometry(side="output"), Bounds(1.0, 1.0)),
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def no_recompile(step):
    return torch.compiler.set_stance("fail_on_recompile" if step else "default")


def traced(function, **options):
    """All of torch.compile but Inductor's code generation, which takes seconds."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def weights_for(device, dtype=torch.float32):
    weights = [torch.randn(4, 3, 3, 2).to(memory_format=torch.channels_last), torch.randn(3, 5).T]
    return [weight.to(device, dtype).requires_grad_() for weight in weights]


def test_training_step_with_inductor(device):
    model = Network().double().to(device, memory_format=torch.channels_last)
    model.mix = nn.MultiheadAttention(4, 2).double().to(device)
    model.regularizer = fk.FrameRegularizer(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = batch(device).double()

    def loss():
        return task_loss(model, x) + model.regularizer()

    compiled = torch.compile(loss, fullgraph=True, options=SCALAR_CODE)
    for step, strength in enumerate([1, 0.5, 0, 0.25]):
        model.regularizer.strength = strength
        with no_recompile(step):
            found, wanted = compiled(), loss()
        assert error(found, wanted) < 1e-12
        assert error(gradients_of(model, found), gradients_of(model, wanted)) < 1e-12
        compiled().backward()
        optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled().backward()
    called = [event.name for event in profile.events() if event.name.startswith("frame_kernels")]
    assert called == ["frame_kernels::penalty", "frame_kernels::gradient"]


def test_every_makes_two_graphs_and_one_has_no_penalty(device):
    model = Network().double().to(device)
    both = [fk.FrameRegularizer(model, every=2, layers="head") for _ in range(2)]
    compiled = torch.compile(lambda: both[0](), fullgraph=True, options=SCALAR_CODE)
    for step, (every, is_turn) in enumerate([(2, 1), (2, 0), (3, 1), (5, 0), (2, 0), (4, 1)]):
        for regularizer in both:
            regularizer.every, regularizer.strength = every, 1 + step
        model.head.weight.data.add_(0.1)
        with no_recompile(step > 1):
            compiled().item()
            with torch.autograd.profiler.profile() as profile:
                value = compiled()
        assert [x.name for x in profile.function_events].count("frame_kernels::penalty") == is_turn
        value.backward()
        assert (model.head.weight.grad is not None) == is_turn
        found, wanted = gradients(model), both[1]()
        torch.testing.assert_close(found, gradients_of(model, wanted), rtol=1e-12, atol=1e-12)
        assert error(value, wanted) < 1e-12


@pytest.mark.oldest
def test_every_counts_a_backward_that_is_traced_too(device):
    attention = nn.MultiheadAttention(3, 1).to(device)  # whose layers share a parameter
    regularizer, weight = fk.FrameRegularizer(attention, every=2), attention.in_proj_weight
    step = traced(lambda: torch.autograd.grad(0 * weight.sum() + regularizer(), weight))
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert [step()[0].any() for _ in range(3)] == [True, False, True]


def test_inductor_keeps_the_layout_of_a_computed_weight(device):
    def function(weight):
        turned = weight.tanh().permute(1, 0, 3, 2)
        diagonal, radius = fk.gram_row_sums(turned, stride=2)
        return fk.frame_penalty(turned) + (diagonal * radius).sum()

    weight = Case((4, 3, 3, 2)).normal().to(device)
    found = value_and_gradient(torch.compile(function, fullgraph=True, options=SCALAR_CODE), weight)
    torch.testing.assert_close(found, value_and_gradient(function, weight), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dynamic", [False, True])
def test_functions_of_changing_shapes_and_arguments(device, dynamic):
    compiled = traced(fk.frame_penalty, dynamic=dynamic)
    for case, bounds in [
        (Case((4, 3, 3, 3), stride=2), (0.25, 0.5)),
        (Case((6, 5, 3, 2), stride=(1, 2), groups=2, transposed=True, side="input"), (0.5, 2.0)),
    ]:
        weight = case.normal().to(device).requires_grad_()
        value = compiled(weight, bounds, **case.options)
        value.backward()
        wanted = oracle.expected(weight, case, bounds)
        assert error(value, wanted[0]) < 1e-12
        assert error(weight.grad, wanted[1]) < 1e-12


@pytest.mark.oldest
def test_per_layer_of_mixed_and_frozen_layers(device):
    model = Network().to(device)
    model.body.double()
    model.stem.requires_grad_(False)
    regularizer = fk.FrameRegularizer(model)
    upstream = torch.tensor([1.0, 2, -3], device=device)
    compiled = traced(regularizer.per_layer)
    found, wanted = compiled(), regularizer.per_layer()
    assert torch.equal(found, wanted)
    found, wanted = (gradients_of(model, (r * upstream).sum()) for r in (found, wanted))
    assert torch.equal(found, wanted)
    with torch.no_grad():
        assert not compiled().requires_grad


@pytest.mark.filterwarnings(HOOK_WARNING)
@pytest.mark.parametrize("kind", COMPUTED)
@pytest.mark.oldest
def test_computed_weights(device, kind):
    model = Network().double().to(device)
    COMPUTED[kind](model.stem)
    regularizer = fk.FrameRegularizer(model)
    compiled = traced(regularizer)
    for step in range(2):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        wanted = regularizer()
        with no_recompile(step):
            found = compiled()
        assert error(found, wanted) < 1e-12
        assert error(gradients_of(model, found), gradients_of(model, wanted)) < 1e-12
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("budget", [0, 1 << 30], ids=["recomputed", "saved"])
@pytest.mark.parametrize("form", ["hinge", "distance"])
@pytest.mark.oldest
def test_one_weight_twice_and_a_retained_graph(device, monkeypatch, form, budget):
    monkeypatch.setattr(program, "MEMORY_BUDGET", budget)
    monkeypatch.setattr(parts, "_cache", {})
    weight = weights_for(device, torch.float64)[1]
    job = Job((SPECS[1], SPECS[1]), "scaled", "auto", form)

    def function():
        return evaluate(job, [weight, weight], 0.5)

    (wanted,) = torch.autograd.grad(function(), weight)
    value = traced(function)()
    first, second = (torch.autograd.grad(k * value, weight, retain_graph=True)[0] for k in (2, 3))
    assert error(first, 2 * wanted) < 1e-12
    assert error(second, 3 * wanted) < 1e-12


def test_half_weights_are_scaled_before_rounding(device):
    model = Network().half().to(device)
    regularizer = fk.FrameRegularizer(model, strength=2**-26)
    wanted = gradients_of(model, 65536 * regularizer())
    assert error(gradients_of(model, 65536 * traced(regularizer)()), wanted) < 2**-11
    assert wanted.any()


def test_second_derivative_through_the_operator(device):
    weights = weights_for(device, torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *weights: custom_ops.evaluate(Job(SPECS, "sum", "auto"), weights),
        weights,
        fast_mode=True,
    )


@pytest.mark.oldest
def test_func_grad(device):
    case = Case((3, 2, 3))
    weight = case.normal().to(device)
    found = traced(torch.func.grad(fk.frame_penalty))(weight)
    assert error(found, oracle.expected(weight, case)[1]) < 1e-12


def test_bad_input_raises_as_in_eager_mode():
    compiled = torch.compile(fk.frame_penalty, backend="aot_eager")
    with pytest.raises(ValueError, match="meta device"):
        compiled(torch.ones(3, 3, device="meta"))
    with pytest.raises(ValueError, match="does not divide"):
        compiled(torch.ones(3, 3), groups=2)


@pytest.mark.parametrize(
    ("output", "dtype"),
    [("scaled", torch.float32), ("layers", torch.float16), ("rows", torch.float64)],
    ids=str,
)
def test_opcheck(device, output, dtype):
    weights = [(weight / 4).detach().requires_grad_() for weight in weights_for(device, dtype)]
    job = ([True, True], *custom_ops.encode(Job(SPECS, output, "auto")))
    torch.library.opcheck(torch.ops.frame_kernels.penalty, (weights, *job))
    weights = [weight.detach() for weight in weights]
    result, saved = torch.ops.frame_kernels.penalty(weights, *job)
    arguments = (torch.rand_like(result), saved, weights, *job)
    torch.library.opcheck(torch.ops.frame_kernels.gradient, arguments)


def test_operators_check_what_reaches_a_kernel():
    weights = [weight.detach() for weight in weights_for("cpu")]
    job = ([True, True], *custom_ops.encode(Job(SPECS, "rows", "auto")))
    result, saved = torch.ops.frame_kernels.penalty(weights, *job)
    for upstream in (result[:, 1:], result.half()):
        with pytest.raises(ValueError, match="upstream"):
            torch.ops.frame_kernels.gradient(upstream, saved, weights, *job)
    with pytest.raises(ValueError, match="one device and dtype"):
        torch.ops.frame_kernels.penalty([weights[0], weights[1].half()], *job)
    negative = SPECS[0]._replace(geometry=Geometry((-1, 1), (1, 1)))
    with pytest.raises(ValueError, match="at least 1"):
        custom_ops.evaluate(Job((negative,), "sum", "auto"), weights[:1])
