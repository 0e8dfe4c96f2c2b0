"""Numbers and names, as tables print them."""

import decimal
import math
from collections.abc import Sequence


def number(value: float | None, digits: int = 3, rounding: str = decimal.ROUND_HALF_EVEN) -> str:
    if value is None:
        return "-"
    if math.isfinite(value):
        value = float(decimal.Context(digits, rounding).create_decimal(repr(value)))
    return f"{value:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def rounded_up(value: float | None, digits: int = 3) -> str:
    """For an upper bound, so that the printed one holds too."""
    return number(value, digits, decimal.ROUND_CEILING)


def rounded_down(value: float | None, digits: int = 3) -> str:
    return number(value, digits, decimal.ROUND_FLOOR)


def printable(name: str) -> str:
    """With its control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """A plain table. `sides` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (zip(row, sides, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{x:{side}{n}}" for x, side, n in line).rstrip() for line in lines)
