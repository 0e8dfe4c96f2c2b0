"""Calls a function after each step of an optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

LOST_UNDER_DEEPSPEED = (
    "DeepSpeed updates its own copy of the weights, so the constraint's step would be lost; "
    "use DDP or FSDP2."
)
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")


def checked_optimizer(optimizer: Any) -> Optimizer:
    """The one whose hooks fire: inside a framework's wrapper, if it has one."""
    while any(kind.__name__ in _WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    if not getattr(type(optimizer).step, "hooked", False):  # as Optimizer.__init__ marks it
        raise TypeError(
            f"{type(optimizer).__name__} never calls an optimizer's hooks; leave optimizer out, "
            "and call constraint.step() after its step()."
        )
    return optimizer


def check_trains(optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> None:
    """`weights` are by their layers' labels."""
    trained = {id(x) for each in optimizers for group in each.param_groups for x in group["params"]}
    for label, weight in weights.items():
        if weight.requires_grad and id(weight) not in trained:
            raise ValueError(
                f"the optimizer does not train {label}, so the constraint would miss its updates; "
                "pass the optimizer of this model's own parameters, or exclude the layer."
            )


def after_each_step(optimizer: Optimizer, call: Callable[[], None]) -> RemovableHandle:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hook(optimizer: Optimizer, *_: Any) -> None:
        # Distributed checkpointing makes the state by a step at rate 0, which must change nothing.
        rates = [group.get("lr") for group in optimizer.param_groups]
        if not all(isinstance(rate, (int, float)) and rate == 0 for rate in rates):
            call()

    return optimizer.register_step_post_hook(hook)
