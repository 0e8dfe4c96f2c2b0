"""Which of Gershgorin's bounds survive what a layer does at the borders of its input.

The bounds are for an unbounded grid, and a circular one only samples its spectrum. Dropping inputs
or outputs keeps the upper bound. It keeps the lower one if they are on the Gram's own side, since
the Gram is then a principal submatrix. Reading a pixel twice keeps neither.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from frame_kernels.core.geometry import Bank, spans
from frame_kernels.core.modules import overrides_forward, padding_of
from frame_kernels.model.layer import Layer

Holds = Literal["neither", "upper", "both"]
_STRENGTH: tuple[Holds, ...] = ("neither", "upper", "both")


class Guarantee(NamedTuple):
    holds: Holds
    reason: str  # empty where the layer has the very spectrum of a circular grid


def guarantee(layer: Layer, bank: Bank, sizes: Sequence[Sequence[int]]) -> Guarantee:
    """What holds for inputs of each of these sizes, or of any size if none is given."""
    module = layer.module
    if overrides_forward(module):
        return Guarantee("neither", "its class has its own forward, which may pad or rescale")
    verdicts = [Guarantee("both", "")]
    axes = zip(padding_of(module), spans(bank, layer.geometry), layer.geometry.stride, strict=True)
    for axis, (padding, span, stride) in enumerate(axes):
        if not any(padding):
            if bank.taps[axis] > 1:
                verdicts.append(_cropped(bank, "no padding"))
        elif module.padding_mode == "zeros":
            verdicts.append(Guarantee("upper", "zero padding"))
        elif module.padding_mode != "circular":
            verdicts.append(Guarantee("neither", f"{module.padding_mode} padding"))
        elif sum(padding) > span:
            verdicts.append(Guarantee("neither", "circular padding that wraps more than once"))
        elif stride > 1 and (not sizes or any(size[axis] % stride for size in sizes)):
            reason = "circular padding, on a size that is not known to be a multiple of the stride"
            verdicts.append(Guarantee("neither", reason))
        elif sum(padding) <= span - stride:
            verdicts.append(_cropped(bank, "circular padding that does not wrap fully"))
    return min(verdicts, key=lambda verdict: (_STRENGTH.index(verdict.holds), not verdict.reason))


def skips_pixels(layer: Layer, bank: Bank, sizes: Sequence[Sequence[int]]) -> bool:
    """Whether some pixels meet no tap: between the windows, or beyond the last one."""
    geometry = layer.geometry
    if bank.phases != geometry.stride:
        return True
    if geometry.transposed or overrides_forward(layer.module):
        return False
    axes = zip(padding_of(layer.module), spans(bank, geometry), geometry.stride, strict=True)
    return any(
        (size[axis] + before + after - span - 1) % stride > after
        for axis, ((before, after), span, stride) in enumerate(axes)
        for size in sizes
    )


def _cropped(bank: Bank, reason: str) -> Guarantee:
    """Some of the filters' positions are missing, and every other one has its whole window."""
    return Guarantee("upper" if bank.rows_are_channels else "both", reason)
