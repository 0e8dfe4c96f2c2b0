"""Back end "triton": picks a variant of the kernel and launches it."""

import functools
import importlib.util
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import tuning
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.native import Unavailable
from frame_kernels.core.job import Form
from frame_kernels.core.plan import GRADIENT_BLOCK, Launch, Plan

SPINS = 1 << 25  # each is a round trip to L2, so tens of seconds
_TRAPS = {"cuda": "trap; // $0", "hip": "s_trap 2 ; $0", "interpreter": ""}
_SCALING_BLOCKS = 8  # on each multiprocessor


def check(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    import triton

    if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
        raise Unavailable("it needs a GPU, or TRITON_INTERPRET=1 and weights on the CPU")
    if device.type == "cuda":
        gpu.check_capability(device)


def prepare(plan: Plan) -> Launch:
    return gpu.prepare(plan, tiles_for, run)


def tiles_for(device: torch.device, operand: torch.dtype) -> Tiles:
    return tuning.triton_tiles(*_target(device)[:2], operand)


def tile_choices(device: torch.device, operand: torch.dtype, form: Form) -> list[Tiles]:
    others = tuning.TRITON_TILES if operand == torch.float16 else []
    return list(dict.fromkeys([tiles_for(device, operand), *others]))


def run(arguments: gpu.Arguments) -> None:
    plan = arguments.plan
    named = kernel_arguments(arguments, _target(plan.device)[0])
    compiled_in = (plan.dtype, arguments.operand, arguments.tiles, named["SQUARES"])
    variant = ("frame_kernel", plan.device, *compiled_in)
    _start(variant, arguments.batch.item_count, named, arguments.stream)


def scale(flat: Tensor, factor: Tensor) -> None:
    device = flat.device
    blocks = _target(device)[2] * _SCALING_BLOCKS
    named = {"flat": flat, "factor": factor, "count": len(flat), "BLOCK": 16 * GRADIENT_BLOCK}
    with torch.cuda.device(flat.get_device()):
        _start(("scale_kernel", device, flat.dtype), blocks, named, gpu.current_stream(device))


_compiled: dict[Hashable, tuple[Any, int]] = {}
"""By variant, the compiled kernel and its number of arguments."""


def _start(variant: tuple[Any, ...], blocks: int, named: dict[str, Any], stream: int) -> None:
    """Launches the kernel named first in `variant`, whose rest must fix all that is compiled in.

    Triton would work that out from the arguments at every call, which costs more than the launch.
    """
    compiled, count = _compiled.get(variant, (None, 0))
    # The interpreter compiles nothing. For AMD, whether each tensor is under 2 GiB is compiled in.
    if compiled is None or torch.version.hip:
        from frame_kernels.backends.gpu.triton_kernel import main

        kernel = getattr(main, variant[0])
        _compiled[variant] = kernel[blocks,](**named), len(kernel.arg_names)
    else:
        values = [v.data_ptr() if type(v) is Tensor else v for v in named.values()]
        compiled[blocks, 1, 1](*values[:count], stream=stream)


def kernel_arguments(arguments: gpu.Arguments, platform: str) -> dict[str, Any]:
    """In the kernel's order, then the compiler's options."""
    plan, buffers, tiles = arguments.plan, arguments.buffers, arguments.tiles
    # Left to itself, ptxas may take so many registers that two blocks of eight warps do not fit.
    limit = {"maxnreg": 128} if platform == "cuda" and tiles.warps == 8 else {}
    return {
        "words": arguments.words,
        "addresses": arguments.addresses,
        "workspace": arguments.workspace,
        "counters": arguments.counters,
        "total": buffers.total,
        "penalties": buffers.penalties,
        "sums": buffers.sums,
        # An unused pointer in place of None, so that every use shares one compiled kernel.
        "flat": buffers.sums if buffers.gradient is None else buffers.gradient,
        "coefficients": buffers.sums if buffers.coefficients is None else buffers.coefficients,
        "items_at": arguments.batch.items_at,
        "ticket": arguments.batch.ticket,
        "row_count": plan.row_count,
        "has_coefficients": int(buffers.coefficients is not None),
        "steps": int(plan.form == "step"),
        "strength": arguments.strength,
        "SQUARES": plan.form != "hinge",
        "WEIGHT": _triton_dtype(plan.dtype),
        "OPERAND": _triton_dtype(arguments.operand),
        "TILE": tiles.size,
        "SMALL": tiles.small,
        "DEPTH": tiles.depth,
        "SPINS": SPINS,
        "TRAP": _TRAPS[platform],
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        **limit,
    }


@functools.cache
def _triton_dtype(dtype: torch.dtype) -> Any:
    import triton.language as tl

    return getattr(tl, str(dtype).removeprefix("torch."))


@functools.cache
def _target(device: torch.device) -> tuple[str, int | str, int]:
    """The platform, the architecture and the number of multiprocessors."""
    if device.type == "cpu":
        return "interpreter", 0, 1
    import triton

    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return target.backend, target.arch, processors
