"""A small job with every kind of GPU work item, and its result from the dense matrix."""

import torch

from frame_kernels.core.job import DEFAULT_BOUNDS, Job, LayerSpec
from frame_kernels.core.plan import make_plan
from frame_kernels.core.validation import checked_geometry
from tests import oracle
from tests.oracle import Case

STRENGTH = 0.5


class Mixed:
    def __init__(self, tile, dtype=torch.float32, device="cpu", wide=False):
        self.cases = [
            Case((tile + 3, tile + 5)),
            Case((6, 3, 3), stride=2, groups=2),
            Case((35, 1, 2, 2), groups=35),
            *[Case((3, 20000))] * wide,  # its columns are split into parts
        ]
        self.weights = [case.integers(dtype=dtype).to(device) for case in self.cases]
        specs = tuple(
            LayerSpec(str(case), checked_geometry(weight, **case.options), DEFAULT_BOUNDS)
            for case, weight in zip(self.cases, self.weights, strict=True)
        )
        self.plan = make_plan(Job(specs, "sum", "auto"), self.weights, [True] * len(specs))

    def error(self, buffers):
        """The worst of each layer's penalty and gradient, and the total; NaN if any is."""
        errors, total = [], 0
        for index, case in enumerate(self.cases):
            value, gradient = oracle.expected(self.weights[index], case)
            ours = self.plan.layers[index].gradient_in(buffers.gradient)
            errors += [oracle.error(buffers.penalties[index], value)]
            errors += [oracle.error(ours, STRENGTH * gradient)]
            total += STRENGTH * value
        return torch.tensor([*errors, oracle.error(buffers.total, total)]).max().item()
