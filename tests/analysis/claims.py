"""Holds every claim about a random layer against the SVD of the module's own Jacobian.

CI runs a part; ``python -m tests.analysis.claims 20000`` runs that many.
"""

import collections
import math
import random
import sys
import warnings

import torch
from torch import nn

import frame_kernels as fk
from tests.jacobians import jacobian


def random_case(seed):
    """A layer, and a size that it runs on."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        layer, size = _draw(rng)
        try:
            layer(torch.zeros(1, layer.in_channels, *size, dtype=torch.float64))
        except RuntimeError:
            continue
        # Near a tight frame the interval is narrow, so any effect of a border leaves it.
        if noise := rng.choice([0, 1e-3, 1e-3, 0.05]):
            fk.init_tight_frame_(layer, (1, 1))
            rolled = layer.weight.data.roll(rng.randint(0, 4), -1)
            layer.weight.data = rolled + noise * torch.randn_like(rolled)
        elif rng.random() < 0.3:
            layer.weight.data.abs_()  # every copy of a pixel then adds up
        return layer, size


def _draw(rng):
    axes = rng.choice([1, 1, 1, 1, 2, 2, 3])
    mode = rng.choice(["zeros"] * 3 + ["circular"] * 2 + ["reflect", "replicate"])
    transposed = mode == "zeros" and rng.random() < 0.4
    kernel = [rng.randint(1, [8, 3, 2][axes - 1]) for _ in range(axes)]
    stride = [rng.choice([[1, 2, 3, 4], [1, 1, 2], [1, 1, 2]][axes - 1]) for _ in range(axes)]
    dilation = [rng.choice([1, 1, 1, 2, 3][: 6 - axes]) for _ in range(axes)]
    spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    style = rng.randrange(5)
    padding = [
        [0, span // 2, span // 2, max(0, span + 1 - s), rng.randint(0, span + 1)][style]
        for span, s in zip(spans, stride, strict=True)
    ]
    options = {"padding_mode": mode}
    if transposed:
        pairs = zip(stride, dilation, strict=True)
        options = {"output_padding": [rng.randrange(max(pair)) for pair in pairs]}
    elif max(stride) == 1 and rng.random() < 0.3:
        padding = "same"
    groups = rng.choice([1, 1, 2])
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(
        *(
            groups * rng.randint(1, 2),
            groups * rng.choice([1, 2, 3, 5, 9]),
            kernel,
            stride,
            padding,
        ),
        dilation=dilation,
        groups=groups,
        dtype=torch.float64,
        **options,
    )
    size = [rng.randint(1, [2 * span + 12, span + 4, 4][axes - 1]) for span in spans]
    if rng.random() < 0.4 and not transposed:
        size = [-(-n // s) * s for n, s in zip(size, stride, strict=True)]
    return layer, size


def check(seed):
    """Returns what was claimed, and whether the unbounded grid's bounds would have been false."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        layer, size = random_case(seed)
        matrix = jacobian(layer, size)
    case = f"seed {seed}: {layer} on {size}"
    values = torch.linalg.svdvals(matrix).square()
    least, most = values[-1].item(), values[0].item()
    slack = 1e-13 * max(most, 1)  # of the SVD and of the Jacobian
    for bounds in (
        fk.certified_bounds(layer),
        fk.certified_bounds(layer, size),
        fk.certified_bounds(layer, size, tolerance=1e-2),
        fk.certified_bounds(layer, size, method="gershgorin"),
    ):
        assert bounds.lower - slack <= least and most <= bounds.upper + slack, (case, bounds)

    x = torch.randn(2, layer.in_channels, *size, dtype=torch.float64)
    row = fk.frame_report(layer, x, bounds=(0.9, 1.1), spectra=False).layers[0]
    assert least >= row.lower - slack or row.holds != "both", case
    assert most <= row.upper + slack or row.holds == "neither", case
    assert most <= row.lipschitz**2 + slack, case
    assert row.condition is None or most <= row.condition * least + slack, case
    assert not row.inside or 0.9 <= least <= most <= 1.1, case
    if layer.weight.all():
        assert row.skips_pixels == (not matrix.any(int(layer.transposed)).all()), case
    injective = least > 1e-20 and len(matrix) >= matrix.shape[1]
    assert not (row.loses_dimensions and injective), case
    assert injective or row.loses_dimensions or row.condition is None, case

    # Without the rows and columns that are zero whatever the weight.
    used = matrix[matrix.any(1)][:, matrix.any(0)]
    singular = torch.linalg.svdvals(used)
    condition = (singular[0] / singular[-1]).item() if used.numel() else math.inf
    try:
        with torch.no_grad():
            recovered = fk.reconstruct(layer, layer(x), size)
    except fk.NotAFrameError:
        assert condition > 100, case
    else:
        wanted = x.flatten(1) @ (torch.linalg.pinv(matrix) @ matrix)
        assert (recovered.flatten(1) - wanted).abs().max() < 1e-11 * condition**2 < 1e5, case
    return row.holds, row.reason, least < row.lower - 1e-9, most > row.upper + 1e-9


if __name__ == "__main__":
    counts = collections.Counter(check(seed)[:2] for seed in range(int(sys.argv[1])))
    print(
        *(f"{count:6}  {holds}: {why}" for (holds, why), count in sorted(counts.items())), sep="\n"
    )
