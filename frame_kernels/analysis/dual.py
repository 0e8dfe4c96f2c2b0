"""The canonical dual frame: from a layer's output back to its input."""

import math

import torch
from torch import Tensor, nn

from frame_kernels.analysis.borders import guarantee
from frame_kernels.analysis.bounds import read_layer
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import phase_pixels, spans, tap_steps
from frame_kernels.core.modules import padding_of
from frame_kernels.model.layer import Layer


class NotAFrameError(ValueError):
    """The layer loses a direction, so it has no dual frame."""


def reconstruct(layer: nn.Module, output: Tensor) -> Tensor:
    """The input that gave ``output = layer(input)``, by the canonical dual frame (TᵀT)⁻¹Tᵀ.

    For a layer that reduces dimension it is the input's projection on the span of the rows.
    Inputs that the kernel never reads come back as zero. A strided convolution's input is taken
    to be stride times the size of its output. The result is computed in float64, has the dtype
    of `output`, and is differentiable in `output` alone.

    Args:
        layer: a Linear layer, a convolution whose circular padding wraps exactly once, or a
            convolution or transposed one with no padding whose windows do not overlap.
        output: as the layer returns it, bias included.

    Raises:
        NotAFrameError: the layer's smallest singular value is lost in the rounding of `output`.
    """
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"output must be a floating-point tensor, not {kind}.")
    found, operator = read_layer(layer, output.device)
    bank, geometry = operator.bank, operator.geometry
    if reason := guarantee(found, bank, [geometry.stride]).reason:
        raise ValueError(
            f"{found.label} has no dual frame on a circular grid: {reason}. Use a ConvNd with "
            "padding_mode='circular' whose output size is its input size / stride."
        )
    axes = len(bank.kernel)
    channels = bank.groups * (bank.channels if geometry.transposed else bank.filters)
    fits = output.ndim - axes in (1, 2) if axes else output.ndim >= 1
    if not fits or output.shape[-axes - 1] != channels or not output.numel():
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but {found.label} returns {channels} "
            f"channels followed by {axes} spatial axes; pass what the layer returned."
        )
    batch, size = output.shape[: -axes - 1], output.shape[output.ndim - axes :]
    y = output.double().reshape(-1, channels, math.prod(size))
    if layer.bias is not None:
        y = y - layer.bias.detach().to(y)[:, None]  # type: ignore[operator]

    grid, image = _grid_and_image(found, operator, size)
    before = [before for before, _ in padding_of(layer)]
    pixels = torch.from_numpy(phase_pixels(bank, geometry, grid, image, before)).flatten()
    pixels = pixels.to(y.device)
    if geometry.transposed:
        y = y[..., pixels]
    y = y.reshape(len(y), bank.groups, -1, *grid)
    x = _solve(operator, y, torch.finfo(output.dtype).eps, found.label)
    if geometry.transposed:
        return x.reshape(*batch, -1, *grid).to(output.dtype)
    x = x.reshape(len(x), -1, len(pixels))
    x = x.new_zeros(*x.shape[:2], math.prod(image)).index_copy(2, pixels, x)
    return x.view(*batch, -1, *image).to(output.dtype)


def _grid_and_image(
    layer: Layer, operator: Operator, output_size: torch.Size
) -> tuple[list[int], list[int]]:
    """The cells per axis, and the pixels per axis on the side that the stride splits in phases."""
    geometry = operator.geometry
    axes = list(zip(output_size, geometry.stride, spans(operator.bank, geometry), strict=True))
    if not geometry.transposed:
        # With no padding, the last window of a dilated kernel can reach beyond its own cell.
        return list(output_size), [
            cells * stride + (0 if any(padding) else max(0, span + 1 - stride))
            for (cells, stride, span), padding in zip(axes, padding_of(layer.module), strict=True)
        ]
    extras: tuple[int, ...] = getattr(layer.module, "output_padding", ())
    grid = [(n - e - span - 1) // s + 1 for (n, s, span), e in zip(axes, extras, strict=True)]
    if min(grid, default=1) < 1:
        raise ValueError(
            f"output of size {tuple(output_size)} is smaller than the kernel of {layer.label}; "
            "pass what the layer returned."
        )
    return grid, list(output_size)


def _solve(operator: Operator, y: Tensor, resolution: float, label: str) -> Tensor:
    """From ``[batch, group, output, *grid]`` to ``[batch, group, input, *grid]``."""
    extremes = []

    def apply_dual(matrices: Tensor, columns: Tensor) -> Tensor:
        forward = matrices.mT if operator.bank.side == "input" else matrices
        u, singular, vh = torch.linalg.svd(forward, full_matrices=False)
        extremes.append(torch.stack(singular.aminmax()))
        solution: Tensor = vh.mH @ (u.mH @ columns / singular[..., None])
        return solution

    x: Tensor
    grid, axes = y.shape[3:], tuple(range(3, y.ndim))
    if operator.bank.tap_count == 1:
        columns = y.movedim(0, 2)
        x = apply_dual(operator.matrix(), columns.flatten(2))
        x = x.unflatten(2, columns.shape[2:]).movedim(2, 0)
    else:
        waves = torch.fft.rfftn(y, dim=axes).transpose(0, 2)  # [output, group, batch, *frequency]
        parts = [
            apply_dual(symbols, waves[(..., *map(torch.from_numpy, at))].permute(3, 1, 0, 2))
            for at, symbols in operator.symbols(grid, tap_steps(operator.geometry))
        ]
        waves = torch.cat(parts).permute(3, 1, 2, 0).unflatten(3, waves.shape[3:])
        x = torch.fft.irfftn(waves, grid, dim=axes)

    smallest, largest = torch.cat(extremes).aminmax()
    # The second term is the rounding of the SVD itself, as in matrix_rank.
    if smallest <= largest * max(resolution, operator.bank.columns * torch.finfo(x.dtype).eps):
        raise NotAFrameError(
            f"{label} is not a frame at this precision: the eigenvalues of its Gram run from "
            f"{smallest**2:.3g} to {largest**2:.3g}, so part of its input is lost. Start it with "
            "init_tight_frame_, or train it until certified_bounds gives a positive lower bound."
        )
    return x
