"""Two ways to apply the inverse of a layer's Gram at one size, and to learn its extremes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.analysis.spectrum import Operator
from frame_kernels.analysis.windows import Windows
from frame_kernels.core.job import Interval

ITERATIONS = 2000  # enough for a condition number of about 40,000
_RECOVERED = 1e-4  # a lost direction escapes `probe` with about this probability


class Inverse(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    extremes: Interval  # proved, or estimated


def conjugate_gradients(
    gram: Callable[[Tensor], Tensor], target: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Each step's solution and residual, and by sample that one's square and the step's length."""
    solution, residual, direction = torch.zeros_like(target), target, target
    squares = _dot(residual, residual)
    for _ in range(ITERATIONS):
        image = gram(direction)
        curvature = _dot(direction, image)
        length = torch.where(curvature > 0, squares / curvature, 0)
        solution, residual = (
            solution.addcmul(length, direction),
            residual.addcmul(length, image, value=-1),
        )
        previous, squares = squares, _dot(residual, residual)
        yield solution, residual, squares, length
        direction = residual.addcmul(torch.where(previous > 0, squares / previous, 0), direction)


def iterative(gram: Callable[[Tensor], Tensor], extremes: Interval, precision: float) -> Inverse:
    middle = sum(extremes) / 2
    # Adding the last residual costs no product, and leaves at most this times its norm as error.
    spread = max(middle / extremes.lower - 1, precision) if extremes.lower else 0

    def apply(target: Tensor) -> Tensor:
        # Squares of very small or large samples would leave the range of float32.
        sizes = target.abs().amax(list(range(1, target.ndim)), keepdim=True)
        sizes = sizes.masked_fill_(sizes == 0, 1)
        steps = conjugate_gradients(lambda x: gram(x).div_(middle), target / sizes)
        for solution, residual, squares, _ in steps:  # noqa: B007
            if not (squares > (precision / spread) ** 2 * _dot(solution, solution)).any():
                break
        return solution.add_(residual).mul_(sizes / middle)

    return Inverse(apply, extremes)


def probe(gram: Callable[[Tensor], Tensor], support: Tensor) -> Interval:
    """Estimates the extremes on the entries in `support`; the lower one is 0 if in doubt.

    A random vector has a part in every direction, so if it is recovered, none is lost.
    """
    generator = torch.Generator().manual_seed(0)
    known = torch.randn(support.shape, generator=generator, dtype=torch.float64, device="cpu")
    known = known.to(support.device) * support
    target = gram(known)
    squares, lengths, recovered = [_dot(target, target).item()], [], False
    for solution, _, square, length in conjugate_gradients(gram, target):
        if not length.item():
            break
        squares.append(square.item())
        lengths.append(length.item())
        recovered = bool((solution - known).norm() < _RECOVERED)
        if recovered or squares[-1] < 1e-28 * squares[0]:
            break
    if not lengths:
        return Interval(0.0, 0.0)
    # The steps' lengths give the Lanczos matrix, whose extremes converge to the Gram's.
    inverse, norms = 1 / known.new_tensor(lengths), known.new_tensor(squares[:-1])
    factor = inverse.sqrt().diag() + (inverse[:-1] * norms[1:] / norms[:-1]).sqrt().diag(-1)
    least, most = torch.linalg.eigvalsh(factor @ factor.T).aminmax()
    return Interval(0.8 * max(0.0, least.item()) * recovered, 1.2 * most.item())  # from within


class Periodic:
    """For a layer that is circulant at this size: one small system for each frequency."""

    def __init__(self, operator: Operator, windows: Windows) -> None:
        self.operator, self.windows = operator, windows
        self.grid = [axis.windows for axis in windows.axes]
        self.sources = windows.sources[tuple(map(slice, self.grid))]

    def extremes(self) -> Interval:
        return self.operator.extremes(self.grid)

    def apply(self, target: Tensor) -> Tensor:
        bank, axes = self.operator.bank, list(range(3, 3 + len(self.grid)))
        x = self.windows.gather(target, self.sources) if bank.rows_are_channels else target
        x = x.unflatten(1, (bank.groups, -1))  # [batch, group, row, *cell]
        if bank.tap_count == 1:
            columns = x.movedim(0, 2)
            solved = self._solve(self.operator.matrix(), columns.flatten(2))
            x = solved.unflatten(2, columns.shape[2:]).movedim(2, 0)
        else:
            waves = torch.fft.rfftn(x, dim=axes).transpose(0, 2)  # [row, group, batch, *frequency]
            parts = [
                self._solve(symbols, waves[(..., *map(torch.from_numpy, at))].permute(3, 1, 0, 2))
                for at, symbols in self.operator.symbols(self.grid, self.windows.steps)
            ]
            waves = torch.cat(parts).permute(3, 1, 2, 0).unflatten(3, waves.shape[3:])
            x = torch.fft.irfftn(waves, self.grid, dim=axes)
        x = x.flatten(1, 2)
        return self.windows.scatter(x, self.sources) if bank.rows_are_channels else x

    def _solve(self, matrices: Tensor, columns: Tensor) -> Tensor:
        matrices = matrices.to(columns.device)
        gram = matrices @ matrices.mH
        solution: Tensor = torch.linalg.solve(
            gram.mT if self.operator.bank.rows_are_channels else gram, columns
        )
        return solution


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """For each sample, with axes of size 1 to broadcast."""
    return (left * right).sum(list(range(1, left.ndim)), keepdim=True)
