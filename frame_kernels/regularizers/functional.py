"""The penalty and the Gram row sums of one weight."""

from collections.abc import Sequence

from torch import Tensor

from frame_kernels.core.geometry import Side
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName, Job, LayerSpec
from frame_kernels.core.validation import checked_backend, checked_bounds, checked_geometry
from frame_kernels.runtime.dispatch import evaluate


def frame_penalty(
    weight: Tensor,
    bounds: tuple[float, float] = DEFAULT_BOUNDS,
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transposed: bool = False,
    side: Side = "auto",
    backend: BackendName = "auto",
) -> Tensor:
    """The frame penalty R of one layer: zero when Gershgorin's discs lie within `bounds`.

    Args:
        weight: as ``nn.Linear``, ``nn.ConvNd`` or ``nn.ConvTransposeNd`` stores it.
        bounds: (A, B), the interval for the eigenvalues of the layer's Gram matrix.
        stride: the layer's own, as are `dilation` and `groups`.
        transposed: whether `weight` is ``[inputs, outputs / groups, ...]``.
        side: "input" for TᵀT, "output" for TTᵀ, "auto" for the smaller.
        backend: one of `available_backends`, or "auto" for the best.

    Returns:
        A differentiable scalar: float64 for a float64 weight, otherwise float32.
    """
    geometry = checked_geometry(weight, stride, dilation, groups, transposed, side)
    spec = LayerSpec("weight", geometry, checked_bounds(bounds))
    return evaluate(Job((spec,), "sum", checked_backend(backend)), [weight])


def gram_row_sums(
    weight: Tensor,
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transposed: bool = False,
    side: Side = "auto",
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """The diagonal of a layer's Gram matrix, and each row's sum of off-diagonal magnitudes.

    Takes the arguments of `frame_penalty`. Both results are 1-D and differentiable, and are
    ordered by group, then channel, then phase.
    """
    geometry = checked_geometry(weight, stride, dilation, groups, transposed, side)
    spec = LayerSpec("weight", geometry, DEFAULT_BOUNDS)
    sums = evaluate(Job((spec,), "rows", checked_backend(backend)), [weight])
    return sums[0], sums[1]
