"""The regularizers that the thesis compares with, and the frame penalty of a flattened kernel.

Each takes the `strength`, `layers` and `exclude` of `FrameRegularizer`. A grouped layer is a
block-diagonal matrix, so its groups never interact.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from frame_kernels.core.geometry import Geometry, bank_of
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName, Bounds, Job, LayerSpec
from frame_kernels.core.plan import result_dtype
from frame_kernels.core.validation import checked_backend, checked_bounds
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import Selection
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.runtime.dispatch import evaluate

_SHORTEST_FILTER = 1e-12  # a shorter one has no direction
_SMALLEST_DISTANCE = 1e-3  # float32 cannot tell a smaller one from its rounding error
_FIRST_ITERATIONS = 50


def _flattened(weight: Tensor, geometry: Geometry) -> Tensor:
    """``[group, row, column]``: the kernel as a matrix, with the shorter side first."""
    x = weight.reshape(geometry.groups, len(weight) // geometry.groups, -1)
    return x if x.shape[1] <= x.shape[2] else x.mT


class _LayerByLayer(Regularizer):
    """A penalty that is a few PyTorch operations on each weight, in at least float32."""

    @abstractmethod
    def _penalty(self, weight: Tensor, layer: Layer) -> Tensor: ...

    def per_layer(self) -> Tensor:
        penalties = []
        for layer, stored in zip(self._sites, self._weights(), strict=True):
            weight = layer.whole(stored)
            with torch.autocast(weight.device.type, enabled=False):
                penalties.append(self._penalty(weight.to(result_dtype(weight.dtype)), layer))
        return torch.stack([penalty.to(penalties[0].device) for penalty in penalties])


class HypersphericalEnergy(_LayerByLayer):
    """The mean over pairs of 1 / distance between normalised filters (Liu et al., 2018).

    A filter is the weights of one output channel. Distances count as at least 1e-3, so equal
    filters stay finite, and a zero filter counts as orthogonal to the others.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 1.0,
        layers: Selection = "*",
        exclude: Selection = (),
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)

    def _penalty(self, weight: Tensor, layer: Layer) -> Tensor:
        x = weight.unflatten(0, (layer.geometry.groups, -1))
        x = (x.transpose(1, 2) if layer.geometry.transposed else x).flatten(2)
        groups, filters, _ = x.shape
        lengths = vector_norm(x, dim=2, keepdim=True)
        x = x / lengths.masked_fill(lengths < _SHORTEST_FILTER, math.inf)
        squared_distances = (2 - 2 * (x @ x.mT)).clamp(min=_SMALLEST_DISTANCE**2)
        pairs = groups * filters * (filters - 1) // 2
        energy: Tensor = squared_distances.rsqrt().triu(1).sum()
        return energy / max(pairs, 1)


class WeightOrthogonalization(_LayerByLayer):
    """The Frobenius norm of V - I, V the flattened kernel's smaller Gram (Xie et al., 2017)."""

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 0.01,
        layers: Selection = "*",
        exclude: Selection = (),
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)

    def _penalty(self, weight: Tensor, layer: Layer) -> Tensor:
        x = _flattened(weight, layer.geometry)
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        norm: Tensor = vector_norm(x @ x.mT - identity)
        return norm


class SRIP(_LayerByLayer):
    """The spectral norm of V - I, V the flattened kernel's smaller Gram (Bansal et al., 2018).

    Like ``spectral_norm``, it estimates the norm from below by power iteration, and every call
    takes `iterations` more steps from where the last one stopped.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 0.01,
        iterations: int = 2,
        layers: Selection = "*",
        exclude: Selection = (),
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)
        if not isinstance(iterations, int) or iterations < 1:
            raise ValueError(f"iterations must be an integer of at least 1, not {iterations!r}.")
        self._iterations = iterations
        self._vectors: dict[str, Tensor] = {}

    def _penalty(self, weight: Tensor, layer: Layer) -> Tensor:
        x = _flattened(weight, layer.geometry)

        def excess(vector: Tensor) -> Tensor:  # (V - I) vector, as [group, 1, row]
            return vector @ x @ x.mT - vector

        shape, iterations = (x.shape[0], 1, x.shape[1]), self._iterations
        vector = self._vectors.get(layer.name)
        if vector is None or vector.shape != shape:
            generator = torch.Generator().manual_seed(0)
            vector = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            vector /= vector_norm(vector, dim=2, keepdim=True)
            iterations += _FIRST_ITERATIONS
        with torch.no_grad():
            vector = vector.to(x)
            for _ in range(iterations):
                image = excess(vector)
                length = vector_norm(image, dim=2, keepdim=True)
                # An orthogonal or a non-finite weight must not spoil the vector for later calls.
                vector = torch.where((length > 0) & (length < math.inf), image / length, vector)
        self._vectors[layer.name] = vector
        norms: Tensor = vector_norm(excess(vector), dim=2)
        return norms.amax()


class OrthogonalConvolutions(Regularizer):
    """The Frobenius norm of V - I, V the block-Toeplitz Gram (Wang et al., 2020).

    The norm is over the rows of one output position, as in the authors' self-convolution.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 0.01,
        layers: Selection = "*",
        exclude: Selection = (),
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)
        specs = tuple(
            LayerSpec(layer.label, layer.geometry, Bounds(1.0, 1.0)) for layer in self._sites
        )
        self._job = Job(specs, "layers", checked_backend(backend), "distance")

    def per_layer(self) -> Tensor:
        weights = self._weights()
        means = evaluate(self._job, weights)
        banks = [
            bank_of(w.shape, t.geometry) for w, t in zip(weights, self._job.specs, strict=True)
        ]
        squares = means * means.new_tensor([bank.groups * bank.rows for bank in banks])
        zero = squares == 0  # where the root has no derivative; a norm's is 0 there
        return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


class FlattenedFrameRegularizer(Regularizer):
    """The frame penalty of each kernel flattened to a matrix, which the thesis calls im2col.

    It ignores the overlaps of a kernel with its own shifts, so zero does not prove that a
    convolution is within `bounds`. A call gives `strength` times the sum of R / rows.
    """

    def __init__(
        self,
        model: nn.Module,
        bounds: tuple[float, float] = DEFAULT_BOUNDS,
        *,
        strength: float = 0.03,
        layers: Selection = "*",
        exclude: Selection = (),
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)
        bounds = checked_bounds(bounds)
        specs = tuple(
            LayerSpec(layer.label, layer.geometry._replace(stride=(), dilation=()), bounds)
            for layer in self._sites
        )
        self._job = Job(specs, "scaled", checked_backend(backend))

    def __call__(self) -> Tensor:
        return evaluate(self._job, self._matrices(), self._factor())

    def per_layer(self) -> Tensor:
        return evaluate(self._job.by_layer(), self._matrices())

    def _matrices(self) -> list[Tensor]:
        pairs = zip(self._sites, self._weights(), strict=True)
        return [layer.whole(weight).flatten(1) for layer, weight in pairs]
