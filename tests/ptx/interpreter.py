"""Executes a PTX kernel on the CPU, and counts what decides its speed.

The threads of a block run in lockstep, as the entries of NumPy arrays. Threads that part at a
branch run in turn until they meet again. A block runs until it spins on a counter.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tests.ptx import matrices  # noqa: F401  (it adds its instructions)
from tests.ptx.instructions import decode
from tests.ptx.machine import TYPES, Active, Atomic, Cells, Machine, Step
from tests.ptx.memory import Array, Clock, Fault, Region, Space
from tests.ptx.syntax import EXIT, Block, Instruction, Unsupported, joins, parse

_JUMPS = ("bra", "bra.uni", "brx.idx", "ret", "exit")
_LIMIT = 1_000_000  # instructions with no atomic, after which a block is taken to hang


class Launch(NamedTuple):
    """A kernel whose blocks each take one work item from a ticket counter."""

    ptx: str
    threads: int
    shared_bytes: int
    arguments: Sequence[int | float]
    arrays: Mapping[str, Array]  # the bytes of all that it may reach, by name
    ticket: int  # the counter's address
    items: Sequence[str]  # the kind of each


def run(launch: Launch, blocks: int) -> Cells:
    """Gives counts by kind of item and source line. Everything is counted once for each warp.

    - instructions: of PTX, also when their guard is false; mma: those for the tensor cores
    - load_requests, store_requests: global accesses with an active thread, cp.async included
    - load_sectors, store_sectors: the 32-byte sectors that each request touches
    - load_fewest, store_fewest: the sectors that the same bytes would fill if they were adjacent
    - bank_conflicts: the extra turns that shared memory takes
    """
    kernel = parse(launch.ptx)
    arrays = Space(Region(name, data.ctypes.data, data) for name, data in launch.arrays.items())
    cells: Cells = defaultdict(Counter)
    released: dict[int, Array] = {}
    programs = []
    grid = ((Clock(n, len(launch.items), released), kind) for n, kind in enumerate(launch.items))
    for _ in range(blocks):
        machine = Machine(kernel, launch.threads, launch.shared_bytes, arrays, cells)
        for (type, name), value in zip(kernel.parameters, launch.arguments, strict=True):
            bits = np.array(value).astype(TYPES[type]).tobytes()
            machine.define(name, int.from_bytes(bits, "little"))
        programs.append(_Program(machine, kernel.blocks, grid))
    with np.errstate(all="ignore"):  # inactive threads compute on poison
        _schedule(programs, launch)
    for program in programs:
        for (stage, number), warps in program.visits.items():
            for instruction in kernel.blocks[number].instructions:
                cell = cells[stage, instruction.line]
                cell["instructions"] += warps
                cell["mma"] += warps * bool(re.match(r"mma\.|wgmma\.mma", instruction.opcode))
    return cells


def _schedule(programs: list["_Program"], launch: Launch) -> None:
    """Every block takes a ticket, and then the last to do so runs for as long as it can.

    So early items are held back until they are waited for, which exposes a wait that is too short.
    """
    queue = deque(programs)
    previous: dict[_Program, Atomic] = {}
    spinning = 0
    while queue:
        program = queue[0]
        atomic = next(program.atomics, None)
        if atomic is None:
            queue.popleft()
            continue
        if atomic.address == launch.ticket:
            program.machine.stage = launch.items[atomic.found]
        spinning = spinning + 1 if atomic == previous.get(program) and not atomic.added else 0
        if spinning > len(queue):
            waits = ", ".join(
                f"{p.machine.stage} on a counter at {previous[p].found}" for p in queue
            )
            raise Fault(f"deadlock: every block waits ({waits})")
        if spinning:
            queue.rotate(-1)
        elif program not in previous:
            queue.rotate(-1 if len(previous) + 1 < len(programs) else 0)
        previous[program] = atomic


def _mask(threads: Array) -> Active:
    """True for all threads, and False for none."""
    count = np.count_nonzero(threads)
    return threads if 0 < count < len(threads) else bool(count)


class _Program:
    """A place for one resident block, which the next of the grid takes when that one ends."""

    def __init__(
        self, machine: Machine, blocks: list[Block], grid: Iterator[tuple[Clock, str]]
    ) -> None:
        self.machine, self._blocks = machine, blocks
        self.visits: Counter[tuple[str, int]] = Counter()  # of warps, by stage and basic block
        self.atomics = (atomic for start in grid for atomic in self._run(*start))
        self._joins = joins(blocks)
        # All are decoded now, so that an unknown instruction raises even if it is never reached.
        self._steps = [
            [(self._decode(i), i) for i in block.instructions if i.opcode not in _JUMPS]
            for block in blocks
        ]

    def _run(self, clock: Clock, stage: str) -> Iterator[Atomic]:
        """Pauses after each atomic."""
        machine, left = self.machine, _LIMIT
        machine.start(clock, stage)
        paths: list[tuple[int, Active, int]] = [(0, True, EXIT)]  # from where, who, and until where
        while paths:
            at, active, until = paths.pop()
            warps = len(np.unique(machine.chosen(active) // 32))
            while at != until:
                block = self._blocks[at]
                if (left := left - len(block.instructions)) < 0:
                    raise _placed(Fault("an endless loop"), block.instructions[-1])
                self.visits[machine.stage, at] += warps
                for step, instruction in self._steps[at]:
                    try:
                        step(active)
                    except (Fault, Unsupported) as error:
                        raise _placed(error, instruction, machine.stage) from None
                    while machine.atomics:
                        left = _LIMIT
                        yield machine.atomics.popleft()
                ways = self._ways(block, active)
                if len(ways) > 1:
                    join = self._joins[at]
                    paths += [(join, active, until), *((to, who, join) for to, who in ways)]
                    break
                at = ways[0][0]

    def _ways(self, block: Block, active: Active) -> list[tuple[int, Active]]:
        """The blocks that come next, and the threads that go to each."""
        last, successors = block.instructions[-1], block.successors
        if len(successors) == 1:
            return [(successors[0], active)]
        choice = np.zeros(self.machine.threads, np.uint32)
        if last.opcode == "brx.idx":
            choice = self.machine.source(last.operands[0], "u32")
            if ((choice >= len(successors) - bool(last.guard)) & active).any():
                raise _placed(Fault("the index is outside the table"), last)
        if last.guard:
            choice = np.where(self._guard(last)(), choice, len(successors) - 1)
        ways = [(to, _mask((choice == index) & active)) for index, to in enumerate(successors)]
        return [(to, who) for to, who in ways if who is not False]

    def _guard(self, instruction: Instruction) -> Callable[[], Array]:
        predicate = self.machine.source(instruction.guard.lstrip("!"), "pred")
        return predicate.__invert__ if instruction.guard[0] == "!" else lambda: predicate

    def _decode(self, instruction: Instruction) -> Step:
        try:
            step = decode(self.machine, instruction)
        except Unsupported as error:
            raise _placed(error, instruction) from None
        if not instruction.guard:
            return step
        guard = self._guard(instruction)
        return lambda active: (who := _mask(guard() & active)) is False or step(who)


def _placed(error: Exception, instruction: Instruction, stage: str = "") -> Exception:
    place = f"{stage}, at {instruction.line}" if stage else instruction.line
    return type(error)(f"{error}\n  in {place}: {instruction.text[:80]}")
