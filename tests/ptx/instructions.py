"""What each instruction does, apart from branches and matrices.

A decoder is chosen by a pattern for the whole opcode, so an unknown modifier raises too.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tests.ptx.machine import TYPES, Active, Atomic, Machine, Step, listed
from tests.ptx.memory import IN_FLIGHT, POISON, Array, Fault
from tests.ptx.syntax import Instruction, Unsupported

Decoder = Callable[..., Step]  # takes the machine, the instruction and the pattern's groups
_DECODERS: dict[str, Decoder] = {}

INTEGER, FLOAT = r"([bus](?:16|32|64))", r"(f32|f64)"
NUMBER, BITS = r"([bus](?:16|32|64)|f32|f64)", r"(b16|b32|b64|pred)"
_HINTS = r"(?:\.(?:c[agsv]|L[12]::\w+))*"  # for caches, which are not modelled
_SPACE = rf"(?:\.(global|shared|local)(?:::cta)?)?{_HINTS}"  # Triton omits only .local


def decodes(pattern: str) -> Callable[[Decoder], Decoder]:
    return lambda decoder: _DECODERS.setdefault(pattern, decoder)


def decode(machine: Machine, instruction: Instruction) -> Step:
    decoder, groups = _decoder(instruction.opcode)
    return decoder(machine, instruction, *groups)


@functools.cache
def _decoder(opcode: str) -> tuple[Decoder, tuple[str | None, ...]]:
    for pattern, decoder in _DECODERS.items():
        if found := re.fullmatch(pattern, opcode):
            return decoder, found.groups()
    raise Unsupported(f"unknown instruction {opcode}")


def _apply(m: Machine, i: Instruction, function: Callable[..., Any], *types: str) -> Step:
    """`types` are those of the result and of each source."""
    if len(types) != len(i.operands):
        raise Unsupported(f"{i.opcode} with {len(i.operands)} operands")
    target = m.target(i.operands[0], types[0])
    sources = [m.source(*pair) for pair in zip(i.operands[1:], types[1:], strict=True)]
    return lambda active: np.copyto(target, function(*sources), "unsafe", active)


def _fma(a: Array, b: Array, c: Array) -> Array:
    return a.astype(np.float64 if a.itemsize == 4 else np.longdouble) * b + c


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**-126, np.copysign(0, values), values)


def _least_size(a: Array, b: Array) -> Array:
    size = np.fmin(np.abs(a), np.abs(b))
    return np.where(np.signbit(a) ^ np.signbit(b), -size, size)


def _high(a: Array, b: Array) -> Array:
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def _permute(a: Array, b: Array, selector: Array) -> Array:
    nibbles = selector[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(np.stack([a, b], 1).view(np.int8), nibbles & 7, 1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]


def _plain(sources: int, function: Callable[..., Any]) -> Decoder:
    return lambda m, i, type: _apply(m, i, function, *[type] * (sources + 1))


_DECODERS |= {
    rf"add(?:\.rn)?\.{NUMBER}": _plain(2, np.add),
    rf"sub(?:\.rn)?\.{NUMBER}": _plain(2, np.subtract),
    rf"mul(?:\.rn|\.lo)?\.{NUMBER}": _plain(2, np.multiply),
    rf"mul\.hi\.{INTEGER}": _plain(2, _high),
    rf"mad\.lo\.{INTEGER}": _plain(3, lambda a, b, c: a * b + c),
    rf"fma\.rn\.{FLOAT}": _plain(3, _fma),
    r"fma\.rn\.ftz\.(f32)": _plain(3, lambda *x: _flushed(_fma(*map(_flushed, x)))),
    rf"div\.{INTEGER}": _plain(2, lambda a, b: (a - np.fmod(a, b)) // b),
    rf"rem\.{INTEGER}": _plain(2, np.fmod),
    rf"div\.(?:rn|full|approx)\.{FLOAT}": _plain(2, np.divide),
    rf"rcp\.(?:rn|approx)\.{FLOAT}": _plain(1, np.reciprocal),
    r"rcp\.approx\.ftz\.(f64)": _plain(1, np.reciprocal),  # the first guess in a logarithm
    rf"sqrt\.(?:rn|approx)\.{FLOAT}": _plain(1, np.sqrt),
    r"sqrt\.approx\.ftz\.(f32)": _plain(1, lambda a: np.sqrt(_flushed(a))),
    rf"abs\.{NUMBER}": _plain(1, np.abs),
    rf"neg\.{NUMBER}": _plain(1, np.negative),
    rf"min\.{NUMBER}": _plain(2, np.fmin),
    r"min\.xorsign\.abs\.(f32)": _plain(2, _least_size),
    rf"max\.{NUMBER}": _plain(2, np.fmax),
    rf"and\.{BITS}": _plain(2, np.bitwise_and),
    rf"or\.{BITS}": _plain(2, np.bitwise_or),
    rf"xor\.{BITS}": _plain(2, np.bitwise_xor),
    rf"not\.{BITS}": _plain(1, np.invert),
    r"prmt\.(b32)": _plain(3, _permute),
    r"cvta\.local\.(u64)": _plain(1, np.asarray),
}


@decodes(r"add\.s16x2")
def _add_pairs(m: Machine, i: Instruction) -> Step:
    def add(a: Array, b: Array) -> Array:
        return (a + b & 0xFFFF) | ((a >> 16) + (b >> 16) << 16)

    return _apply(m, i, add, "u32", "u32", "u32")


@decodes(r"(mul|mad)\.wide\.([us])(16|32)")
def _wide(m: Machine, i: Instruction, name: str, sign: str, bits: str) -> Step:
    narrow, wide = sign + bits, f"{sign}{2 * int(bits)}"
    types = [wide, narrow, narrow] + [wide] * (name == "mad")
    return _apply(m, i, lambda a, b, c=0: a.astype(TYPES[wide]) * b + c, *types)


@decodes(rf"(shl|shr)\.{INTEGER}")
def _shift(m: Machine, i: Instruction, name: str, type: str) -> Step:
    shift = np.left_shift if name == "shl" else np.right_shift  # these saturate, as PTX's do
    return _apply(m, i, lambda a, b: shift(a, np.minimum(b, 64).astype(a.dtype)), type, type, "u32")


@decodes(r"bfe\.([us](?:32|64))")
def _bit_field(m: Machine, i: Instruction, type: str) -> Step:
    bits = int(type[1:])
    start, length = (int(text) if text.isdigit() else bits for text in i.operands[2:])
    if not length or start + length > bits:
        raise Unsupported("a bit field that is not constant, or not within the word")
    left, right = bits - start - length, bits - length
    return _apply(m, i, lambda a, *_: a << left >> right, type, type, "u32", "u32")


@decodes(rf"selp\.{NUMBER}")
def _select(m: Machine, i: Instruction, type: str) -> Step:
    return _apply(m, i, lambda a, b, first: np.where(first, a, b), type, type, type, "pred")


@decodes(rf"setp\.(eq|ne|lt|le|gt|ge)(u?)\.{NUMBER}")
def _compare(m: Machine, i: Instruction, name: str, unordered: str, type: str) -> Step:
    def compare(a: Array, b: Array) -> Array:
        result: Array = getattr(a, f"__{name}__")(b)
        if type[0] == "f":
            return np.where(np.isnan(a) | np.isnan(b), bool(unordered), result)
        return result

    return _apply(m, i, compare, "pred", type, type)


@decodes(r"mov\.([bus](?:16|32|64)|f32|f64|pred)")
def _move(m: Machine, i: Instruction, type: str) -> Step:
    to, of = i.operands
    if isinstance(to, str) and isinstance(of, str):
        return _apply(m, i, np.asarray, type, type)
    part = f"b{int(type[1:]) // len(of if isinstance(to, str) else to)}"
    if isinstance(to, str):
        whole, parts = m.target(to, type), [m.source(name, part) for name in of]
        return lambda active: np.copyto(
            whole, np.stack(parts, 1).view(whole.dtype)[:, 0], where=active
        )
    whole, parts = m.source(of, type), [m.target(name, part) for name in to]

    def unpack(active: Active) -> None:
        for target, values in zip(parts, whole[:, None].view(TYPES[part]).T, strict=True):
            np.copyto(target, values, where=active)

    return unpack


@decodes(r"cvt\.([us]\d+)\.([us]\d+)")
@decodes(r"cvt(?:\.rn)?\.(f16|f32|f64)\.([usf]\d+)")
def _convert(m: Machine, i: Instruction, to: str, of: str) -> Step:
    return _apply(m, i, lambda a: a.astype(TYPES[to]), to, of)


@decodes(r"cvt\.f32\.bf16")
def _from_bfloat16(m: Machine, i: Instruction) -> Step:
    return _apply(m, i, lambda a: a.astype(np.uint32) << 16, "b32", "b16")


@decodes(r"cvt\.rn\.f16x2\.f32")
def _to_pair(m: Machine, i: Instruction) -> Step:
    def pair(high: Array, low: Array) -> Array:
        return np.stack([low, high], 1).astype(np.float16).view(np.uint32)[:, 0]

    return _apply(m, i, pair, "b32", "f32", "f32")


@decodes(r"redux\.sync\.max\.(s32)")
def _warp_maximum(m: Machine, i: Instruction, type: str) -> Step:
    def maximum(values: Array, members: Array) -> Array:
        return values.reshape(-1, 32).max(1).repeat(32)

    step = _apply(m, i, maximum, type, type, "u32")
    members = m.source(i.operands[2], "s32")

    def whole_warps(active: Active) -> None:
        m.whole(active, 32)
        if (members[m.chosen(active)] != -1).any():
            raise Unsupported("redux.sync over part of a warp")
        step(active)

    return whole_warps


@decodes(r"shfl\.sync\.(bfly|idx|down)\.b32")
def _shuffle(m: Machine, i: Instruction, mode: str) -> Step:
    lane = m.everyone % 32

    def shuffled(values: Array, b: Array, c: Array, _: Array) -> Array:
        b, segment = b & 31, c >> 8 & 31
        first = lane & segment
        other = lane ^ b if mode == "bfly" else first | b & ~segment if mode == "idx" else lane + b
        other = np.where(other <= first | c & 31 & ~segment, other, lane)
        return values[m.everyone - lane + other]

    step = _apply(m, i, shuffled, "b32", "b32", "s32", "s32", "b32")

    def shuffle(active: Active) -> None:
        m.whole(active, 32)
        step(active)

    return shuffle


@decodes(r"ld\.param(?:::entry)?\.([busf])(\d+)")
def _parameter(m: Machine, i: Instruction, kind: str, bits: str) -> Step:
    type = ("s" if kind == "s" else "b") + bits
    target, source = m.target(i.operands[0], type), m.source(i.operands[1].strip("[]"), type)
    return lambda active: np.copyto(target, source, where=active)


@decodes(rf"ld{_SPACE}(?:\.v[24])?\.([busf]\d+)")
def _load(m: Machine, i: Instruction, space: str | None, type: str) -> Step:
    to, at = i.operands
    targets, address = [m.target(name, type) for name in listed(to)], m.address(at)
    size = len(targets) * TYPES[type].itemsize

    def load(active: Active) -> None:
        threads = m.chosen(active)
        values = m.load(i, space or "local", threads, address(threads), size).view(TYPES[type])
        for target, column in zip(targets, values.T, strict=True):
            target[threads] = column

    return load


@decodes(rf"st{_SPACE}(?:\.v[24])?\.([busf]\d+)")
def _store(m: Machine, i: Instruction, space: str | None, type: str) -> Step:
    at, of = i.operands
    address, sources = m.address(at), [m.source(name, type) for name in listed(of)]

    def store(active: Active) -> None:
        threads = m.chosen(active)
        m.store(i, space or "local", threads, address(threads), np.array(sources).T[threads])

    return store


@decodes(r"atom\.global\.(?:gpu|sys)\.(relaxed|acquire|release|acq_rel)\.add\.[us]32")
@decodes(r"ld\.global\.(?:gpu|sys)\.(relaxed|acquire)\.b32")  # Triton's form of adding 0
def _atomic_add(m: Machine, i: Instruction, order: str) -> Step:
    to, at, of = [*i.operands, "0"][:3]
    target, address, source = m.target(to, "s32"), m.address(at), m.source(of, "s32")

    def add(active: Active) -> None:
        threads = m.chosen(active)
        region, offsets = m.spaces["global"].locate(address(threads), 4)
        for thread, offset in zip(threads, offsets.tolist(), strict=True):
            word = region.data[offset : offset + 4].view(np.int32)
            atomic = Atomic(region.start + offset, int(word[0]), int(source[thread]))
            target[thread], word[0] = atomic.found, atomic.found + atomic.added
            m.atomics.append(atomic)
            if order in ("acquire", "acq_rel"):
                m.clock.acquire(atomic.address)
            if order in ("release", "acq_rel"):
                m.clock.release(atomic.address)

    return add


@decodes(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global")
def _copy(m: Machine, i: Instruction) -> Step:
    """The destination holds poison until the copy is waited for."""
    to, of, size = m.address(i.operands[0]), m.address(i.operands[1]), int(i.operands[2], 0)
    lengths = m.source(i.operands[-1], "u32")

    def copy(active: Active) -> None:
        threads = m.chosen(active)
        reads = lengths[threads] != 0
        data = np.zeros((len(threads), size), np.uint8)
        if reads.any():
            data[reads] = m.load(i, "global", threads[reads], of(threads[reads]), size)
        data[np.arange(size) >= lengths[threads, None]] = 0
        m.store(i, "shared", threads, to(threads), np.full_like(data, POISON))
        region, offsets = m.spaces["shared"].locate(to(threads), size)
        region.put(offsets, np.full_like(data, POISON), IN_FLIGHT)
        m.pending["cp.async"][-1].append(
            lambda: region.put(offsets, data, m.clock.stamps(threads >> 5))
        )

    return copy


@decodes(r"(cp\.async|wgmma)\.(commit|wait)_group(?:\.sync\.aligned)?")
def _group(m: Machine, i: Instruction, queue: str, action: str) -> Step:
    def step(active: Active) -> None:
        if active is not True:
            raise Unsupported("asynchronous groups that differ between threads")
        groups = m.pending[queue]
        if action == "commit":
            groups.append([])
        while action == "wait" and len(groups) - 1 > int(i.operands[0], 0):
            for finish in groups.popleft():
                finish()

    return step


@decodes(r"bar\.sync|barrier\.sync(?:\.aligned)?")
def _barrier(m: Machine, i: Instruction) -> Step:
    if i.operands != ["0"]:
        raise Unsupported("a named barrier")

    def barrier(active: Active) -> None:
        m.whole(active, m.threads)
        m.clock.barrier()

    return barrier


@decodes(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned|fence\.proxy\.async(?:\.shared::cta)?")
def _ordering(m: Machine, i: Instruction) -> Step:
    """Order within a warp, and between proxies, is taken for granted."""
    return lambda active: None


@decodes(r"trap")
def _trap(m: Machine, i: Instruction) -> Step:
    def trap(active: Active) -> None:
        raise Fault("the kernel trapped")

    return trap
