"""Starts layers as tight frames."""

import math

import torch
from torch import Tensor, nn

from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.core.plan import result_dtype
from frame_kernels.core.validation import is_sharded
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.training.targets import Targets, check_writable, own_part


def init_tight_frame_(
    model: nn.Module,
    bounds: GivenBounds = None,
    *,
    layers: Selection = "*",
    exclude: Selection = (),
    generator: torch.Generator | None = None,
) -> None:
    """Makes all eigenvalues of each layer's Gram equal, so that its penalty is zero.

    Each group gets a scaled random orthogonal matrix on the taps nearest the kernel's centre, one
    per phase, and zeros elsewhere. Biases stay as they are. After an interrupt, each layer has its
    old weight or its new one.

    Args:
        model: one layer, or a model whose layers are chosen as in `FrameRegularizer`.
        bounds: (A, B), or a dict of them as in `FrameRegularizer`, for eigenvalues of (A + B) / 2.
            A layer with none keeps its gain, which is its mean eigenvalue.
        layers: which layers to cover, by name pattern, type or predicate. One that is frozen,
            tied to an embedding or part of an adapter is covered only if it is named.
        exclude: which of those to leave out.
        generator: the source of randomness; PyTorch's global one by default, as in ``nn.init``.
    """
    targets = Targets(model, bounds, layers, exclude)
    given, stored = targets.bounds, targets.stored()
    chosen = sorted(set(range(len(stored))) - set(targets.spared()))
    for index in chosen:  # first, so that a refusal leaves the model untouched
        check_writable(targets.layers[index], stored[index])
        if is_sharded(stored[index]):
            raise ValueError(
                f"{targets.layers[index].label} is sharded; initialise it before that."
            )
    with torch.no_grad():
        for index in chosen:
            layer = targets.layers[index]
            weight, pair = own_part(layer, stored[index]), given.get(index)
            bank = bank_of(weight.shape, layer.geometry)
            scale = math.sqrt(pair.middle) if pair else _gain(weight, bank, layer.label)
            weight.copy_(_tight_frame(bank, weight, generator).mul_(scale))


def _tight_frame(bank: Bank, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """A random weight whose Gram is the identity."""
    weight = torch.zeros_like(like, dtype=result_dtype(like.dtype))
    axes = zip(bank.kernel, bank.phases, strict=True)
    window = weight[
        (slice(None), slice(None), *(slice((n - p) // 2, (n + p) // 2) for n, p in axes))
    ]
    window.copy_(_orthogonal(bank, like, generator).reshape(window.shape))
    return weight


def _gain(weight: Tensor, bank: Bank, label: str) -> float:
    norm: float = torch.linalg.vector_norm(weight, dtype=result_dtype(weight.dtype)).item()
    if not math.isfinite(norm):
        raise ValueError(f"{label} has a NaN or infinite weight, and so no gain; give it bounds.")
    return norm / math.sqrt(bank.groups * bank.rows)


def _orthogonal(bank: Bank, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """``[group, filter, channel * phase]``, uniform among the semi-orthogonal matrices."""
    normal = torch.randn(
        (bank.groups, bank.columns, bank.rows),
        generator=generator,
        dtype=result_dtype(like.dtype),
        device=like.device if generator is None else generator.device,
    )
    q, r = torch.linalg.qr(normal.cpu() if normal.is_mps else normal)
    signed: Tensor = torch.where(r.diagonal(dim1=1, dim2=2)[:, None] < 0, -q, q)
    return signed if bank.rows_are_channels else signed.mT
