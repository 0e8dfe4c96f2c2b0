"""The Gram matrix of a bank and its adjoint, in PyTorch operations without autograd.

``z[i, j, -lag] = z[j, i, lag]``, so each class gives only lag 0 and the lags after it.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from frame_kernels.backends.transforms import TOOM_COOK_TAPS, transform
from frame_kernels.core.precision import in_pieces, products_are_rounded
from frame_kernels.core.products import product

_CACHED_ENTRIES = 1 << 15


class Scratch:
    """Arrays that one layer after another reuses, since fresh memory is slow on the CPU."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._none = torch.empty(0, dtype=dtype, device=device)
        self._arrays: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if self._arrays.get(name, self._none).numel() < size:
            self._arrays[name] = self._none.new_empty(size)
        return self._arrays[name][:size].view(shape)


class Correlation(Protocol):
    def gram(self) -> Tensor:
        """``z[lag, group, i, j]``, for lag 0 and after."""

    def adjoint(self, factors: Tensor) -> Tensor:
        """The sum over j and all lags of ``factors[lag, g, i, j] * bank[g, j, :, t + lag]``.

        `factors` has the lags of `gram`, and may be overwritten.
        """


def correlation(bank: Tensor, scratch: Scratch) -> Correlation:
    """For a bank ``[groups, rows, columns, *taps]``."""
    longest = max(bank.shape[3:], default=1)
    if longest == 1:
        return OneTap(bank)
    return ToomCook(bank, scratch) if longest <= TOOM_COOK_TAPS else Fourier(bank)


class OneTap:
    def __init__(self, bank: Tensor) -> None:
        self.shape = bank.shape
        self.matrix = bank.flatten(2)

    def gram(self) -> Tensor:
        return _multiply(self.matrix, self.matrix.mT)[None]

    def adjoint(self, factors: Tensor) -> Tensor:
        if self.matrix.mT.is_contiguous():  # stay in the weight's own layout
            return _multiply(self.matrix.mT, factors[0].mT).mT.view(self.shape)
        return _multiply(factors[0], self.matrix).view(self.shape)


class ToomCook:
    """The partner of point p is point -1 - p, so half of the products are transposes."""

    def __init__(self, bank: Tensor, scratch: Scratch) -> None:
        self.shape, self.scratch = bank.shape, scratch
        self.evaluate, self.interpolate = _matrices(bank.shape[3:], bank.dtype, bank.device)
        self.points, taps = self.evaluate.shape
        # [point, group, row, column]
        self.values = scratch.take("values", self.points, *bank.shape[:3])
        entries = scratch.take("entries", *bank.shape).copy_(bank).view(-1, taps)
        _multiply_into(self.evaluate, entries.T, self.values.flatten(1))
        self.products = scratch.take("products", self.points, *bank.shape[:2], bank.shape[1])

    def gram(self) -> Tensor:
        for own, partners in self._batches(self.points // 2 + 1):
            block = _multiply(self.values[own], _reverse(self.values[partners]).mT)
            self.products[own], self.products[partners] = block, _reverse(block).mT
        z = self.scratch.take("z", len(self.interpolate), *self.products.shape[1:])
        _multiply_into(self.interpolate, self.products.flatten(1), z.flatten(1))
        return z

    def adjoint(self, factors: Tensor) -> Tensor:
        factors[0].mul_(0.5)  # lag 0 is its own mirror image
        spread = self.products
        _multiply_into(self.interpolate.T, factors.flatten(1), spread.flatten(1))
        for own, partners in self._batches(self.points):
            # The values at a point give way to the gradient at its partner.
            weighed = _reverse(spread[partners]) + spread[own].mT
            self.values[own] = _multiply(weighed, self.values[own])
        entries = self.scratch.take("entries", self.evaluate.shape[1], *self.shape[:3])
        _multiply_into(self.evaluate.flip(0).T, self.values.flatten(1), entries.flatten(1))
        return entries.movedim(0, -1).view(self.shape)

    def _batches(self, count: int) -> list[tuple[slice, slice]]:
        """The first `count` points and their partners: at once, or singly to stay in cache."""
        step = 1 if self.values.is_cpu and self.values[0].numel() > _CACHED_ENTRIES else count
        return [
            (slice(first, first + step), slice(self.points - first - step, self.points - first))
            for first in range(0, count, step)
        ]


class Fourier:
    def __init__(self, bank: Tensor) -> None:
        self.taps = bank.shape[3:]
        self.sizes = [2 * taps for taps in self.taps]
        self.after, self.before = _wrapped_lags(self.taps, bank.device)
        leading = bank.movedim((0, 1, 2), (-3, -2, -1))
        self.values = self._transformed(torch.fft.rfftn, leading).contiguous()

    def gram(self) -> Tensor:
        products = _multiply(self.values.conj(), self.values.mT)
        z = self._transformed(torch.fft.irfftn, products)
        return z.flatten(0, -4).index_select(0, self.after)

    def adjoint(self, factors: Tensor) -> Tensor:
        mirrored = factors.new_zeros(math.prod(self.sizes), *factors.shape[1:])
        mirrored.index_copy_(0, self.after, factors.mT).index_copy_(0, self.before, factors)
        spread = self._transformed(torch.fft.rfftn, mirrored.unflatten(0, self.sizes))
        wrapped = self._transformed(torch.fft.irfftn, _multiply(spread, self.values))
        return wrapped[tuple(map(slice, self.taps))].movedim((-3, -2, -1), (0, 1, 2))

    def _transformed(self, fft: Callable[..., Tensor], grid: Tensor) -> Tensor:
        """Over all but the last three axes. MPS can transform only a tensor's last four."""
        batch = grid.movedim((-3, -2, -1), (0, 1, 2)).flatten(0, 2)
        result: Tensor = fft(batch, self.sizes).movedim(0, -1).unflatten(-1, grid.shape[-3:])
        return result


def _is_rounded(operand: Tensor) -> bool:
    """Interpolation would magnify that rounding. Only on the CPU is a product a convolution."""
    single = operand.dtype in (torch.float32, torch.complex64)
    return single and products_are_rounded(operand.device, convolutions=operand.is_cpu)


def _multiply_into(left: Tensor, right: Tensor, out: Tensor) -> None:
    if _is_rounded(left):
        out.copy_(in_pieces(torch.mm, left, right))
    else:
        torch.mm(left, right, out=out)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return in_pieces(product, left, right) if _is_rounded(left) else product(left, right)


def _reverse(batch: Tensor) -> Tensor:
    return batch.flip(0) if len(batch) > 1 else batch


@functools.lru_cache(maxsize=64)
def _matrices(taps: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    evaluate = interpolate = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    for axis in map(transform, taps):
        evaluate = torch.kron(evaluate, torch.from_numpy(axis.evaluate))
        interpolate = torch.kron(interpolate, torch.from_numpy(axis.interpolate))
    later = interpolate[len(interpolate) // 2 :]
    return evaluate.to(dtype).to(device), later.to(dtype).to(device)  # MPS has no float64


@functools.lru_cache(maxsize=64)
def _wrapped_lags(taps: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where lag 0 and the later lags, and then their negatives, lie on a circular grid."""
    lags = np.meshgrid(*(np.arange(1 - size, size) for size in taps), indexing="ij")
    places = np.ravel_multi_index(lags, [2 * size for size in taps], mode="wrap").ravel()
    centre = len(places) // 2
    return (
        torch.tensor(places[centre:], device=device),
        torch.tensor(places[centre::-1].copy(), device=device),
    )
