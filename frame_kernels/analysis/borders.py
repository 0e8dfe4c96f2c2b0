"""What a layer's padding and the size of its input do to the bounds of the unbounded grid.

A convolution reads pixels through windows, and a transposed one is its adjoint. Dropping pixels or
windows keeps the upper bound. It keeps the lower one if all that is dropped is on the Gram's own
side, since the Gram is then a principal submatrix. Padding that copies a pixel multiplies the upper
bound by the number of copies, and voids the lower one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frame_kernels.core.geometry import Bank, Geometry, spans, tap_steps
from frame_kernels.core.modules import Padding

Holds = Literal["neither", "upper", "both"]
_NUMPY_MODES: dict[str, Literal["wrap", "reflect", "edge"]] = {
    "circular": "wrap",
    "reflect": "reflect",
    "replicate": "edge",
}
_LARGE = 1 << 20  # cells that stand for an input of unknown size


class Axis(NamedTuple):
    """Tap t of window w reads pixel ``w * stride + t * dilation - before``."""

    pixels: int
    windows: int
    before: int
    span: int
    stride: int
    dilation: int
    mode: str

    @property
    def after(self) -> int:
        """How far the last window reaches past the last pixel."""
        return max(0, (self.windows - 1) * self.stride + self.span + 1 - self.before - self.pixels)

    @property
    def padded(self) -> bool:
        return bool(self.before or self.after)

    @property
    def wraps(self) -> bool:
        """Whether the windows are those of a circular grid, or some of them."""
        whole = self.pixels % self.stride == 0 and self.windows * self.stride <= self.pixels
        return self.mode == "circular" and self.padded and whole

    @property
    def copies(self) -> int:
        """The most times that a pixel stands in the padded input, beyond what `wraps` explains."""
        before, after, pixels = self.before, self.after, self.pixels
        if self.mode == "zeros" or self.wraps or not self.padded:
            return 1
        if self.mode == "replicate":
            return 1 + (before + after if pixels == 1 else max(before, after))
        room = pixels - 2 if self.mode == "reflect" else pixels
        return 3 if before and after and before + after > room else 2

    @property
    def has_whole_windows(self) -> bool:
        return self.wraps or not self.padded

    @property
    def has_all_windows(self) -> bool:
        """Whether no window of the unbounded grid that reads a pixel is missing."""
        if self.wraps:
            return self.windows * self.stride == self.pixels
        first, last = self.span - self.stride, self.windows * self.stride
        return self.copies == 1 and first < self.before and last - self.before >= self.pixels

    def padded_pixels(self, length: int) -> NDArray[np.int64]:
        """The pixel at each of the padded input's first positions; `pixels` where there is none."""
        pixels, amounts = np.arange(self.pixels), (self.before, self.after)
        padded = np.full(max(length, self.pixels + sum(amounts)), self.pixels)
        if self.mode == "zeros":
            padded[self.before : self.before + self.pixels] = pixels
        else:
            padded[: self.pixels + sum(amounts)] = np.pad(pixels, amounts, _NUMPY_MODES[self.mode])
        return padded[:length]

    def read(self) -> NDArray[np.bool_]:
        """Which pixels meet a tap."""
        # Each tap reads a run of every stride-th position, so mark where runs start and end.
        length, starts = self.windows * self.stride, np.arange(0, self.span + 1, self.dilation)
        marks = np.zeros((self.span // self.stride + self.windows + 1) * self.stride, np.int32)
        marks[starts] += 1
        marks[starts + length] -= 1
        pixels = self.padded_pixels(len(marks))[
            marks.reshape(-1, self.stride).cumsum(0).ravel() > 0
        ]
        return np.bincount(pixels, minlength=self.pixels + 1)[:-1] > 0


class Circle(NamedTuple):
    """The frequencies ``2 pi (k + shifted / 2) / size``."""

    size: int
    shifted: bool


class Guarantee(NamedTuple):
    holds: Holds  # which bounds of the unbounded grid hold as they are
    reason: str  # empty where the layer has the very spectrum of a circular grid
    copies: int | None = None  # the upper bound times this holds; None if nothing is known
    circles: tuple[Circle, ...] | None = None  # per axis: for one size, these frequencies suffice


class Borders(NamedTuple):
    """A layer's padding, with what it needs of the layer's shape."""

    bank: Bank
    geometry: Geometry
    padding: Padding

    def axes(self, size: Sequence[int], output: Sequence[int] | None = None) -> list[Axis] | None:
        """On an input of this size; None if the layer cannot run on it.

        `output` is for a transposed convolution that was called with ``output_size``.
        """
        axes = []
        for index, length in enumerate(size):
            if (axis := self._axis(index, length)) is None:
                return None
            transposed = self.geometry.transposed
            axes.append(axis._replace(pixels=output[index]) if output and transposed else axis)
        return axes

    def guarantee(self, runs: Sequence[Sequence[Axis]]) -> Guarantee:
        """What holds in each of these runs, or on an input of any size if there is none."""
        if min(np.ravel(self.padding.amounts), default=0) < 0:
            return Guarantee("neither", "negative padding")
        if runs:
            found = self._guarantee(list(zip(*runs, strict=True)))
            return found._replace(circles=self._circles(runs[0])) if len(runs) == 1 else found
        found = self._guarantee([list(self._any_size(i)) for i in range(len(self.bank.kernel))])
        usual = self._guarantee([[axis] for axis in self._large()])
        if found.holds != usual.holds:
            reason = "a size that is not known to be a multiple of the stride"
            return found._replace(reason=reason)
        return found

    def skips_pixels(self, runs: Sequence[Sequence[Axis]]) -> bool:
        """Whether some pixels meet no tap: between the windows, or near a border."""
        if not runs:
            return self.bank.phases != self.geometry.stride
        return not all(axis.read().all() for axes in runs for axis in axes)

    def loses_dimensions(self, runs: Sequence[Sequence[Axis]]) -> bool:
        """Whether two inputs give one output, whatever the weight."""
        transposed = self.geometry.transposed
        if not transposed and self.skips_pixels(runs):
            return True
        for axes in runs or [self._large()]:
            windows = self.bank.filters * math.prod(axis.windows for axis in axes)
            pixels = self.bank.channels * math.prod(
                int(axis.read().sum()) if runs else axis.pixels * phases // axis.stride
                for axis, phases in zip(axes, self.bank.phases, strict=True)
            )
            if pixels < windows if transposed else windows < pixels:
                return True
        return False

    def is_periodic(self, axes: Sequence[Axis]) -> bool:
        """Whether the layer is that of a circular grid, on the pixels that it reads."""
        return not any(map(_departure, axes, self.bank.taps))

    def _guarantee(self, choices: Sequence[Sequence[Axis]]) -> Guarantee:
        """`choices` has, for each axis, every way in which it may run."""
        bank = self.bank
        pairs = [(axis, n) for axes, n in zip(choices, bank.taps, strict=True) for axis in axes]
        worst_first = sorted(pairs, key=lambda pair: (-pair[0].copies, pair[0].has_whole_windows))
        reason = next(filter(None, (_departure(*pair) for pair in worst_first)), "")
        copies = math.prod(max(axis.copies for axis in axes) for axes in choices)
        if copies > 1:
            return Guarantee("neither", reason, copies)
        by_windows = all(axis.has_whole_windows for axis, _ in pairs)
        by_pixels = all(axis.has_all_windows for axis, _ in pairs)
        by_pixels = by_pixels and bank.phases == self.geometry.stride
        if bank.rows == bank.columns:  # both Grams have the same spectrum
            keeps_lower = by_windows or by_pixels
        else:
            keeps_lower = by_pixels if bank.rows_are_channels else by_windows
        if keeps_lower:
            return Guarantee("both", reason, 1)
        return Guarantee("upper", reason or "pixels that meet no tap", 1)

    def _circles(self, axes: Sequence[Axis]) -> tuple[Circle, ...]:
        """Of a circular grid whose matrix has the layer's as a part.

        Where nothing crosses the seam it may as well flip the sign, which shifts the frequencies
        by half a step. They then miss 0, where most trained layers peak.
        """
        circles = []
        for axis, step in zip(axes, tap_steps(self.geometry), strict=True):
            if axis.mode == "zeros":
                pixels = axis.pixels + max(axis.before, axis.after)
            else:
                pixels = axis.pixels + (0 if axis.wraps else axis.before + axis.after)
            cells = max(axis.windows, -(-pixels // axis.stride))
            repeats = math.gcd(cells, step)
            circles.append(Circle(cells // repeats, not axis.wraps and step // repeats % 2 == 1))
        return tuple(circles)

    def _axis(self, index: int, size: int) -> Axis | None:
        (before, after), mode = self.padding.amounts[index], self.padding.mode
        stride, span = self.geometry.stride[index], spans(self.bank, self.geometry)[index]
        pixels, windows = size, (size + before + after - span - 1) // stride + 1
        if self.geometry.transposed:
            pixels, windows = (size - 1) * stride + span + 1 - before - after, size
            pixels += self.padding.extra[index]
        least = {"reflect": max(before, after) + 1, "circular": max(before, after)}.get(mode, 1)
        if windows < 1 or pixels < max(1, least):
            return None
        return Axis(pixels, windows, before, span, stride, self.geometry.dilation[index], mode)

    def _any_size(self, index: int) -> Iterator[Axis]:
        """Small inputs get the most copies, and beyond them only the size modulo stride counts."""
        span, stride = spans(self.bank, self.geometry)[index], self.geometry.stride[index]
        padding = sum(self.padding.amounts[index])
        least = 1 if self.geometry.transposed else max(1, span + 1 - padding)
        small = range(least, least + padding + stride + 2) if self.padding.mode != "zeros" else ()
        sizes = [*small, *range(_LARGE * stride, (_LARGE + 1) * stride)]
        return filter(None, (self._axis(index, size) for size in sizes))

    def _large(self) -> list[Axis]:
        return self.axes([_LARGE * stride for stride in self.geometry.stride]) or []


def _departure(axis: Axis, taps: int) -> str:
    """How the axis differs from that of a circular grid, if it does."""
    if not axis.padded:
        return "no padding" if taps > 1 else ""
    if axis.mode != "circular":
        return f"{axis.mode.removesuffix('s')} padding"
    if axis.wraps:
        return "" if axis.has_all_windows else "circular padding that does not wrap fully"
    if axis.pixels % axis.stride:
        return "circular padding, on a size that is not a multiple of the stride"
    return "circular padding that wraps more than once"
