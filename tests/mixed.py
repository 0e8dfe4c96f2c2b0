"""A small job with every kind of GPU work item, and its result from the dense matrix."""

import torch

from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import DEFAULT_BOUNDS, Job, LayerSpec
from frame_kernels.core.plan import make_plan
from frame_kernels.core.validation import checked_geometry
from tests import oracle
from tests.oracle import Case

STRENGTH = 0.5
FORMS = ["hinge", "distance", "step"]


def newton_schulz(weight, case, centre):
    """What a step of strength 1/2 adds."""
    taps = bank_of(case.shape, checked_geometry(weight, **case.options)).tap_count
    length = (taps * oracle.distances(weight, case, centre)).sqrt() / centre
    rate = 0.5 / (length / (1.5 if taps == 1 else 2.75)).clamp(min=1)
    return oracle.change(weight, case, rate, rate / centre)


def mean_distance(weight, case, centre):
    """R of the forms "distance" and "step", and its gradient."""
    weight = weight.cpu().double()
    rows = len(oracle.row_sums(weight, case)[0])
    return oracle.value_and_gradient(
        lambda w: oracle.distances(w, case, centre).sum() / rows, weight
    )


def outputs(call):
    """The workspace of a GPU launch, and the buffers that it writes."""
    return [call.workspace, *(buffer for buffer in call.buffers[:4] if buffer is not None)]


class Mixed:
    def __init__(self, tile, dtype=torch.float32, device="cpu", wide=False, form="hinge"):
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
        self.plan = make_plan(Job(specs, "sum", "auto", form), self.weights, [True] * len(specs))
        self._before = [weight.to("cpu", copy=True) for weight in self.weights]

    def buffers(self):
        return self.plan.buffers(gradient=self.plan.form != "step")

    def error(self, buffers):
        """The worst of each layer's penalty and gradient or step, and the total; NaN if any is."""
        errors, total = [], 0
        for index, (case, weight) in enumerate(zip(self.cases, self._before, strict=True)):
            if self.plan.form == "hinge":
                value, gradient = oracle.expected(weight, case)
            else:
                value, gradient = mean_distance(weight, case, DEFAULT_BOUNDS.lower)
            if self.plan.form == "step":
                ours = self.weights[index].cpu() - weight
                wanted = newton_schulz(weight, case, DEFAULT_BOUNDS.lower)
            else:
                ours = self.plan.layers[index].gradient_in(buffers.gradient)
                wanted = STRENGTH * gradient
            errors += [oracle.error(buffers.penalties[index], value), oracle.error(ours, wanted)]
            total += STRENGTH * value
        return torch.tensor([*errors, oracle.error(buffers.total, total)]).max().item()
