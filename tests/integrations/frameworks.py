"""One step of SGD in each framework, which must be that of the loss plus the penalty."""

import copy
import os
import tempfile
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


def regularize(model):
    return fk.FrameRegularizer(model, (1, 2), strength=0.5, weighting="sum")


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
    model, x, clip, *, regularizer=regularize, optimizer=None, scaler=False, bounds=None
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
    with as_launched():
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
            max_steps=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(x, batch_size=SAMPLES // 3 // ranks()))
    return trainer.callback_metrics.get("penalty")


def with_trainer(model, x, clip, *, loss_is_scaled=None, scaler=False, bounds=None):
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
            max_steps=1,
            per_device_train_batch_size=SAMPLES // 3 // ranks(),
            gradient_accumulation_steps=3,
            ddp_find_unused_parameters=not model.reentrant,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"x": row} for row in x]
        if bounds:
            trainer = Other(
                model, settings, train_dataset=data, callbacks=[ConstraintCallback(bounds)]
            )
        else:
            trainer = Mixed(model, settings, train_dataset=data, regularizer=regularize(model))
        assert settings.world_size == ranks()
        if scaler:  # accelerate makes none for the CPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
        trainer.train()
    return trainer.state.log_history[0].get("penalty")
