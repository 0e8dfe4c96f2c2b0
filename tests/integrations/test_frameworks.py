"""On one rank; tests/runtime/test_distributed.py has two."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.frameworks import (
    Model,
    check_constraint,
    check_every,
    check_step,
    regularize,
    with_lightning,
    with_trainer,
)

pytest.importorskip("lightning")
pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")


@pytest.mark.parametrize("clip", [0.0, 0.1])
@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_once_a_step_and_before_clipping(train, clip):
    check_step(train, clip=clip)


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_the_constraint_steps_once_after_the_optimizer(train):
    check_constraint(train)


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_every_keeps_its_turns_after_a_checkpoint(train):
    check_every(train, resumed=True)


def test_two_optimizers_cannot_share_turns():
    from frame_kernels.integrations.lightning import RegularizerCallback

    model, callback = Model(), RegularizerCallback()
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in model.children()]
    trainer = SimpleNamespace(optimizers=optimizers, global_step=0, precision_plugin=None)
    callback.on_train_start(trainer, model)
    callback.on_before_optimizer_step(trainer, model, optimizers[0])
    callback.regularizer.every = 2
    with pytest.raises(ValueError, match="one optimizer could take all the turns"):
        callback.on_before_optimizer_step(trainer, model, optimizers[0])


def test_the_constraints_callback_refuses_bad_arguments_at_once():
    from frame_kernels.integrations.lightning import ConstraintCallback

    for bounds, options in [((1, 0), {}), ((0, 1), {"tolerance": 0.1}), (None, {})]:
        with pytest.raises((TypeError, ValueError), match=r"bounds must|tolerance"):
            ConstraintCallback(bounds, **options)


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_with_a_loss_scale(fused):
    optimizer = partial(torch.optim.SGD, fused=fused)
    check_step(with_lightning, tolerance=2e-3, scaler=True, optimizer=optimizer)


@pytest.mark.parametrize("options", [{"loss_is_scaled": True}, {"scaler": True}], ids=str)
def test_trainer_however_the_loss_is_scaled(options):
    check_step(with_trainer, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularizer": regularize(Model())}, "no optimizer holds a weight"),
        ({"regularizer": 0.01}, "must be a regularizer"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS reads the loss"),
    ],
    ids=["another model", "a number", "LBFGS"],
)
def test_what_would_lose_the_penalty_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_step(with_lightning, **options)
