"""All that these tools know of the package: how its Triton kernel is compiled and called."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import triton_launch, tuning
from frame_kernels.backends.gpu.items import ItemKind
from frame_kernels.backends.gpu.triton_kernel.main import frame_kernel
from frame_kernels.backends.pytorch import launch as pytorch
from frame_kernels.core.job import DEFAULT_BOUNDS, Form, Job, LayerSpec
from frame_kernels.core.plan import Buffers, Plan, make_plan
from frame_kernels.core.validation import checked_geometry
from tests.ptx.interpreter import Launch
from tests.ptx.memory import POISON, Array

TRITON_VERSION = triton.__version__
STRENGTH = 0.5

Layers = Sequence[tuple[Tensor, dict[str, Any]]]  # weights, and the options of `frame_penalty`


class Results(NamedTuple):
    total: Tensor
    penalties: Tensor  # [layers]
    sums: Tensor  # [2, rows]: diagonal, radius
    written: list[Tensor]  # the gradients; in a step, the weights


def _planned(layers: Layers, form: Form) -> tuple[Plan, list[Tensor], Buffers, Results]:
    defaults: dict[str, Any] = {"stride": 1, "dilation": 1, "groups": 1}
    defaults |= {"transposed": False, "side": "auto"}
    specs = [
        LayerSpec("", checked_geometry(w, **defaults | own), DEFAULT_BOUNDS) for w, own in layers
    ]
    weights = [weight for weight, _ in layers]
    plan = make_plan(Job(tuple(specs), "sum", "auto", form), weights, [True] * len(weights))
    buffers = plan.buffers(gradient=form != "step")
    flat = buffers.gradient
    written = weights if flat is None else [layer.gradient_in(flat) for layer in plan.layers]
    return plan, weights, buffers, Results(buffers.total, buffers.penalties, buffers.sums, written)


def prepare(layers: Layers, form: Form, sm: int, operand: torch.dtype) -> tuple[Launch, Results]:
    """The package's own launch, compiled but not run, and views of where its results will be."""
    plan, weights, buffers, results = _planned(layers, form)
    calls = list[Any]()
    tiles = tuning.triton_tiles("cuda", sm, operand)
    torch.backends.cudnn.allow_tf32 = operand == torch.float16  # this chooses the operands
    gpu.prepare(plan, lambda *_: tiles, calls.append)(weights, buffers, STRENGTH)
    (call,) = calls
    assert call.operand == operand

    named = triton_launch.kernel_arguments(call, "cuda")
    compiled = _compile(named, sm)
    values = [named[name] for name, type in compiled.src.signature.items() if type != "constexpr"]
    arguments = [value.data_ptr() if isinstance(value, Tensor) else value for value in values]
    arguments += [0, 0]  # Triton's two scratch pointers

    names = (
        "workspace",
        "total",
        "penalties",
        "sums",
        "flat",
        "words",
        "addresses",
        "counters",
    )
    arrays = {name: _bytes(named[name]) for name in names}
    for name in names[:5]:
        arrays[name].fill(POISON)
    if buffers.gradient is None:
        del arrays["flat"]  # it stands for "sums"
    arrays |= {f"weight {index}": _bytes(weight) for index, weight in enumerate(weights)}

    items = [ItemKind(item.kind).name.lower() for item in call.schedule.items(call.batch)]
    ticket = call.counters[call.batch.ticket].data_ptr()
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    launch = Launch(compiled.asm["ptx"], threads, shared, arguments, arrays, ticket, items)
    return launch, results


def expected(layers: Layers, form: Form) -> Results:
    """From the "torch" back end, in float64."""
    exact = [(weight.to(torch.float64, copy=True), own) for weight, own in layers]
    plan, weights, buffers, results = _planned(exact, form)
    pytorch.prepare(plan)(weights, buffers, STRENGTH)
    return results


def _compile(arguments: dict[str, Any], sm: int) -> Any:
    driver = SimpleNamespace(
        get_current_device=lambda: sm,  # Triton keeps one compiler for each device
        get_current_stream=lambda device=0: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )
    triton.runtime.driver.set_active(driver)
    return frame_kernel.warmup(grid=(1,), **arguments)


def _bytes(dense: Tensor) -> Array:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
