"""An activation that keeps the norm of a gradient, for networks with a Lipschitz bound."""

import torch
from torch import Tensor, nn


class MaxMin(nn.Module):
    """Pairs the first half of the channels with the second, and puts each pair in order.

    It is 1-Lipschitz, and unlike ReLU it only ever permutes its input (Anil et al., 2019).
    """

    __module__ = "frame_kernels"  # what pickles of users' models name

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[self.dim] % 2:
            raise ValueError(
                f"MaxMin needs an even size on axis {self.dim}, not shape {tuple(x.shape)}."
            )
        first, second = x.chunk(2, self.dim)
        # `maximum` splits the gradient at a tie, and like `where` it is ten times slower on a CPU.
        swapped = (second - first).detach().sign_().relu_()
        return torch.cat([first.lerp(second, swapped), second.lerp(first, swapped)], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
