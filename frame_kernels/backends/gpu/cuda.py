"""Back end "cuda": the precompiled kernel of ``csrc/cuda``, which needs no Triton."""

from typing import Any, get_args

import torch
from torch import Tensor

from frame_kernels.backends import native
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import tuning
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.records import buffer_addresses
from frame_kernels.core.job import Form
from frame_kernels.core.plan import Launch, Plan

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # enum Dtype
_FORMS = get_args(Form)


def check(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        raise native.Unavailable("it needs weights on an NVIDIA GPU")
    gpu.check_capability(device)
    native.load("_cuda")


def prepare(plan: Plan) -> Launch:
    return gpu.prepare(plan, tiles_for if plan.form == "hinge" else _default_tiles, run)


def tile_choices(device: torch.device, operand: torch.dtype, form: Form) -> list[Tiles]:
    return tuning.CUDA_TILES[operand][: None if form == "hinge" else 1]


def run(arguments: gpu.Arguments) -> None:
    native.load("_cuda").launch(*kernel_arguments(arguments))


def scale(flat: Tensor, factor: Tensor) -> None:
    sizes = (len(flat), _DTYPES.index(flat.dtype), flat.device.index or 0)
    with torch.cuda.device(flat.get_device()):
        stream = gpu.current_stream(flat.device)
        native.load("_cuda").scale(flat.data_ptr(), factor.data_ptr(), *sizes, stream)


def _default_tiles(device: torch.device, operand: torch.dtype) -> Tiles:
    return tuning.CUDA_TILES[operand][0]


tiles_for = _default_tiles
"""For the hinge, which alone is built for other tiles too."""


def kernel_arguments(arguments: gpu.Arguments) -> tuple[Any, ...]:
    plan = arguments.plan
    memory = (arguments.words, arguments.addresses, arguments.workspace, arguments.counters)
    return (
        [tensor.data_ptr() for tensor in memory] + buffer_addresses(arguments.buffers),
        (*arguments.batch, plan.row_count, _FORMS.index(plan.form)),
        arguments.strength,
        _DTYPES.index(plan.dtype),
        _DTYPES.index(arguments.operand),
        arguments.tiles,
        plan.device.index or 0,
        arguments.stream,
    )
