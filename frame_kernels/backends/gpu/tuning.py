"""The tile shapes of each kernel, and which of them a device gets."""

import torch

from frame_kernels.backends.gpu.items import Tiles

# For Triton.
LARGE = Tiles(size=128, small=64, depth=64, warps=4, stages=3)  # two blocks fit an H100's SM
SMALL = Tiles(size=64, small=64, depth=64, warps=4, stages=3)
FULL_PRECISION = Tiles(size=64, small=64, depth=16, warps=8, stages=2)
INTERPRETED = Tiles(size=64, small=32, depth=16, warps=1, stages=1)

TRITON_TILES = [LARGE, SMALL]  # for float16 operands

CUDA_TILES = {
    torch.float16: [Tiles(128, 64, 32, 8, 4), Tiles(128, 64, 32, 4, 4)],
    torch.float32: [Tiles(64, 64, 32, 4, 3)],
    torch.float64: [Tiles(64, 64, 16, 4, 3)],
}
"""What ``launch.cu`` is built for, by operand; the first is the default, and the only one for
the forms "distance" and "step".
"""


def triton_tiles(platform: str, architecture: int | str, operand: torch.dtype) -> Tiles:
    if platform == "interpreter":
        return INTERPRETED
    if operand != torch.float16:
        return FULL_PRECISION
    return LARGE if architecture in (90, 100) else SMALL  # elsewhere LARGE spills
