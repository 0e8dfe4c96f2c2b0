"""Callbacks for Lightning."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from frame_kernels.integrations.gradient import (
    GivenRegularizer,
    add_gradient,
    refuse_shared_turns,
    regularizer_for,
)
from frame_kernels.model.selection import GivenBounds
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.training.constraint import FrameConstraint, check_arguments
from frame_kernels.training.optimizers import LOST_UNDER_DEEPSPEED


class RegularizerCallback(Callback):
    """Adds the penalty's gradient once to each optimizer step, before clipping; logs "penalty".

    Args:
        regularizer: of the module's layers, or a function that builds one from the module.
    """

    regularizer: Regularizer  # once training has started

    def __init__(self, regularizer: GivenRegularizer = FrameRegularizer) -> None:
        self._given = regularizer

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
            raise ValueError(
                "LBFGS reads the loss, which this callback does not change; "
                "add regularizer() to it in training_step instead."
            )
        steps = trainer.global_step // max(len(trainer.optimizers), 1)  # it counts those of all
        self.regularizer = regularizer_for(pl_module, self._given, trainer.optimizers, steps)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        refuse_shared_turns(self.regularizer, trainer.optimizers)
        # Lightning has unscaled the gradients by now, unless a fused optimizer will do it.
        scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
        scaler = getattr(trainer.precision_plugin, "scaler", None) if scaled else None
        if (penalty := add_gradient(self.regularizer, optimizer, scaler)) is not None:
            pl_module.log("penalty", penalty)


class ConstraintCallback(Callback):
    """Builds a `FrameConstraint` when training starts, and takes its step after each optimizer's.

    `options` are the constraint's `layers`, `exclude`, `passes` and `backend`.
    """

    constraint: FrameConstraint  # once training has started

    def __init__(self, bounds: GivenBounds, **options: Any) -> None:
        check_arguments(bounds, options)
        self._bounds, self._options, self._steps = bounds, options, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError(LOST_UNDER_DEEPSPEED)
        # After a checkpoint is restored, and on DDP's wrapper, through which the ranks agree.
        self.constraint = FrameConstraint(trainer.model or pl_module, self._bounds, **self._options)
        self._steps = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._steps != trainer.global_step:
            self._steps = trainer.global_step
            self.constraint.step()
