"""Runs the Triton kernel's compiled PTX on the CPU, checks its results and counts its work."""

import argparse
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frame_kernels.core.job import Form
from tests.ptx import adapters
from tests.ptx.interpreter import run
from tests.ptx.machine import Cells
from tests.ptx.memory import Fault
from tests.ptx.syntax import Unsupported


class Layer(NamedTuple):
    shape: tuple[int, ...]
    options: dict[str, Any] = {}  # noqa: RUF012
    channels_last: bool = False


CASES = {
    "conv3x3": [Layer((128, 128, 3, 3))],
    "strided": [Layer((96, 40, 3, 3), {"stride": 2})],
    "linear": [Layer((256, 384))],
    "thin": [Layer((5, 11000))],
    "depthwise": [Layer((70, 1, 3, 3), {"groups": 70}), Layer((3, 1, 7, 7), {"groups": 3})],
    "ragged": [
        Layer((131, 133, 2)),
        Layer((21, 9, 3, 2), {"groups": 3}, channels_last=True),
        Layer((5, 7, 4, 3), {"stride": 2, "transposed": True}),
        Layer((6, 5, 2, 1, 2), {"dilation": 2}),
        Layer((1, 3)),
    ],
    "small": [
        Layer((100, 120)),
        Layer((50, 110, 2)),
        Layer((21, 9, 3, 2), {"groups": 3}),
        Layer((5, 7, 4, 3), {"stride": 2, "transposed": True}),
        Layer((3, 1, 3, 3), {"groups": 3}),
    ],
}
DEFAULT_CASES: dict[Form, list[str]] = {
    "hinge": [name for name in CASES if name != "small"],
    "distance": ["small"],
    "step": ["small"],
}
# By operand, for values and for gradients. Only the gradient has operands that are rounded.
TOLERANCES = {"float16": (1e-5, 1e-3), "float32": (1e-5, 1e-5), "float64": (1e-12, 1e-12)}
COLUMNS = {
    "instructions": "instr",
    "mma": "mma",
    "load_requests": "loads",
    "load_sectors": "sectors",
    "load_fewest": "least",
    "store_requests": "stores",
    "store_sectors": "sectors",
    "store_fewest": "least",
    "bank_conflicts": "conflicts",
}


def weight_of(layer: Layer, dtype: torch.dtype) -> Tensor:
    """Small integers times powers of two, so rounding flips no sign and scales still differ."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-3, 4, layer.shape, generator=generator).double()
    for axis in (0, 1):
        shape = [size if index == axis else 1 for index, size in enumerate(layer.shape)]
        weight *= 2.0 ** -torch.randint(0, 3, shape, generator=generator)
    weight *= 2.0 ** -round(math.log2(weight[0].numel()) / 2)  # diagonals near the bounds
    layout = torch.channels_last if layer.channels_last else torch.contiguous_format
    return weight.to(dtype).contiguous(memory_format=layout)


def error(actual: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest difference, relative to its tensor's largest entry; NaN if any entry is."""
    pairs = zip(actual, wanted, strict=True)
    return torch.stack([(a - w).abs().max() / w.abs().max() for a, w in pairs]).max().item()


def check(name: str, form: Form, options: argparse.Namespace) -> bool:
    dtype = torch.float64 if options.precision == "float64" else getattr(torch, options.weights)
    layers = [(weight_of(layer, dtype), layer.options) for layer in CASES[name]]
    before = [weight.double().clone() if form == "step" else 0 for weight, _ in layers]
    wanted = adapters.expected(layers, form)
    launch, ours = adapters.prepare(layers, form, options.arch, getattr(torch, options.precision))
    try:
        cells = run(launch, options.blocks)
    except (Fault, Unsupported) as problem:
        print(f"\n{name}, {form}: FAILED, {problem}")
        return False
    value = error(*([r.total, *r.penalties, *r.sums] for r in (ours, wanted)))
    gradient = error(
        *([x - old for x, old in zip(r.written, before, strict=True)] for r in (ours, wanted))
    )
    limits = TOLERANCES[options.precision]
    passed = value <= limits[0] and gradient <= limits[1]
    verdict = "ok" if passed else "FAILED, mismatch"
    print(f"\n{name}, {form}: {verdict}, value error {value:.1e}, gradient error {gradient:.1e}")
    report(cells, Counter(launch.items), options.lines)
    return passed


def report(cells: Cells, items: Counter[str], lines: int) -> None:
    def row(label: str, number: object, entries: Sequence[object]) -> None:
        print(f"{label:<15}{number:>5}", *(f"{entry:>9}" for entry in entries))

    by_kind: defaultdict[str, dict[str, Counter[str]]] = defaultdict(dict)
    for (kind, line), cell in cells.items():
        by_kind[kind][line] = cell
    row("kind", "items", list(COLUMNS.values()))
    for kind, number in items.items():
        total = sum(by_kind[kind].values(), Counter[str]())
        row(kind, number, [total[key] for key in COLUMNS])
        ranked = sorted(by_kind[kind].items(), key=lambda entry: -_weight(entry[1]))
        for line, cell in ranked[:lines]:
            row("", "", [*(cell[key] for key in COLUMNS), f" {line}"])
    total = sum(cells.values(), Counter[str]())
    row("all", items.total(), [total[key] for key in COLUMNS])


def _weight(cell: Counter[str]) -> int:
    """Only to rank source lines: an instruction, a sector and a conflict count the same."""
    keys = ("instructions", "load_sectors", "store_sectors", "bank_conflicts")
    return sum(cell[key] for key in keys)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arch", type=int, choices=[75, 80, 86, 89, 90], default=90)
    add(
        "--case",
        choices=CASES,
        action="append",
        help="may be repeated; by default, all for the hinge and small for the others",
    )
    add("--form", choices=DEFAULT_CASES, action="append", help="may be repeated; by default, all")
    add("--precision", choices=TOLERANCES, default="float16", help="of the products' operands")
    add("--weights", choices=["float32", "float16", "bfloat16"], default="float32")
    add("--blocks", type=int, choices=range(1, 9), default=2, help="resident at once")
    add("--lines", type=int, default=0, help="source lines to list for each kind, costliest first")
    options = parser.parse_args()
    if options.precision == "float64" and options.weights != "float32":
        parser.error("--precision float64 sets the weights' type too; leave out --weights")
    print(f"Triton {adapters.TRITON_VERSION}, sm_{options.arch}, {options.precision} operands")
    forms = options.form or list(DEFAULT_CASES)
    if options.weights != "float32":  # a step takes no others
        forms = [form for form in forms if form != "step"]
        if not forms:
            parser.error("--form step needs float32 or float64 weights")
    runs = [(name, form) for form in forms for name in options.case or DEFAULT_CASES[form]]
    failed = [f"{name} ({form})" for name, form in runs if not check(name, form, options)]
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
