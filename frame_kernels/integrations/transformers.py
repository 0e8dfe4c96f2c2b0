"""For the Trainer of Hugging Face's transformers."""

from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from frame_kernels.integrations.gradient import GivenRegularizer, add_gradient, regularizer_for
from frame_kernels.model.selection import GivenBounds
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.training.constraint import FrameConstraint, check_arguments
from frame_kernels.training.optimizers import LOST_UNDER_DEEPSPEED


class RegularizedTrainer(Trainer):
    """Adds the penalty's gradient once to each optimizer step, before clipping; logs "penalty".

    It is no callback, as the Trainer calls none between backward and clipping. It mixes into other
    trainers: ``class Mine(RegularizedTrainer, Seq2SeqTrainer)``.

    Args:
        regularizer: of the model's layers, or a function that builds one from the model.
    """

    regularizer: Regularizer  # once training has started

    def __init__(
        self, *args: Any, regularizer: GivenRegularizer = FrameRegularizer, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._given_regularizer = regularizer
        self._regularized: nn.Module | None = None
        self._penalty: Tensor | None = None

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._regularized is not self.model:  # model_init makes a new one for each run
            self._start_regularizing()
        loss: Tensor = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:
            self._penalty = add_gradient(self.regularizer, self.optimizer, self.accelerator.scaler)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._penalty is not None:
            logs["penalty"] = self._penalty.item()
        super().log(logs, *args, **kwargs)

    def _start_regularizing(self) -> None:
        if self.is_deepspeed_enabled or self.accelerator.has_lomo_optimizer:
            raise ValueError(
                "DeepSpeed and LOMO update the weights during backward, before the penalty is "
                "added; add regularizer() to the loss in compute_loss instead."
            )
        assert self.model is not None
        self.regularizer = regularizer_for(
            self.model, self._given_regularizer, [self.optimizer], self.state.global_step
        )
        self._regularized = self.model


class ConstraintCallback(TrainerCallback):
    """Builds a `FrameConstraint` when training starts, and takes its step after the optimizer's.

    `options` are the constraint's `layers`, `exclude`, `passes` and `backend`.
    """

    constraint: FrameConstraint  # once training has started

    def __init__(self, bounds: GivenBounds, **options: Any) -> None:
        check_arguments(bounds, options)
        self._bounds, self._options = bounds, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.deepspeed:
            raise ValueError(LOST_UNDER_DEEPSPEED)
        self.constraint = FrameConstraint(parts["model"], self._bounds, **self._options)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.constraint.step()
