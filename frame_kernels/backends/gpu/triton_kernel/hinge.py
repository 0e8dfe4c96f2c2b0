"""From row sums to the penalty and its derivatives: the formula of ``csrc/plan.h``."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu.triton_kernel.access import (
    GAINS,
    OWNS,
    SCALES,
    SLOPES,
    TERMS,
    Work,
    row_array,
)
from frame_kernels.backends.records import LayerRecord
from frame_kernels.core import reference

LEAST_SCALE = tl.constexpr(reference.LEAST_SCALE)
PEAK = tl.constexpr(2.0**14)  # float16 factors are scaled up to here, far from subnormals
BLOCK = tl.constexpr(512)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float64, bitcast=True)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x  # its error cancels in the quotient
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / tl.where(rounded == 1, 1, rounded - 1)))


@triton.jit
def _rows(
    work: Work, gauge: tl.tuple, given: tl.tuple, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Each row's penalty, and its derivatives by the diagonal, the radius and the layer's scale."""
    lower, upper, scale, inverse = gauge
    diagonal = tl.load(work.sums + at, inside, other=0.0)
    radius = tl.load(work.sums + work.row_count + at, inside, other=0.0)
    below = (diagonal - radius - lower * scale) * inverse
    above = (upper * scale - diagonal - radius) * inverse
    below = tl.where(lower == 0, 0.0, below)
    below = tl.where((below > 0) | ~inside, 0.0, below)  # this way round, a NaN stays
    above = tl.where((above > 0) | ~inside, 0.0, above)
    penalty, twice = below * below + above * above, 2 * inverse
    by_diagonal, by_radius = twice * (below - above), -twice * (below + above)
    coefficients, has_coefficients = given
    if has_coefficients:
        by_diagonal = tl.load(coefficients + at, inside, other=0.0)
        by_radius = tl.load(coefficients + work.row_count + at, inside, other=0.0)
    return penalty, by_diagonal, by_radius, twice * (above * upper - below * lower - penalty)


@triton.jit
def hinge(
    work: Work,
    layer: LayerRecord,
    given: tl.tuple,
    penalties: tl.tensor,
    strength: tl.tensor,
    OPERAND: tl.constexpr,
) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    count = (layer.groups * layer.rows).to(tl.int32)
    lanes, scales = tl.arange(0, BLOCK), row_array(work, SCALES)
    first = layer.row_start + lanes
    lower, upper, rows = _real(layer.lower), _real(layer.upper), count.to(REAL)
    middle = ((lower + upper) / 2).to(REAL)

    scale, inverse = tl.full([], 1, REAL), tl.full([], 1, REAL)
    if layer.follows != 0:
        diagonals = tl.zeros([BLOCK], REAL)
        for start in range(0, count, BLOCK):
            diagonals += tl.load(work.sums + first + start, start + lanes < count, other=0.0)
        scale = tl.sum(diagonals) / rows / middle
        inverse = 1 / (scale + tl.full([], LEAST_SCALE, REAL))
    gauge = (lower.to(REAL), upper.to(REAL), scale, inverse)

    row_penalties, by_scales = tl.zeros([BLOCK], REAL), tl.zeros([BLOCK], REAL)
    top_scales, top_products = tl.zeros([BLOCK], REAL), tl.zeros([BLOCK], REAL)
    for start in range(0, count, BLOCK):
        at, inside = first + start, start + lanes < count
        row_scale = tl.load(scales + at, inside, other=0.0)
        row_penalty, _, by_radius, by_scale = _rows(work, gauge, given, at, inside)
        row_penalties += row_penalty
        by_scales += by_scale
        top_scales = tl.maximum(top_scales, row_scale)
        top_products = tl.maximum(top_products, tl.abs(by_radius) * row_scale)

    penalty, share = tl.sum(row_penalties) / rows, _real(layer.share).to(REAL)
    shared, coefficient = share * penalty, (strength * _real(layer.pull)).to(REAL)
    term = coefficient * tl.where(layer.ceiling != 0, _log1p(shared), shared)
    tl.store(penalties + work.item.layer, penalty)
    tl.store(row_array(work, TERMS) + work.item.layer, term)
    factor = coefficient * share / tl.where(layer.ceiling != 0, 1 + shared, 1.0) / rows
    factor = tl.where(given[1] != 0, 1.0, factor)
    shift = tl.where(
        (layer.follows != 0) & (given[1] == 0), tl.sum(by_scales) / (rows * middle), 0.0
    )

    top_scale, top_product = tl.max(top_scales), tl.abs(factor) * tl.max(top_products)
    for start in range(0, count * work.unit.differentiate, BLOCK):
        at, inside = first + start, start + lanes < count
        _, by_diagonal, by_radius, _ = _rows(work, gauge, given, at, inside)
        own, slope = 2 * factor * (by_diagonal + shift), factor * by_radius
        gain = tl.full([BLOCK], 1, REAL)
        if tl.float16 == OPERAND:  # the largest that a factor of the row can be becomes the peak
            limit = tl.abs(own) * tl.load(scales + at, inside, other=0.0)
            limit = tl.maximum(limit, tl.abs(slope) * top_scale + top_product)
            gain = 1 / tl.maximum(limit / PEAK, 2.0**-120)
        tl.store(row_array(work, OWNS) + at, own, inside)
        tl.store(row_array(work, SLOPES) + at, slope, inside)
        tl.store(row_array(work, GAINS) + at, gain, inside)


@triton.jit
def finish(work: Work, total: tl.tensor) -> None:
    terms, count = tl.zeros([BLOCK], total.dtype.element_ty), work.item.after
    for start in range(0, count, BLOCK):
        layer = start + tl.arange(0, BLOCK)
        terms += tl.load(row_array(work, TERMS) + layer, layer < count, other=0.0)
    tl.store(total, tl.sum(terms))
