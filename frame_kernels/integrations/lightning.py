"""Callbacks for Lightning."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from frame_kernels.integrations.gradient import GivenRegularizer, add_gradient, regularizer_for
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.frame import FrameRegularizer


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
        self.regularizer = regularizer_for(pl_module, self._given, trainer.optimizers)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # Lightning has unscaled the gradients by now, unless a fused optimizer will do it.
        scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
        scaler = getattr(trainer.precision_plugin, "scaler", None) if scaled else None
        if (penalty := add_gradient(self.regularizer, optimizer, scaler)) is not None:
            pl_module.log("penalty", penalty)
