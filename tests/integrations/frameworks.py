"""One step of SGD in each framework, which must be that of the loss plus the penalty."""

import copy
import os
import tempfile
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import frame_kernels as fk
from tests.networks import gradients_of
from tests.oracle import error

SAMPLES = 12


class Model(nn.Module):
    """Never uses `dropped`, as LayerDrop may not; or else checkpoints it, reentrantly."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dropped, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 4), reentrant

    def forward(self, x):
        x = self.first(x)
        x = checkpoint(self.dropped, x, use_reentrant=True) if self.reentrant else x
        return {"loss": x.float().square().mean()}


def regularize(model, strength=0.5, every=1):
    return fk.FrameRegularizer(model, (1, 2), strength=strength, every=every, weighting="sum")


def check_step(train, reentrant=False, clip=0.0, tolerance=1e-5, **options):
    model = Model(reentrant)
    start, x = copy.deepcopy(model), torch.randn(SAMPLES, 4)
    wanted = gradients_of(start, start(x)["loss"] + regularize(start)())
    if clip:
        assert wanted.norm() > 2 * clip
        wanted *= clip / wanted.norm()
    logged = train(model, x, clip, **options)
    moved = parameters_to_vector(start.parameters()) - parameters_to_vector(model.parameters())
    assert error(moved, wanted) < tolerance
    assert error(torch.as_tensor(logged), regularize(start)()) < 1e-5


def check_every(train, **options):
    """The optimizer's steps are counted, and not the three batches of each."""
    model = Model()
    alone, x = copy.deepcopy(model), torch.randn(SAMPLES, 4) / 4
    optimizer = torch.optim.SGD(alone.parameters(), 1)
    for multiple in (3, 0, 0, 3):
        optimizer.zero_grad()
        penalty = regularize(alone, 0.01)()
        (alone(x)["loss"] + multiple * penalty).backward()
        optimizer.step()
    regularizer = partial(regularize, strength=0.01, every=3)
    logged = train(model, x, 0.0, regularizer=regularizer, steps=4, **options)
    weights = parameters_to_vector(model.parameters())
    assert error(weights, parameters_to_vector(alone.parameters())) < 1e-5
    assert error(torch.as_tensor(logged), penalty) < 1e-5


def check_constraint(train):
    """One step with accumulation is one of the loop that `FrameConstraint` documents."""
    model = Model(reentrant=True)
    alone, x = copy.deepcopy(model), torch.randn(SAMPLES, 4)
    optimizer = torch.optim.SGD(alone.parameters(), 1)
    fk.FrameConstraint(alone, (1, 1), optimizer=optimizer)
    alone(x)["loss"].backward()
    optimizer.step()
    train(model, x, 0.0, bounds=(1, 1))
    weights = parameters_to_vector(model.parameters()).detach()
    assert error(weights, parameters_to_vector(alone.parameters())) < 1e-5
    if ranks() > 1:
        assert_equal_on_all_ranks(weights)


def assert_equal_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def as_launched():
    """What torchrun sets. The group exists already, so nothing connects anywhere."""
    if ranks() == 1:
        return mock.patch.dict(os.environ)
    rank = str(dist.get_rank())
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    return mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, **sizes)


def with_lightning(
    model,
    x,
    clip,
    *,
    regularizer=regularize,
    optimizer=None,
    scaler=False,
    bounds=None,
    steps=1,
    resumed=False,
):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import DDPStrategy

    from frame_kernels.integrations.lightning import ConstraintCallback, RegularizerCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return (optimizer or torch.optim.SGD)(self.parameters(), lr=1)

    module = Module()
    module.model = model
    half = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))

    def fitted(steps, checkpoint=None):
        trainer = lightning.Trainer(
            callbacks=[ConstraintCallback(bounds) if bounds else RegularizerCallback(regularizer)],
            accelerator="cpu",
            devices=ranks(),
            strategy=DDPStrategy(find_unused_parameters=not model.reentrant)
            if ranks() > 1
            else "auto",
            plugins=[half] if scaler else None,
            accumulate_grad_batches=3,
            gradient_clip_val=clip or None,
            max_epochs=steps,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        batches = DataLoader(x, batch_size=SAMPLES // 3 // ranks())
        trainer.fit(module, batches, ckpt_path=checkpoint)
        return trainer

    with as_launched(), tempfile.TemporaryDirectory() as folder:
        checkpoint = f"{folder}/first.ckpt" if resumed else None
        if resumed:
            fitted(1).save_checkpoint(checkpoint)
        return fitted(steps, checkpoint).callback_metrics.get("penalty")


def with_trainer(
    model,
    x,
    clip,
    *,
    regularizer=None,
    loss_is_scaled=None,
    scaler=False,
    bounds=None,
    steps=1,
    resumed=False,
):
    from transformers import Trainer, TrainingArguments

    from frame_kernels.integrations.transformers import ConstraintCallback, RegularizedTrainer

    class Other(Trainer):
        loss_is_scaled_for_ga = loss_is_scaled

        def compute_loss(self, model, inputs, **_):
            return model(**inputs)["loss"] / (3 if loss_is_scaled else 1)

    class Mixed(RegularizedTrainer, Other):
        pass

    with as_launched(), tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            use_cpu=True,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=clip,
            lr_scheduler_type="constant",
            max_steps=steps,
            per_device_train_batch_size=SAMPLES // 3 // ranks(),
            gradient_accumulation_steps=3,
            ddp_find_unused_parameters=not model.reentrant,
            logging_steps=1,
            save_strategy="steps" if resumed else "no",
            save_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"x": row} for row in x]
        if bounds:
            trainer = Other(
                model, settings, train_dataset=data, callbacks=[ConstraintCallback(bounds)]
            )
        else:
            regularizer = regularizer or regularize(model)
            trainer = Mixed(model, settings, train_dataset=data, regularizer=regularizer)
        assert settings.world_size == ranks()
        if scaler:  # accelerate makes none for the CPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
        trainer.train()
        if resumed:
            trainer = Mixed(model, settings, train_dataset=data, regularizer=regularizer)
            trainer.train(f"{folder}/checkpoint-1")
    return trainer.state.log_history[steps - 1].get("penalty")
