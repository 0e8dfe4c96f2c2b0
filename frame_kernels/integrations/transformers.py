"""For the Trainer of Hugging Face's transformers."""

from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from frame_kernels.integrations.gradient import GivenRegularizer, add_gradient, regularizer_for
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.frame import FrameRegularizer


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
        self.regularizer = regularizer_for(self.model, self._given_regularizer, [self.optimizer])
        self._regularized = self.model
