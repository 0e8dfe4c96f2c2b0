"""The kernels' entry points.

A block takes one item and ends. Around a loop over items, the compiler would hoist the index
arithmetic of every kind, and spill it.
"""

import triton
import triton.language as tl

from frame_kernels.backends.gpu import items
from frame_kernels.backends.gpu.items import ItemKind, ItemRecord, UnitRecord
from frame_kernels.backends.gpu.triton_kernel.access import Work, fields
from frame_kernels.backends.gpu.triton_kernel.gradient import gradient, weigh
from frame_kernels.backends.gpu.triton_kernel.gram import gram, gram_sum, radius
from frame_kernels.backends.gpu.triton_kernel.hinge import finish, hinge
from frame_kernels.backends.gpu.triton_kernel.narrow import (
    narrow_gradient,
    narrow_gram,
    narrow_pack,
)
from frame_kernels.backends.gpu.triton_kernel.pack import pack, rescale
from frame_kernels.backends.records import LayerRecord

_KINDS = [tl.constexpr(int(kind)) for kind in ItemKind]
PACK, RESCALE, GRAM_PART, GRAM_SUM, GRAM, NARROW_PACK, NARROW_GRAM = _KINDS[:7]
RADIUS, HINGE, WEIGH, GRADIENT, NARROW_GRADIENT, FINISH = _KINDS[7:]
PACK_LINES = tl.constexpr(items.PACK_LINES)
LAYERS_DONE = tl.constexpr(items.LAYERS_DONE)
LAYER_WORDS = tl.constexpr(len(LayerRecord._fields))
UNIT_WORDS = tl.constexpr(len(UnitRecord._fields))
ITEM_WORDS = tl.constexpr(len(ItemRecord._fields))
LAYOUT = tl.constexpr(items.layout())


@triton.jit
def _layer(work: Work) -> LayerRecord:
    records = work.words.to(tl.pointer_type(tl.int64))
    return LayerRecord(*fields(records + work.item.layer * LAYER_WORDS, LAYER_WORDS))


@triton.jit
def _wait(counter: tl.tensor, target: tl.tensor, SPINS: tl.constexpr, TRAP: tl.constexpr) -> None:
    spins = 0
    if tl.atomic_add(counter, 0, sem="acquire") < target:
        # Each acquire empties the L1 cache, which another block is using.
        while (tl.atomic_add(counter, 0, sem="relaxed") < target) & (spins < SPINS):
            spins += 1
        if tl.atomic_add(counter, 0, sem="acquire") < target:  # used, so that it is waited for
            spins = SPINS
    if spins == SPINS:  # a bug must end in an error, never in a hung GPU
        if TRAP != "":
            tl.inline_asm_elementwise(TRAP, "=r", [], tl.int32, is_pure=False, pack=1)
        else:
            tl.static_assert(False, "a wait expired")  # the interpreter checks this when it is run
    tl.debug_barrier()  # one thread acquired; the others' loads must come after it


