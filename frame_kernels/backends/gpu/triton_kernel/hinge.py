"""From row sums to the penalty and its derivatives: the formula of ``csrc/plan.h``."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu.triton_kernel.access import (
    GAINS,
    OWNS,
    REACHES,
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
    itself = (rounded == 1) | (rounded == float("inf"))
    return tl.where(itself, x, tl.log(rounded) * (x / tl.where(itself, 1, rounded - 1)))


@triton.jit
def _rows(
    work: Work,
    gauge: tl.tuple,
    given: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    SQUARES: tl.constexpr,
) -> tl.tuple:
    """Each row's penalty, and its derivatives by the diagonal, the radius and the layer's scale."""
    lower, upper, scale, inverse = gauge
    diagonal = tl.load(work.sums + at, inside, other=0.0)
    radius = tl.load(work.sums + work.row_count + at, inside, other=0.0)
    if SQUARES:
        excess = tl.where(inside, diagonal - lower, 0.0)
        penalty, by_diagonal = excess * excess + radius, 2 * excess
        by_radius = inside.to(radius.dtype)
    else:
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
    by_scale = 0.0 if SQUARES else twice * (above * upper - below * lower - penalty)
    return penalty, by_diagonal, by_radius, by_scale


@triton.jit
def _step(work: Work, centre: tl.tensor, strength: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Each group's a and b, from the sum of its rows' penalties."""
    longest = tl.where(work.unit.taps == 1, 0.75, 1.375) * centre
    length = strength * tl.sqrt(work.unit.taps * squares) / longest
    rate = strength / tl.where(length > 1, length, 1.0)
    return rate, rate / centre


@triton.jit
def _factors(
    work: Work,
    gauge: tl.tuple,
    given: tl.tuple,
    term: tl.tuple,
    step: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    SQUARES: tl.constexpr,
) -> tl.tuple:
    """What multiplies each row itself, and its half of what multiplies an entry or a sign."""
    factor, shift, _ = term
    _penalty, by_diagonal, by_radius, _by_scale = _rows(work, gauge, given, at, inside, SQUARES)
    own, slope = 2 * factor * (by_diagonal + shift), factor * by_radius
    if SQUARES:
        slope *= 2
        if work.steps:  # given coefficients are a and b
            a = tl.where(given[1] != 0, by_diagonal, step[0])
            b = tl.where(given[1] != 0, by_radius, step[1])
            own, slope = a - b * tl.load(work.sums + at, inside, other=0.0), -0.5 * b
    return own, slope


@triton.jit
def _store_factors(
    work: Work,
    layer: LayerRecord,
    gauge: tl.tuple,
    given: tl.tuple,
    term: tl.tuple,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OPERAND: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    """The largest that a factor of a row can be becomes the peak. Only its own group has a say."""
    REAL: tl.constexpr = work.sums.dtype.element_ty
    groups, rows = layer.groups.to(tl.int32), layer.rows.to(tl.int32)
    scales, lanes = row_array(work, SCALES), tl.arange(0, ROWS)[None, :]
    for first_group in range(0, groups, GROUPS):
        group = first_group + tl.arange(0, GROUPS)[:, None]
        first, end = layer.row_start + group * rows + lanes, tl.where(group < groups, rows, 0)
        a, b = tl.zeros([GROUPS, 1], REAL), tl.zeros([GROUPS, 1], REAL)
        if SQUARES:  # noqa: SIM102
            if (work.steps != 0) & (given[1] == 0):
                squares = tl.zeros([GROUPS, ROWS], REAL)
                for start in range(0, rows, ROWS):
                    squares += _rows(work, gauge, given, first + start, start + lanes < end, True)[
                        0
                    ]
                a, b = _step(work, gauge[0], term[2], tl.sum(squares, 1, keep_dims=True))
        top_scale, top_product = tl.zeros([GROUPS, ROWS], REAL), tl.zeros([GROUPS, ROWS], REAL)
        if tl.float16 == OPERAND:
            for start in range(0, rows, ROWS):
                scale = tl.load(scales + first + start, start + lanes < end, other=0.0)
                slope = _factors(
                    work, gauge, given, term, (a, b), first + start, start + lanes < end, SQUARES
                )[1]
                top_scale = tl.maximum(top_scale, scale)
                top_product = tl.maximum(top_product, tl.abs(slope) * scale)
        tops = (tl.max(top_scale, 1, keep_dims=True), tl.max(top_product, 1, keep_dims=True))
        for start in range(0, rows, ROWS):
            at, inside = first + start, start + lanes < end
            own, slope = _factors(work, gauge, given, term, (a, b), at, inside, SQUARES)
            gain = tl.full([GROUPS, ROWS], 1, REAL)
            if tl.float16 == OPERAND:
                limit = tl.abs(own) * tl.load(scales + at, inside, other=0.0)
                others = tl.abs(slope) * tops[0] + tops[1]
                if SQUARES:
                    others *= tl.load(row_array(work, REACHES) + at, inside, other=0.0)
                gain = 1 / tl.maximum(tl.maximum(limit, others) / PEAK, 2.0**-120)
            tl.store(row_array(work, OWNS) + at, own, inside)
            tl.store(row_array(work, SLOPES) + at, slope, inside)
            tl.store(row_array(work, GAINS) + at, gain, inside)


@triton.jit
def hinge(
    work: Work,
    layer: LayerRecord,
    given: tl.tuple,
    penalties: tl.tensor,
    strength: tl.tensor,
    OPERAND: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    count = (layer.groups * layer.rows).to(tl.int32)
    lanes = tl.arange(0, BLOCK)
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
    for start in range(0, count, BLOCK):
        row_penalty, _, _, by_scale = _rows(
            work, gauge, given, first + start, start + lanes < count, SQUARES
        )
        row_penalties += row_penalty
        by_scales += by_scale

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

    if work.unit.differentiate:
        terms = (factor, shift, tl.full([], strength, REAL))
        if layer.rows == 1:
            _store_factors(work, layer, gauge, given, terms, BLOCK, 1, OPERAND, SQUARES)
        elif (layer.groups == 1) | (layer.rows >= BLOCK // 4):
            _store_factors(work, layer, gauge, given, terms, 1, BLOCK, OPERAND, SQUARES)
        else:
            _store_factors(work, layer, gauge, given, terms, BLOCK // 8, 16, OPERAND, SQUARES)


@triton.jit
def finish(work: Work, total: tl.tensor) -> None:
    terms, count = tl.zeros([BLOCK], total.dtype.element_ty), work.item.after
    for start in range(0, count, BLOCK):
        layer = start + tl.arange(0, BLOCK)
        terms += tl.load(row_array(work, TERMS) + layer, layer < count, other=0.0)
    tl.store(total, tl.sum(terms))
