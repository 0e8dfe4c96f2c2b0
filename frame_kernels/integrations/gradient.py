"""Adds a penalty's gradient once, between the last backward of a step and the optimizer.

By then the batches have been accumulated and the ranks averaged, and every rank adds the same
numbers. So the coefficient does not depend on how a framework scales its loss, and DDP, which
fails if a gradient arrives twice or for a layer that it took for unused, sees nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.frame import FrameRegularizer

GivenRegularizer = Regularizer | Callable[[nn.Module], Regularizer]
"""A regularizer, or what builds one from the model."""


def regularizer_for(
    model: nn.Module, given: GivenRegularizer, optimizers: Iterable[Any], steps: int
) -> Regularizer:
    """Built if need be, checked against the optimizers, and resumed after `steps` of theirs."""
    is_factory = callable(given) and not isinstance(given, (Regularizer, nn.Module))
    regularizer = given(model) if is_factory else given  # type: ignore[call-arg]
    if not isinstance(regularizer, Regularizer):
        raise TypeError(
            "regularizer must be a regularizer of frame_kernels, or a function that builds one "
            f"from the model, not {type(regularizer).__name__}."
        )
    if getattr(regularizer, "_split", None) is not None:
        raise ValueError(
            "group= needs DDP to average the penalty's gradient, which is added after that here; "
            "leave it out."
        )
    if _trained_sources(regularizer) and not any(_trains(x, regularizer) for x in optimizers):
        raise ValueError(
            "no optimizer holds a weight that the regularizer covers; build it from the model that "
            "is trained. With DeepSpeed, add regularizer() to the loss instead."
        )
    if isinstance(regularizer, FrameRegularizer):
        regularizer.resume(steps)
    return regularizer


def refuse_shared_turns(regularizer: Regularizer, optimizers: Iterable[Any]) -> None:
    thins = isinstance(regularizer, FrameRegularizer) and regularizer.every > 1
    if thins and sum(_trains(optimizer, regularizer) for optimizer in optimizers) > 1:
        raise ValueError(
            "with every= above 1, one optimizer could take all the turns; give each a callback "
            "and a regularizer of its own layers."
        )


def add_gradient(
    regularizer: Regularizer, optimizer: Any, scaler: torch.amp.GradScaler | None
) -> Tensor | None:
    """Returns the penalty, or None if the step is skipped or trains no covered weight.

    `scaler` is the one whose scale the gradients still have.
    """
    parameters = _trained_by(optimizer)
    skipped = all(parameter.grad is None for parameter in parameters)
    if skipped or not _trains(optimizer, regularizer):
        return None
    with torch.enable_grad():
        penalty = regularizer()
        if not penalty.requires_grad:  # the adapters are switched off
            return penalty
        scaled = penalty if scaler is None else scaler.scale(penalty)
        gradients = torch.autograd.grad(scaled, parameters, allow_unused=True)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad.add_(gradient)
    return penalty.detach()


def _trains(optimizer: Any, regularizer: Regularizer) -> bool:
    return not _trained_sources(regularizer).isdisjoint(map(id, _trained_by(optimizer)))


def _trained_by(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]


def _trained_sources(regularizer: Regularizer) -> set[int]:
    return {id(x) for layer in regularizer._sites for x in layer.sources() if x.requires_grad}
