"""One block: its registers, its shared memory, and the cost of its accesses."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tests.ptx.memory import POISON, Array, Clock, Fault, Region, Space
from tests.ptx.syntax import Instruction, Kernel, Unsupported

Active = Array | bool  # a mask of threads, or True for all of them
Step = Callable[[Active], object]
Cells = defaultdict[tuple[str, str], Counter[str]]  # counts, by stage and source line

_START = 1024  # of shared and local memory; the device keeps the first KiB of shared for itself

TYPES: dict[str, np.dtype[Any]] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}


class Atomic(NamedTuple):
    address: int
    found: int
    added: int


class Machine:
    """Each register is an array with an entry for each thread. Global addresses are the host's."""

    clock: Clock

    def __init__(
        self, kernel: Kernel, threads: int, shared: int, arrays: Space, cells: Cells
    ) -> None:
        self.threads, self.warps = threads, threads // 32
        self.everyone = np.arange(threads)
        self.cells = cells
        self.stage = "start"
        self.atomics: deque[Atomic] = deque()  # that the scheduler has yet to see
        # Asynchronous work, as what to do when it is waited for. The last group is still open.
        self.pending: dict[str, deque[list[Callable[[], object]]]]
        self.pending = {"cp.async": deque([[]]), "wgmma": deque([[]])}
        stack, depth = kernel.stack[0], -(-kernel.stack[1] // 16) * 16
        sizes = {"shared": shared, "local": threads * depth}
        self._own = [Region(name, _START, np.empty(n, np.uint8)) for name, n in sizes.items()]
        self.spaces = {"global": arrays} | {region.name: Space([region]) for region in self._own}
        self._types = kernel.registers
        self._registers: dict[str, Array] = {}
        self._constants: dict[str, Array] = {}
        self.define(kernel.shared, _START)
        self.define(stack, _START + depth * self.everyone)
        self.define("%tid.x", self.everyone)
        self.define("%laneid", self.everyone % 32)

    def start(self, clock: Clock, stage: str) -> None:
        """Becomes a new block, which has seen nothing of the last one."""
        self.clock, self.stage = clock, stage
        for region in self._own:
            region.forget()
        for register in self._registers.values():
            register.view(np.uint8).fill(1 if register.dtype == bool else POISON)

    def define(self, name: str, value: Any) -> None:
        """Sets a special register, a parameter's bits or a variable's address."""
        self._constants[name] = np.full(self.threads, value, np.uint64)

    def register(self, name: str) -> Array | None:
        if name not in self._registers:
            declared = self._types.get(name) or self._types.get(name.rstrip("0123456789"))
            if not declared:
                return None
            if declared == "pred":
                self._registers[name] = np.ones(self.threads, bool)
            else:
                size = TYPES[declared].itemsize
                poison = np.full(self.threads * size, POISON, np.uint8)
                self._registers[name] = poison.view(f"u{size}")
        return self._registers[name]

    def source(self, operand: str | list[str], type: str) -> Array:
        """A live view of an operand; of its low bytes, if it is wider than `type`."""
        (name,) = listed(operand)
        raw = self.register(name)
        if raw is None:
            if name not in self._constants:
                self.define(name, _number(name))
            raw = self._constants[name]
            if type == "pred":
                return np.not_equal(raw, 0)
            if type[0] == "f" and name[:2] != {"f32": "0f", "f64": "0d"}.get(type):
                raise Unsupported(f"the constant {name} as {type}")
        return raw.view(TYPES[type])[:: raw.itemsize // TYPES[type].itemsize]

    def target(self, operand: str | list[str], type: str) -> Array:
        """A view to write through, which extends an integer to the register's width."""
        (name,) = listed(operand)
        raw = np.empty(self.threads, TYPES[type]) if name == "_" else self.register(name)
        if raw is None:
            raise Unsupported(f"{name} is not a register")
        return raw if type == "pred" else raw.view(f"{TYPES[type].kind}{raw.itemsize}")

    def address(self, operand: str) -> Callable[[Array], Array]:
        """From some threads to their addresses."""
        name, _, offset = operand.strip("[]").partition("+")
        raw = self.register(name)
        base = self.source(name, "s32" if raw is not None and raw.itemsize == 4 else "s64")
        shift = np.int64(int(offset or "0", 0))
        return lambda threads: base[threads] + shift

    def chosen(self, active: Active) -> Array:
        return self.everyone if active is True else np.flatnonzero(active)

    def whole(self, active: Active, size: int) -> None:
        """For an instruction that `size` neighbouring threads must execute together."""
        if isinstance(active, np.ndarray):
            groups = active.reshape(-1, size)
            if (groups != groups[:, :1]).any():
                raise Fault(f"only some of {size} threads that must act together got here")

    def load(self, by: Instruction, space: str, threads: Array, at: Array, size: int) -> Array:
        """[threads, size] bytes."""
        region, offsets = self.spaces[space].locate(at, size)
        self._count(by, "load", space, threads, at, size)
        return region.load(self.clock, threads >> 5, offsets, size)

    def store(self, by: Instruction, space: str, threads: Array, at: Array, data: Array) -> None:
        """`data` has a row for each thread."""
        data = np.ascontiguousarray(data).view(np.uint8)
        region, offsets = self.spaces[space].locate(at, data.shape[1])
        self._count(by, "store", space, threads, at, data.shape[1])
        region.store(self.clock, threads >> 5, offsets, data)

    def _count(
        self, by: Instruction, kind: str, space: str, threads: Array, at: Array, size: int
    ) -> None:
        cell = self.cells[self.stage, by.line]
        if space == "global":
            accesses = _distinct(threads >> 5 << 56 | at)
            per_warp = np.bincount(accesses >> 56)
            cell[f"{kind}_requests"] += int(np.count_nonzero(per_warp))
            cell[f"{kind}_sectors"] += len(_distinct(accesses >> 5))
            cell[f"{kind}_fewest"] += int(((per_warp * size + 31) >> 5).sum())
        elif space == "shared":
            # 128 bytes are served at a time, so wide accesses go by half or quarter warps.
            width = max(size, 4)
            banks = 128 // width
            words = _distinct(threads // banks << 32 | at // width)
            depths = np.bincount((words >> 32) * banks + words % banks, minlength=self.threads)
            passes = depths.reshape(-1, banks).max(1)
            cell["bank_conflicts"] += int(passes.sum() - np.count_nonzero(passes))


def listed(operand: str | list[str]) -> list[str]:
    return [operand] if isinstance(operand, str) else operand


def _distinct(values: Array) -> Array:
    values = np.sort(values)
    return values[np.concatenate([[True], values[1:] != values[:-1]])]


def _number(text: str) -> int:
    if re.fullmatch(r"0f[0-9A-Fa-f]{8}|0d[0-9A-Fa-f]{16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|0|[1-9]\d*)U?", text):
        return int(text.rstrip("U"), 0) % (1 << 64)
    raise Unsupported(f"unknown operand {text}")
