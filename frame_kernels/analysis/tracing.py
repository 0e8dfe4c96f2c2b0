"""Runs a model's graph, with a flow in place of each tensor that depends on the input."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from frame_kernels.analysis.flow import Flow
from frame_kernels.analysis.rules import RESHAPES, RULES, NoRule, Operation
from frame_kernels.core.validation import DTYPES
from frame_kernels.model.graph import place_of

_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like", "_assert_tensor_metadata"}
_SHAPE_ONLY |= {"new_zeros", "new_ones", "new_empty", "new_full"}
_BATCH_NORMS = ("_native_batch_norm", "cudnn_batch_norm")


def flows_of(graph: fx.GraphModule, inputs: list[Any]) -> tuple[Flow, list[Flow]]:
    """The flow of all outputs side by side, and the flows that operations made, in order."""
    if not any(isinstance(x, Tensor) and x.is_floating_point() for x in inputs):
        raise ValueError(
            "the example has no floating-point tensor, so there is no distance between inputs; "
            "bound the part of the model after its embedding."
        )
    tracer = _Tracer(graph)
    with torch.no_grad():
        outputs = tracer.run(*inputs, enable_io_processing=False)
    flows = [(1.0, x) for x in outputs if isinstance(x, Flow)]
    return Flow(flows or [(0.0, Flow([]))]), tracer.flows


class _Tracer(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.flows: list[Flow] = []

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            x = super().run_node(node)
            return (
                Flow([], shape=tuple(x.shape))
                if torch.is_tensor(x) and x.is_floating_point()
                else x
            )
        if node.op != "call_function":
            return super().run_node(node)
        name = getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
        if name == "copy_":  # the graph's last act, which would update a buffer
            return self.fetch_args_kwargs_from_env(node)[0][1]
        try:
            return self._call(node, name)
        except NoRule as error:
            module, kind = place_of(node)
            place = f"module {module!r} ({kind})" if module else "the model's own forward"
            raise ValueError(
                f"{name} in {place} {error}. If you know a bound for the module that holds it, "
                "give that in constants."
            ) from None

    def _call(self, node: fx.Node, name: str) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        target: Any = node.target
        if not any(isinstance(self.env[x], Flow) for x in node.all_input_nodes):
            if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
                raise NoRule("is random")
            return target(*args, **kwargs)
        if name in _SHAPE_ONLY:
            like = node.all_input_nodes[0].meta["val"]
            zeros = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
            return None if name.startswith("_assert") else target(zeros, *args[1:], **kwargs)
        result = node.meta.get("val")
        if name == "type_as" and isinstance(args[0], Tensor):
            return args[0].to(node.meta["val"].dtype)
        first = result[0] if isinstance(result, (tuple, list)) else result
        if name not in RULES and target is not operator.getitem:
            raise NoRule("has no rule")
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            if not node.users:
                return None
            raise NoRule("gives integers or truth values, which jump")
        if first.dtype not in DTYPES or target is torch.ops.aten.view.dtype:
            raise NoRule(f"turns its input into {first.dtype}, which jumps")
        if target is operator.getitem:
            return self._part(node, args[0], args[1], tuple(first.shape))

        def run(x: Tensor) -> Any:
            rest = map_aggregate(args[1:], lambda a: a.cpu() if isinstance(a, Tensor) else a)
            return target(x, *rest, **{k: v for k, v in kwargs.items() if k != "dtype"})

        named = fx.operator_schemas.normalize_function(target, args, kwargs, None, None, True)
        assert named is not None
        operation = Operation(name, named.kwargs, tuple(first.shape), run)
        flow = RULES[name](operation)
        if any(flow is source for source in operation.flows()) and flow.shape != operation.shape:
            flow = flow.times(1.0)  # broadcasting has added axes
        if not any(flow is source for source in operation.flows()):
            module, kind = place_of(node)
            flow.shape, flow.name = operation.shape, flow.name or module
            if name not in RESHAPES:
                shown = "batch_norm" if name.startswith(_BATCH_NORMS) else name
                flow.operations.append(kind if name == "stated" else shown)
            self.flows.append(flow)
        return flow

    def _part(self, node: fx.Node, whole: Flow, index: int, shape: tuple[int, ...]) -> Flow | None:
        source: Any = node.args[0]
        if source.target.overloadpacket.__name__ in RESHAPES:
            return Flow([(1.0, whole)], shape=shape)
        if index and node.users:
            raise NoRule("takes a statistic that has no rule")
        return whole
