"""The Lipschitz constant, in the Euclidean norm, of each ATen operation that has one.

A rule gets the operation's arguments by name. Those that depend on the network's input are flows,
and the others are their values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frame_kernels.analysis.flow import Flow, LinearMap
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.modules import Padding


class NoRule(Exception):
    """Says what the operation is or does, so that it has no constant."""


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: dict[str, Any]
    shape: tuple[int, ...]  # of its first result
    run: Callable[[Tensor], Tensor]  # on the CPU, with this in place of its first argument

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def flows(self) -> list[Flow]:
        values = [x for v in self.arguments.values() for x in (v if isinstance(v, list) else [v])]
        return [value for value in values if isinstance(value, Flow)]

    def only(self, name: str = "input") -> Flow:
        """That argument, which must be the only flow."""
        flow, *others = self.flows()
        if others:
            raise NoRule("is a product of two branches, which has no finite constant")
        if id(flow) != id(self[name]):
            raise NoRule(f"has no rule where another argument than its {name} varies")
        return flow


Rule = Callable[[Operation], Flow]
RULES: dict[str, Rule] = {}

RESHAPES = {"view", "reshape", "_unsafe_view", "view_copy", "flatten", "unflatten", "squeeze"}
RESHAPES |= {"unsqueeze", "permute", "transpose", "t", "movedim", "swapaxes", "flip", "roll", "neg"}
RESHAPES |= {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"}
RESHAPES |= {"tensor_split", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}

# The largest slope of each, rounded up.
_SLOPES = dict.fromkeys(["relu", "relu6", "hardtanh", "tanh", "log_sigmoid"], 1.0)
_SLOPES |= dict.fromkeys(["clamp", "clamp_min", "clamp_max", "clip", "abs", "sin", "cos"], 1.0)
_SLOPES |= dict.fromkeys(["sort", "topk", "amax", "amin", "logsumexp", "masked_fill"], 1.0)
_SLOPES |= {"sigmoid": 0.25, "hardsigmoid": 1 / 6, "hardswish": 1.5, "softmax": 0.5}
_SLOPES |= {"gelu": 1.129, "silu": 1.0999, "mish": 1.0885, "selu": 1.7581}
_POWER_STEPS = 8
_SEAMLESS = 20  # softplus turns linear at its threshold, with a jump of exp(-threshold)


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@rule(" ".join([*RESHAPES, *_SLOPES]))
def _fixed(operation: Operation) -> Flow:
    flow = operation.only()
    return flow.times(_SLOPES.get(operation.name, 1.0) * max(1, flow.spread(operation.shape)))


@rule("clone alias detach contiguous _to_copy to type_as lift_fresh_copy")
def _same(operation: Operation) -> Flow:
    flow: Flow = operation["input"]
    return flow


@rule("leaky_relu prelu _prelu_kernel elu celu softplus log_softmax")
def _activation(operation: Operation) -> Flow:
    flow, given = operation.only(), operation.arguments
    if operation.name == "log_softmax":
        return flow.times(math.sqrt(flow.shape[given["dim"]]))
    if given.get("threshold", _SEAMLESS) < _SEAMLESS:
        raise NoRule(f"jumps at a threshold below {_SEAMLESS}")
    if (operation.name == "celu" and given["alpha"] < 0) or given.get("input_scale", 1) < 0:
        raise NoRule("grows exponentially")
    below = given.get("negative_slope", given.get("weight", 1))
    if operation.name == "elu":
        below = given["alpha"] * given["input_scale"]
    largest = _tensor(below).abs().clamp(min=1).max().item()
    return flow.times(abs(given.get("scale", 1)) * largest)


@rule("add sub rsub copy")
def _sum(operation: Operation) -> Flow:
    alpha = abs(operation.arguments.get("alpha", 1))
    weights = {"copy": {"src": 1}, "rsub": {"input": alpha, "other": 1}}.get(
        operation.name, {"input": 1, "other": alpha}
    )
    flows = [(w, x) for name, w in weights.items() if isinstance(x := operation[name], Flow)]
    terms = [(weight * flow.spread(operation.shape), flow) for weight, flow in flows]
    if not terms:
        return operation.flows()[0].times(0.0)
    return terms[0][1] if [weight for weight, _ in terms] == [1] else Flow(terms, summed=True)


@rule("cat concat concatenate stack slice_scatter select_scatter maximum minimum max min where")
def _side_by_side(operation: Operation) -> Flow:
    if isinstance(operation.arguments.get("condition"), Flow):
        raise NoRule("chooses by its input's values")
    broadcasts = operation.name in ("where", "maximum", "minimum") or "other" in operation.arguments
    return Flow([(x.spread(operation.shape) if broadcasts else 1.0, x) for x in operation.flows()])


@rule("mul div true_divide")
def _product(operation: Operation) -> Flow:
    if operation.arguments.get("rounding_mode"):
        raise NoRule("rounds")
    if isinstance(operation["other"], Flow):
        if operation.name != "mul":
            raise NoRule("divides by a branch, which has no finite constant")
        return operation.only("other").scaled(_tensor(operation["input"]), operation.shape)
    scale = _tensor(operation["other"])
    return operation.only().scaled(scale if operation.name == "mul" else 1 / scale, operation.shape)


@rule("addcmul")
def _affine(operation: Operation) -> Flow:
    """With constants for all but one of its factors."""
    name, other = ("tensor1", "tensor2")[:: 1 if isinstance(operation["tensor1"], Flow) else -1]
    flow = operation.only(name)
    return flow.scaled(_tensor(operation[other]) * operation["value"], operation.shape)


@rule("linalg_vector_norm")
def _norm(operation: Operation) -> Flow:
    if operation["ord"] < 2:
        raise NoRule("has no rule below the Euclidean norm")
    return operation.only().times(1.0)


@rule("_native_batch_norm_legit_no_training batch_norm cudnn_batch_norm instance_norm")
@rule("_native_batch_norm_legit layer_norm group_norm rms_norm")
def _normalisation(operation: Operation) -> Flow:
    flow, given = operation.only(), operation.arguments
    gain = _tensor(1 if given["weight"] is None else given["weight"])
    epsilon = given["eps" if "eps" in given else "epsilon"]
    if given.get("running_var") is None or given.get("training") or given.get("use_input_stats"):
        if not (epsilon and epsilon > 0):
            raise NoRule("has no positive eps of its own, and so no finite constant")
        return flow.times(gain.abs().max().item() / math.sqrt(epsilon))
    scale = gain / (_tensor(given["running_var"]) + epsilon).sqrt()
    return flow.scaled(scale.reshape(-1, *[1] * (len(flow.shape) - 2)), operation.shape)


@rule("linear matmul mm addmm")
def _matrix(operation: Operation) -> Flow:
    names = {"linear": "input weight", "matmul": "input other", "mm": "input mat2"}
    left, right = names.get(operation.name, "mat1 mat2").split()
    on_the_left = isinstance(operation[right], Flow)
    varying, fixed = (right, left) if on_the_left else (left, right)
    flow, weight = operation.only(varying), operation[fixed]
    if weight.ndim > 2:
        raise NoRule("has no rule for a batch of matrices")
    # A scale can be folded in only if the matrix's outputs are the result's last axis.
    folds = weight.ndim == 2 and not on_the_left
    geometry = Geometry(transposed=operation.name != "linear")
    product = flow.times(LinearMap(torch.atleast_2d(weight), geometry))
    alpha = abs(operation.arguments.get("alpha", 1))
    if folds and alpha == 1:
        return product
    product.operations.append(operation.name)
    return product.times(alpha)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(operation: Operation) -> Flow:
    flow, weight = operation.only(), operation["weight"]
    axes, transposed = weight.ndim - 2, "transpose" in operation.name
    stride, dilation = (_per_axis(operation[name], axes) for name in ("stride", "dilation"))
    spans = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    padding = Padding.zeros(
        operation["padding"], spans, operation.arguments.get("output_padding", 0)
    )
    if flow.padded and not (transposed or np.any(padding.amounts)):
        amounts, mode = flow.padded
        if mode != "constant" and min(amounts) >= 0 and len(amounts) <= 2 * axes:
            flow, padding = flow.terms[0][1], Padding.explicit(amounts, mode, axes)
    geometry = Geometry(stride, dilation, operation["groups"], transposed)
    return flow.times(LinearMap(weight, geometry, padding, flow.shape[-axes:]))


@rule(
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"
)
@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d")
@rule("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
@rule("upsample_bilinear2d upsample_trilinear3d mean sum pad constant_pad_nd expand repeat tile")
@rule("repeat_interleave index index_select gather im2col col2im unfold")
def _averaging(operation: Operation) -> Flow:
    """If A has no negative entry, no eigenvalue of AᵀA exceeds the most that it grows an entry of
    a positive vector (Collatz). A few steps of power iteration make that close.
    """
    flow, largest = operation.only(), math.inf
    vector = torch.ones(flow.shape, dtype=torch.float64, device="cpu")
    offset, transposed, *_ = torch.func.vjp(operation.run, 0 * vector)
    for _ in range(_POWER_STEPS):
        (image,) = transposed(operation.run(vector) - offset)
        growth = (image / vector)[image > 0]
        largest = min(largest, growth.max().item() if len(growth) else 0)
        if not largest or largest <= 1.001 * growth.min():
            break
        vector = image / largest
    result = flow.times(math.sqrt(largest))
    if operation.name == "pad":
        result.padded = operation["pad"], operation["mode"]
    return result


@rule("max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices")
@rule("max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _max_pool(operation: Operation) -> Flow:
    """A pixel can be the largest of every window that it is in."""
    flow, axes = operation.only(), int(operation.name.partition("pool")[2][0])
    copies = 1
    for axis in range(-axes, 0):
        pixels, windows = flow.shape[axis], operation.shape[axis]
        if "adaptive" in operation.name:
            edges = np.arange(windows + 1) * pixels
            members = map(np.arange, edges[:-1] // windows, -(-edges[1:] // windows))
            most = np.bincount(np.concatenate(list(members))).max()
        else:
            size, dilation = (
                _per_axis(operation[x], axes)[axis] for x in ("kernel_size", "dilation")
            )
            stride = _per_axis(operation["stride"] or operation["kernel_size"], axes)[axis]
            most = math.ceil(size * math.gcd(stride, dilation) / stride)
        copies *= min(windows, int(most))
    return flow.times(math.sqrt(copies))


@rule("stated")
def _stated(operation: Operation) -> Flow:
    return Flow([(1.0, flow) for flow in operation.flows()], operation["constant"])


@rule("scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd")
def _attention(operation: Operation) -> Flow:
    raise NoRule("is attention, which has no finite constant")


@rule("bmm baddbmm einsum pow square")
def _other_product(operation: Operation) -> Flow:
    if len(operation.flows()) > 1 or operation.name in ("pow", "square"):
        raise NoRule("is a product of two branches, which has no finite constant")
    raise NoRule("has no rule")


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu().double()  # some devices have no float64
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _per_axis(value: Any, axes: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(value, axes).tolist())
