"""The work in the GPU plans and their host time, with no GPU: ``python -m bench.gpu_plans``."""

import argparse
from functools import partial
from unittest import mock

import torch

import frame_kernels as fk
from bench.common import measure
from bench.common.models import MODELS
from bench.common.tables import markdown, milliseconds
from frame_kernels.backends import cpu
from frame_kernels.backends.gpu import cuda, triton_launch, tuning
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu.items import ItemKind, ItemRecord, UnitRecord
from frame_kernels.backends.gpu.layer_work import is_narrow, multiplications
from frame_kernels.backends.gpu.schedule import make_schedule
from frame_kernels.core.plan import make_plan, round_up
from frame_kernels.runtime import parts


def counts(name: str) -> dict[str, object]:
    regularizer = fk.FrameRegularizer(MODELS[name]())
    weights = regularizer._weights()
    plan = make_plan(regularizer._job, weights, [True] * len(weights))
    schedule = make_schedule(plan, tuning.LARGE, torch.float16, gradient=True)
    items = [item for batch in schedule.batches for item in schedule.items(batch)]
    done = sum(_multiplications(item, schedule.unit_of(item)) for item in items)
    banks = [layer.bank for layer in plan.layers if not is_narrow(layer.bank)]
    useful = sum(map(multiplications, banks))
    return {
        "Model": name,
        "Items": f"{len(items):,}",
        "Tile GFLOP": f"{2 * done / 1e9:,.1f}",
        "Padding": f"{1 - useful / done:.0%}",
        "Weights, MB": f"{sum(weight.nbytes for weight in weights) / 1e6:.0f}",
        "Workspace, MB": f"{schedule.workspace / 1e6:,.0f}",
    }


def _multiplications(item: ItemRecord, unit: UnitRecord) -> int:
    if item.kind in (ItemKind.GRAM, ItemKind.GRAM_PART):
        columns = min(unit.span, unit.columns - item.part * unit.span)
        return item.size**2 * item.length * round_up(columns, tuning.LARGE.depth)
    if item.kind == ItemKind.GRADIENT:
        return item.size**2 * unit.taps * round_up(unit.rows, item.length)
    return 0


def host_time(name: str) -> dict[str, object]:
    """The whole path on CPU tensors, up to the kernel's arguments; nothing is launched."""
    model = MODELS[name]()
    regularizer = fk.FrameRegularizer(model)
    weights = regularizer._weights()
    stubs = {
        "triton": lambda call: triton_launch.kernel_arguments(call, "cuda"),
        "cuda": cuda.kernel_arguments,
    }
    row: dict[str, object] = {"Host ms": name}
    for backend, stub in stubs.items():
        prepare = partial(gpu.prepare, tiles_for=lambda *_: tuning.LARGE, run=stub)
        with (
            mock.patch.object(cpu, "prepare", prepare),
            mock.patch.object(parts, "_cache", {}),
        ):
            calls: dict[str, measure.Call] = {
                "forward": regularizer,
                "with backward": lambda: torch.autograd.grad(regularizer(), weights),
            }
            times = measure.compare(calls, seconds=1)
        row |= {f"{backend}, {key}": milliseconds(time) for key, time in times.items()}
    gradients = [torch.zeros_like(weight) for weight in weights]

    class Nothing(torch.autograd.Function):
        """What autograd itself costs for this many weights."""

        forward = staticmethod(lambda ctx, *weights: torch.empty(()))
        backward = staticmethod(lambda ctx, upstream: tuple(gradients))

    calls = {"empty Function": lambda: torch.autograd.grad(Nothing.apply(*weights), weights)}
    return row | {key: milliseconds(time) for key, time in measure.compare(calls, 1).items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(markdown([counts(name) for name in MODELS]), end="\n\n")
    print(measure.hardware(), end="\n\n")
    print(markdown([host_time(name) for name in ("Tiny", "ResNet-34", "ResNet-50")]))


if __name__ == "__main__":
    main()
