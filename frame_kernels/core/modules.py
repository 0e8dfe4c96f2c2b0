"""PyTorch's layers and wrappers, as far as the package knows them."""

import numpy as np
from torch import nn

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile; activation checkpointing
PARALLEL, PARALLEL_WRAPPED = (nn.DataParallel, nn.parallel.DistributedDataParallel), "module"


def padding_of(module: nn.Module) -> list[tuple[int, int]]:
    """The pixels before and after each axis, read from where the layer's forward reads them."""
    if not isinstance(module, CONVOLUTIONS):
        return []
    if module.padding_mode == "zeros" and not isinstance(module.padding, str):
        return [(int(n), int(n)) for n in np.broadcast_to(module.padding, len(module.kernel_size))]
    amounts = module._reversed_padding_repeated_twice
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def overrides_forward(module: nn.Module) -> bool:
    return any(
        getattr(type(module), method, None) is not getattr(base, method, None)
        for base in (nn.Linear, *CONVOLUTIONS)
        if isinstance(module, base)
        for method in ("forward", "_conv_forward")
    )