@triton.jit
def _tile(
    work: Work,
    out: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    if (work.item.kind == GRAM) | (work.item.kind == GRAM_PART):
        gram(work, TILE, DEPTH, OPERAND, SQUARES)
    elif work.item.kind == WEIGH:
        if not SQUARES:
            weigh(work, TILE, OPERAND, SQUARES)
    else:
        out += _layer(work).gradient_start + work.unit.gradient_start
        gradient(work, out, TILE, DEPTH, OPERAND, SQUARES)


@triton.jit(
    do_not_specialize=("items_at", "ticket", "row_count", "has_coefficients", "steps"),
    do_not_specialize_on_alignment=("coefficients",),
)
def frame_kernel(
    words: tl.tensor,
    addresses: tl.tensor,
    workspace: tl.tensor,
    counters: tl.tensor,
    total: tl.tensor,
    penalties: tl.tensor,
    sums: tl.tensor,
    flat: tl.tensor,
    coefficients: tl.tensor,
    items_at: tl.int32,
    ticket: tl.int32,
    row_count: tl.int32,
    has_coefficients: tl.int32,
    steps: tl.int32,
    strength: tl.float64,
    SQUARES: tl.constexpr,
    WEIGHT: tl.constexpr,
    OPERAND: tl.constexpr,
    TILE: tl.constexpr,
    SMALL: tl.constexpr,
    DEPTH: tl.constexpr,
    SPINS: tl.constexpr,
    TRAP: tl.constexpr,
) -> None:
    tl.static_assert(LAYOUT != "")  # puts the records' layout into the key of Triton's cache
    index = tl.atomic_add(counters + ticket, 1, sem="relaxed")  # blocks may start in any order
    item = ItemRecord(*fields(words + items_at + index * ITEM_WORDS, ITEM_WORDS))
    unit = UnitRecord(*fields(words + item.unit_at, UNIT_WORDS))
    work = Work(item, unit, words, workspace, sums, row_count, steps)
    if SQUARES:  # a step goes to the weight; AMD's compiler fails on a choice between pointers
        address = tl.load(addresses + tl.maximum(item.layer, 0))
        flat = tl.where(steps != 0, address, flat.to(tl.int64)).to(flat.dtype)
    if item.after > 0:
        _wait(counters + 1 + item.layer, item.after, SPINS, TRAP)

    if item.kind == GRAM_SUM:
        gram_sum(work, SMALL, SQUARES)
    elif SQUARES and item.kind == WEIGH:  # on small tiles only
        weigh(work, SMALL, OPERAND, SQUARES)
    elif item.size == TILE:
        _tile(work, flat, TILE, DEPTH, OPERAND, SQUARES)
    elif item.size != 0:
        if SMALL != TILE:
            _tile(work, flat, SMALL, DEPTH, OPERAND, SQUARES)
    elif item.kind == RESCALE:
        rescale(work, SMALL, TILE, OPERAND)
    elif item.kind == RADIUS:
        radius(work, SMALL, SQUARES)
    elif item.kind == HINGE:
        given = (coefficients, has_coefficients)
        hinge(work, _layer(work), given, penalties, strength, OPERAND, SQUARES)
    elif item.kind == NARROW_GRAM:
        narrow_gram(work, SQUARES)
    elif item.kind == NARROW_GRADIENT:
        narrow_gradient(work, flat + _layer(work).gradient_start + unit.gradient_start, SQUARES)
    elif item.kind == FINISH:
        finish(work, total)
    else:
        weight = tl.load(addresses + item.layer).to(tl.pointer_type(WEIGHT))
        weight += unit.weight_start
        if item.kind == NARROW_PACK:
            narrow_pack(work, weight)
        elif item.along_lines:
            pack(work, weight, PACK_LINES, TILE, True, OPERAND)
        else:
            pack(work, weight, PACK_LINES // 2, 2 * TILE, False, OPERAND)

    if item.kind < GRADIENT:
        tl.debug_barrier()  # one thread releases, so every warp's stores must come first
        tl.atomic_add(counters + 1 + item.layer, 1, sem="release")
        if item.kind == HINGE:
            tl.atomic_add(counters + LAYERS_DONE, 1, sem="release")


@triton.jit(do_not_specialize=("count",), do_not_specialize_on_alignment=("factor",))
def scale_kernel(flat: tl.tensor, factor: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    """Multiplies a flat gradient in place. A factor of 1, the usual one, costs no pass over it."""
    by, first = tl.load(factor), tl.program_id(0).to(tl.int64) * BLOCK
    if by != 1:
        for start in range(first, count, tl.num_programs(0) * BLOCK):
            at = start // BLOCK * BLOCK + tl.arange(0, BLOCK)
            inside = at < count // 16 * 16  # it is a multiple already; this lets Triton see it
            tl.store(flat + at, tl.load(flat + at, inside) * by, inside)
