"""The regularizer in the training loops that people have."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import frame_kernels as fk
from tests.networks import Network, batch, dense_penalties, gradients, gradients_of, task_loss
from tests.oracle import error

STRENGTH = 0.01


def regularize(model):
    return fk.FrameRegularizer(model, strength=STRENGTH, weighting="sum")


def dense(model):
    return STRENGTH * dense_penalties(model).sum()


@pytest.fixture
def model(device):
    return Network().double().to(device)


@pytest.fixture
def x(device):
    return batch(device).double()


@pytest.fixture
def wanted(model, x):
    return gradients_of(model, task_loss(model, x) + dense(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_grad_scaler(device, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def step(term):
        model = Network().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        before = nn.utils.parameters_to_vector(model.parameters())
        with torch.autocast(device, dtype):
            loss = task_loss(model, batch(device)).float() + term(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return nn.utils.parameters_to_vector(model.parameters()) - before

    def outside_autocast(model):
        with torch.autocast(device, enabled=False):
            return regularize(model)()

    found = step(lambda model: regularize(model)())
    assert error(found, step(outside_autocast)) < 1e-6
    assert error(found, step(lambda model: 0)) > 0.1


def test_grad_scaler_skips_a_step_in_which_the_penalty_overflows(device):
    model = Network().to(device)
    before = model.stem.weight.clone()
    scaler = torch.amp.GradScaler(device, init_scale=2.0**127)
    scaler.scale(fk.FrameRegularizer(model, strength=1e6)()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    scaler.update()
    assert torch.equal(model.stem.weight, before)
    assert scaler.get_scale() == 2.0**126


def test_accumulation(model, x, wanted):
    regularizer = regularize(model)
    for piece in x.chunk(4):
        ((task_loss(model, piece) + regularizer()) / 4).backward()
    assert error(gradients(model), wanted) < 1e-12


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping(model, x, wanted, foreach):
    regularize(model)().backward()  # first, so that the gradients are the regularizer's own memory
    task_loss(model, x).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
    assert error(norm, wanted.norm()) < 1e-12
    assert error(gradients(model), wanted * 0.01 / (norm + 1e-6)) < 1e-12


def test_a_write_to_one_gradient_leaves_the_others_valid(model):
    first, second = torch.autograd.grad(regularize(model)(), [model.stem.weight, model.head.weight])
    product = (first * model.stem.weight).sum()  # saves the first
    second.mul_(2)
    assert torch.equal(torch.autograd.grad(product, model.stem.weight)[0], first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, x, wanted, reentrant):
    regularizer = regularize(model)
    loss = checkpoint(
        lambda x: task_loss(model, x) + regularizer(), x.requires_grad_(), use_reentrant=reentrant
    )
    assert error(gradients_of(model, loss), wanted) < 1e-12


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_before_training(model, x, wanted, mode):
    with mode():
        regularizer = regularize(model)
        value, layers = regularizer(), regularizer.per_layer()
    assert not value.requires_grad
    assert error(value, dense(model)) < 1e-12
    assert error(layers, dense_penalties(model)) < 1e-12
    assert error(gradients_of(model, task_loss(model, x) + regularizer()), wanted) < 1e-12


def test_model_built_in_inference_mode(device):
    with torch.inference_mode():
        model = Network().double().to(device)
        assert error(regularize(model)(), dense(model)) < 1e-12


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_follow_the_dense_penalty(device, options):
    def train(term):
        model = Network().double().to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            term(model).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    assert error(train(lambda model: regularize(model)()), train(dense)) < 1e-9


def test_func_grad_and_vmap(model, x, wanted):
    class Objective(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.regularizer = model, regularize(model)

        def forward(self, x):
            return task_loss(self.model, x) + self.regularizer()

    objective = Objective()
    gradient = torch.func.grad(lambda p, x: torch.func.functional_call(objective, p, x))
    parameters = {name: p.detach() for name, p in objective.named_parameters()}
    whole = gradient(parameters, x)
    each = torch.func.vmap(gradient, (None, 0))(parameters, x[:, None])
    assert error(torch.cat([g.flatten() for g in whole.values()]), wanted) < 1e-12
    assert error(torch.cat([g.mean(0).flatten() for g in each.values()]), wanted) < 1e-12
