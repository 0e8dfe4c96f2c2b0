"""The canonical dual frame: from a layer's output back to its input."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from frame_kernels.analysis.borders import Axis, Borders
from frame_kernels.analysis.pseudo_inverse import PseudoInverse
from frame_kernels.analysis.running import RunningLayer, Size, read_layer
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import bank_of, spans
from frame_kernels.core.modules import Padding


def reconstruct(layer: nn.Module, output: Tensor, input_size: Size | None = None) -> Tensor:
    """The input that gave ``output = layer(input)``, by the canonical dual frame (TᵀT)⁻¹Tᵀ.

    For a layer that reduces dimension it is the input's projection on the span of the rows.
    Inputs that the kernel never reads come back as zero. The result has the dtype of `output`.
    If `output` requires a gradient, the result is differentiable in it and in the layer.

    Args:
        layer: a Linear, ConvNd or ConvTransposeNd layer, with any padding.
        output: as the layer returns it, bias included.
        input_size: without batch and channels. Several sizes give a strided convolution the same
            output size, and by default the multiple of the stride is taken.

    Raises:
        NotAFrameError: part of the input is lost, if only in the rounding of `output`.
    """
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"output must be a floating-point tensor, not {kind}.")
    running = read_layer(layer, evaluating=False)
    if running.doubt:
        running.vouched([], "Copy its weight into a plain layer, if that computes the same.")
    device = torch.device("cpu") if output.is_mps else output.device  # which has no float64
    batch, y = _batched(running, output.to(device))
    if not running.operator.bank.kernel:
        running, input_size = _as_convolution(running), None
    axes = _axes(running, y.shape[2:], input_size)
    tracked = torch.is_grad_enabled() and output.requires_grad
    with torch.autocast(device.type, enabled=False), torch.set_grad_enabled(tracked):
        dual = PseudoInverse(running, axes, output.dtype, device)
        signal = y.to(dual.dtype)
        if layer.bias is not None:
            signal = signal - layer.bias.to(device).to(signal).view(-1, *[1] * len(axes))  # type: ignore[operator]
        x = dual.apply(signal)
        with torch.no_grad():
            dual.check_noise(x, y)
            if input_size is None and not running.layer.geometry.transposed:
                dual.check_size(x, signal)
    if running.layer.geometry.stride:
        return x.reshape(*batch, *x.shape[1:]).to(output)
    return x[0].T.reshape(*batch, -1).to(output)


def _batched(running: RunningLayer, output: Tensor) -> tuple[torch.Size, Tensor]:
    """The batch's shape, and ``[batch, channel, *size]``. A Linear's samples become its pixels."""
    bank, axes = running.operator.bank, len(running.operator.bank.kernel)
    channels = bank.groups * (bank.channels if running.layer.geometry.transposed else bank.filters)
    fits = output.ndim - axes in (1, 2) if axes else output.ndim >= 1
    if not fits or output.shape[-axes - 1] != channels or not output.numel():
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but {running.layer.label} returns {channels} "
            f"channels followed by {axes} spatial axes; pass what the layer returned."
        )
    y = output.reshape(-1, *output.shape[-axes - 1 :])
    return output.shape[: -axes - 1], y if axes else y.T[None]


def _as_convolution(running: RunningLayer) -> RunningLayer:
    weight = running.operator.weight[..., None]
    geometry = running.layer.geometry._replace(stride=(1,), dilation=(1,))
    bank = bank_of(weight.shape, geometry)
    borders = Borders(bank, geometry, Padding.zeros(0, [0]))
    return running._replace(operator=Operator(weight, geometry, bank), borders=borders)


def _axes(running: RunningLayer, size: Sequence[int], input_size: Size | None) -> list[Axis]:
    """Of the run that gives an output of this `size`."""
    bank, geometry, padding = running.borders
    label, lengths = running.layer.label, []
    for index, span in enumerate(spans(bank, geometry)):
        length, stride = size[index], geometry.stride[index]
        unpadded = span + 1 - sum(padding.amounts[index])
        if geometry.transposed:
            lengths.append((length - unpadded - padding.extra[index]) // stride + 1)
        else:
            least = max(1, (length - 1) * stride + unpadded)
            lengths.append(-(-least // stride) * stride)
    if min(lengths) < 1:
        raise ValueError(
            f"output of size {tuple(size)} is smaller than the kernel of {label}; "
            "pass what the layer returned."
        )
    axes = running.axes(lengths if input_size is None else input_size)
    given = tuple(axis.pixels if geometry.transposed else axis.windows for axis in axes)
    if geometry.transposed:  # `output_size` can have chosen another output padding
        extras = np.subtract(size, given) + padding.extra
        if ((extras >= 0) & (extras < np.maximum(geometry.stride, geometry.dilation))).all():
            return [axis._replace(pixels=n) for axis, n in zip(axes, size, strict=True)]
    elif given == tuple(size):
        return axes
    raise ValueError(
        f"{label} turns an input of size {input_size or tuple(lengths)} into {given}, but output "
        f"has size {tuple(size)}; pass the real input_size."
    )
