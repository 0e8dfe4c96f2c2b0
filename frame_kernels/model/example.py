"""What a forward pass on an example input shows of a model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from frame_kernels.core.modules import CONVOLUTIONS
from frame_kernels.model.computed import call_in_eval_mode


def input_sizes(model: nn.Module, example: Any) -> dict[nn.Module, list[tuple[int, ...]]]:
    """The spatial size of every input that each convolution gets in one forward pass."""
    sizes: dict[nn.Module, list[tuple[int, ...]]] = {}

    def record(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(x, Tensor):
            sizes.setdefault(module, []).append(tuple(x.shape[-len(module.kernel_size) :]))

    convolutions = [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]
    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in convolutions]
    try:
        if isinstance(example, Mapping):
            call_in_eval_mode(model, **example)
        else:
            call_in_eval_mode(model, *example if isinstance(example, tuple) else [example])
    finally:
        for hook in hooks:
            hook.remove()
    return sizes
