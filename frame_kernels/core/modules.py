"""PyTorch's layers and wrappers, as far as the package knows them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile; activation checkpointing
PARALLEL, PARALLEL_WRAPPED = (nn.DataParallel, nn.parallel.DistributedDataParallel), "module"


class Padding(NamedTuple):
    amounts: Sequence[tuple[int, int]] = ()  # pixels before and after each axis
    mode: str = "zeros"
    extra: Sequence[int] = ()  # a transposed convolution's output padding

    @classmethod
    def zeros(
        cls,
        padding: str | int | Sequence[int],
        spans: Sequence[int],
        extra: int | Sequence[int] = 0,
    ) -> "Padding":
        """From the arguments of a functional convolution."""
        if isinstance(padding, str):
            totals = [span if padding == "same" else 0 for span in spans]
            amounts = [(total // 2, total - total // 2) for total in totals]
        else:
            amounts = [(n, n) for n in np.broadcast_to(padding, len(spans)).tolist()]
        return cls(amounts, "zeros", np.broadcast_to(extra, len(spans)).tolist())

    @classmethod
    def explicit(cls, amounts: Sequence[int], mode: str, axes: int) -> "Padding":
        """From the arguments of ``F.pad``."""
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
        return cls([(0, 0)] * (axes - len(pairs)) + pairs, mode)


def padding_of(module: nn.Module, spans: Sequence[int]) -> Padding:
    """Read from where the layer's forward reads it."""
    if not isinstance(module, CONVOLUTIONS):
        return Padding()
    if module.padding_mode == "zeros":
        return Padding.zeros(module.padding, spans, module.output_padding)
    return Padding.explicit(
        module._reversed_padding_repeated_twice, module.padding_mode, len(spans)
    )
