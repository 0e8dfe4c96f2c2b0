"""Memory that checks every access: its bounds, its alignment, and its order among the warps."""

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

POISON = 0xFF  # what is read before it is written: NaN in every float, -1 in every integer

# A stamp says who made an access: `epoch << 24 | block << 8 | warp`. A barrier ends an epoch.
SEVERAL = 0xFF  # in place of a warp
IN_FLIGHT = 1 << 62  # the stamp of a cp.async or a wgmma that has not been waited for


class Fault(Exception):
    """The kernel did something that is an error, or undefined, on a GPU."""


class Clock:
    """For one block, the accesses that are ordered before the present: a vector clock.

    A release publishes what came before the last barrier, and an acquire holds from the next one.
    """

    def __init__(self, block: int, blocks: int, released: dict[int, Array]) -> None:
        self._block = block
        self._released = released  # by the counter's address; one for all blocks
        self._seen = np.ones(blocks, np.int64)  # each block's first epoch that is not ordered
        self._acquired = self._seen.copy()

    def stamps(self, warps: Array | int) -> Array:
        return np.reshape(self._seen[self._block] << 24 | self._block << 8 | warps, (-1, 1))

    def barrier(self) -> None:
        self._seen = np.maximum(self._seen, self._acquired)
        self._seen[self._block] += 1

    def release(self, address: int) -> None:
        self._released[address] = np.maximum(self._released.get(address, 0), self._seen)

    def acquire(self, address: int) -> None:
        self._acquired = np.maximum(self._acquired, self._released.get(address, 0))

    def check(self, race: str, earlier: Array, own: Array, where: Array | bool = True) -> None:
        """Raises if an earlier access is neither ordered before this one nor by the same warp."""
        racing = earlier >> 24 >= self._seen[earlier >> 8 & 0xFFFF]
        if not racing.any():
            return
        racing &= ((earlier != own) | (own & 0xFF == SEVERAL)) & where
        if racing.any():
            other = int(earlier[racing][0])
            if other == IN_FLIGHT:
                raise Fault(f"race: {race} by cp.async or wgmma, with no wait for it")
            if other >> 8 & 0xFFFF == self._block:
                raise Fault(f"race: {race} by another warp, with no barrier between")
            raise Fault(f"race: {race} by another block, with no release and acquire between")


class Region:
    """One array, with the stamp of the last write to each byte.

    Shared memory and the weights, which are written after they are read, have that of a read too.
    """

    def __init__(self, name: str, start: int, data: Array) -> None:
        self.name, self.start, self.data = name, start, data
        self._written = np.zeros(len(data), np.int64)
        self._read = (
            np.zeros(len(data), np.int64) if name.startswith(("shared", "weight")) else None
        )

    def load(self, clock: Clock, warps: Array | int, offsets: Array, size: int) -> Array:
        """[accesses, size] bytes."""
        at, own = offsets[:, None] + np.arange(size), clock.stamps(warps)
        clock.check(f"a read of {self.name} after a write", self._written[at], own)
        if self._read is not None:
            earlier = self._read[at]
            self._read[at] = own
            others = (self._read[at] != own) | ((earlier >> 8 == own >> 8) & (earlier != own))
            self._read[at[others]] = own[0] | SEVERAL
        return self.data[at]

    def store(self, clock: Clock, warps: Array, offsets: Array, values: Array) -> None:
        """Warps may write equal values unordered, as Triton's do when they hold the same entry."""
        at, own = offsets[:, None] + np.arange(values.shape[1]), clock.stamps(warps)
        changed = self.data[at] != values
        clock.check(f"a write to {self.name} after a write", self._written[at], own, changed)
        if self._read is not None:
            clock.check(f"a write to {self.name} after a read", self._read[at], own, changed)
        self.put(offsets, values, own)
        if (self.data[at] != values).any():
            raise Fault(f"race: threads write different values to one place in {self.name}")

    def forget(self) -> None:
        """For the next block to use."""
        self.data.fill(POISON)
        for stamps in (self._written, self._read):
            if stamps is not None:
                stamps.fill(0)

    def hold(self, offsets: Array, size: int) -> None:
        """Marks bytes as being read until they are next loaded."""
        assert self._read is not None
        self._read[offsets[:, None] + np.arange(size)] = IN_FLIGHT

    def put(self, offsets: Array, values: Array, stamps: Array | int) -> None:
        """A store with no checks."""
        at = offsets[:, None] + np.arange(values.shape[1])
        self.data[at], self._written[at] = values, stamps


class Space:
    """The arrays of one state space."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._regions = sorted(regions, key=lambda region: region.start)
        self._starts = [region.start for region in self._regions]

    def locate(self, addresses: Array, size: int) -> tuple[Region, Array]:
        """The one array that holds all of the accesses, and their offsets in it."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        region = self._regions[max(bisect.bisect_right(self._starts, low + high >> 1) - 1, 0)]
        if low < region.start or high > region.start + len(region.data):
            span = f"bytes {low - region.start} to {high - region.start}"
            raise Fault(f"out of bounds: {span} of {region.name}, which has {len(region.data)}")
        if np.bitwise_or.reduce(addresses) % size:
            raise Fault(f"an address in {region.name} is not a multiple of {size}")
        return region, addresses - region.start
