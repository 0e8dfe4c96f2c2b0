"""The tensor-core instructions, with the fragment layouts of the PTX manual."""

import functools
from collections.abc import Callable

import numpy as np

from tests.ptx.instructions import decodes
from tests.ptx.machine import TYPES, Active, Machine, Step, listed
from tests.ptx.memory import SEVERAL, Array, Fault
from tests.ptx.syntax import Instruction, Unsupported

_SHARED = r"\.shared(?:::cta)?"


@functools.cache
def _layout(role: str, rows: int, columns: int, packed: int = 1) -> Array:
    """[lane, element]: where in a row-major matrix each element of a warp's fragment lies."""
    group, member = np.divmod(np.arange(32)[:, None], 4)
    run = 2 if role == "c" else packed  # neighbours that one lane holds
    piece, place = np.divmod(np.arange(rows * columns // 32), run)
    along = run * member + place
    if role == "b":
        across, down = np.divmod(piece, rows // (4 * run))
        return (along + 4 * run * down) * columns + group + 8 * across
    across, down = np.divmod(piece, rows // 8)
    return (group + 8 * down) * columns + along + 4 * run * across


def _reader(
    m: Machine, names: list[str], role: str, rows: int, columns: int, type: str
) -> Callable[[], Array]:
    """Gives [warp, rows, columns] from registers."""
    packed = 2 if type == "f16" else 1
    order = np.argsort(_layout(role, rows, columns, packed), axis=None)
    registers = [m.source(name, "b32" if type == "f16" else type) for name in names]

    def read() -> Array:
        held = np.array(registers).T.copy().view(TYPES[type]).reshape(m.warps, -1)
        return held[:, order].reshape(-1, rows, columns).astype(np.float64)

    return read


def _writer(
    m: Machine, names: list[str], rows: int, columns: int, type: str
) -> Callable[[Array, Active], None]:
    layout, registers = _layout("c", rows, columns), [m.target(name, type) for name in names]

    def write(matrices: Array, active: Active) -> None:
        m.whole(active, 32)
        held = matrices.reshape(m.warps, -1)[:, layout].reshape(m.threads, -1)
        for register, values in zip(registers, held.T, strict=True):
            np.copyto(register, values, where=active)

    return write


@decodes(r"mma\.sync\.aligned\.m(16)n(8)k(8|16)\.row\.col\.(f32)\.(f16)\.f16\.f32")
@decodes(r"mma\.sync\.aligned\.m(8|16)n(8)k(4|8|16)\.row\.col\.(f64)\.(f64)\.f64\.f64")
def _multiply(m: Machine, i: Instruction, *groups: str) -> Step:
    rows, columns, depth = map(int, groups[:3])
    real, operand = groups[3:]
    write = _writer(m, i.operands[0], rows, columns, real)
    a = _reader(m, i.operands[1], "a", rows, depth, operand)
    b = _reader(m, i.operands[2], "b", depth, columns, operand)
    c = _reader(m, i.operands[3], "c", rows, columns, real)
    return lambda active: write(a() @ b() + c(), active)


@decodes(rf"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?{_SHARED}\.b16")
def _load_matrix(m: Machine, i: Instruction, transposed: str | None) -> Step:
    """Each eight lanes name the rows of an 8 x 8 matrix, which goes to one register."""
    registers = [m.target(name, "b32") for name in listed(i.operands[0])]
    address = m.address(i.operands[1])

    def load(active: Active) -> None:
        m.whole(active, 32)
        threads = m.chosen(active)
        naming = threads[threads % 32 < 8 * len(registers)]
        rows = m.load(i, "shared", naming, address(naming), 16)
        tiles = rows.view(np.uint16).reshape(-1, len(registers), 8, 8)
        tiles = tiles.swapaxes(2, 3).copy() if transposed else tiles
        for register, values in zip(registers, tiles.view(np.uint32).swapaxes(0, 1), strict=True):
            register[threads] = values.ravel()

    return load


@decodes(rf"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?{_SHARED}\.b16")
def _store_matrix(m: Machine, i: Instruction, transposed: str | None) -> Step:
    address = m.address(i.operands[0])
    registers = [m.source(name, "b32") for name in listed(i.operands[1])]

    def store(active: Active) -> None:
        m.whole(active, 32)
        threads = m.chosen(active)
        tiles = np.stack([register[threads].reshape(-1, 8, 4) for register in registers], 1)
        tiles = tiles.view(np.uint16).swapaxes(2, 3) if transposed else tiles.view(np.uint16)
        threads = threads[threads % 32 < 8 * len(registers)]
        m.store(i, "shared", threads, address(threads), tiles.reshape(-1, 8))

    return store


def _described(descriptor: int, lines: int, transposed: bool) -> Array:
    """[lines, 16]: the addresses of a float16 operand of wgmma."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    if not descriptor >> 62 or descriptor >> 49 & 7:
        raise Unsupported("a matrix descriptor with no swizzle, or with a base offset")
    width = 256 >> (descriptor >> 62)  # bytes
    line, depth = np.arange(lines)[:, None], np.arange(16)
    if transposed:
        at = (
            2 * line // width * leading + 2 * line % width + depth // 8 * stride + depth % 8 * width
        )
    else:
        at = line // 8 * stride + line % 8 * width + 2 * depth
    at += start
    return at ^ (at >> 7) % (width // 16) << 4


@decodes(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.f16\.f16")
def _multiply_in_groups(m: Machine, i: Instruction, width: str) -> Step:
    """Computes at once, but goes on reading its operands until it is waited for."""
    if isinstance(i.operands[1], list) or i.operands[4:6] != ["1", "1"]:
        raise Unsupported("wgmma with an operand that is in registers, or negated")
    columns, flags = int(width), [flag == "1" for flag in i.operands[6:]]
    write = _writer(m, i.operands[0], 16, columns, "f32")
    c = _reader(m, i.operands[0], "c", 16, columns, "f32")
    descriptors = [m.source(name, "b64") for name in i.operands[1:3]]
    accumulate = m.source(i.operands[3], "pred")

    def operand(descriptor: Array, lines: int, transposed: bool) -> Array:
        if (descriptor != descriptor[0]).any():
            raise Fault("a matrix descriptor differs within a warpgroup")
        addresses = _described(int(descriptor[0]), lines, transposed).ravel()
        region, offsets = m.spaces["shared"].locate(addresses, 2)
        values = region.load(m.clock, SEVERAL, offsets, 2)
        region.hold(offsets, 2)
        m.pending["wgmma"][-1].append(lambda: region.load(m.clock, SEVERAL, offsets, 2))
        return values.view(np.float16).reshape(lines, 16).astype(np.float64)

    def multiply(active: Active) -> None:
        m.whole(active, 128)
        sums = np.where(accumulate[::32, None, None], c(), 0).reshape(-1, 64, columns)
        for first in m.chosen(active)[::128]:
            a, b = (descriptor[first : first + 128] for descriptor in descriptors)
            sums[first // 128] += operand(a, 64, flags[0]) @ operand(b, columns, flags[1]).T
        write(sums, active)

    return multiply
