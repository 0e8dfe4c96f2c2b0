"""A model in eval mode as a graph of ATen operations, none of which writes in place."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from frame_kernels.core.modules import PARALLEL, PARALLEL_WRAPPED, WRAPPED
from frame_kernels.core.validation import is_sharded
from frame_kernels.model.example import arguments_of, rehearsal


@torch.library.custom_op("frame_kernels::stated", mutates_args=())
def stated(inputs: list[Tensor], like: Tensor, constant: float) -> Tensor:
    """Stands in a graph for one output of a module whose Lipschitz constant is given."""
    return torch.zeros_like(like)


stated.register_fake(lambda inputs, like, constant: torch.empty_like(like))


def unwrapped(model: nn.Module) -> nn.Module:
    for name in [*WRAPPED, *[PARALLEL_WRAPPED] * isinstance(model, PARALLEL)]:
        if inner := model._modules.get(name):
            return unwrapped(inner)
    return model


def graph_of(
    model: nn.Module, example: Any, constants: Mapping[nn.Module, float]
) -> tuple[fx.GraphModule, list[Any]]:
    """The graph for the example's shapes, and its inputs. `constants`' modules become `stated`."""
    if any(map(is_sharded, model.parameters())):
        raise ValueError("the model is sharded; load its full state dict into a plain copy.")
    args, kwargs = arguments_of(example)
    with rehearsal(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of attributes that forward assigns, which are restored
        if constants:
            _stand_in(model, args, kwargs, constants)
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # a failure prints its partial graph
                program = torch.export.export(model, args, kwargs, strict=False)
                graph = program.run_decompositions({}).module(check_guards=False)
        except Exception as error:  # the model's own code runs here, and can raise anything
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"torch.export cannot trace the model on this example ({type(error).__name__}: "
                f"{cause}). If a module branches on its input's values, name it in constants."
            ) from error
    return graph, pytree.tree_leaves((args, kwargs))


def place_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module that made `node`."""
    name, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ".".join(x for x in name.split(".") if x not in WRAPPED), kind.rpartition(".")[2]


def _stand_in(
    model: nn.Module, args: Any, kwargs: Any, constants: Mapping[nn.Module, float]
) -> None:
    """Runs the model to learn these modules' outputs, and then replaces their forward."""
    outputs: dict[nn.Module, list[Any]] = {module: [] for module in constants}

    def record(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = _tensors((args, kwargs))
        versions = [x._version for x in inputs]
        output = forward(*args, **kwargs)
        changed = [x for x, version in zip(inputs, versions, strict=True) if x._version != version]
        if any(x is not output or x is not inputs[0] for x in changed):
            raise ValueError(
                f"{type(module).__name__} changes its input, so no constant covers it."
            )
        outputs[module].append((output, bool(changed)))
        return output

    def replay(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs, (output, in_place) = _tensors((args, kwargs)), outputs[module].pop(0)

        def stand_in(y: Tensor) -> Any:
            like = torch.empty(y.shape, dtype=y.dtype, device=y.device)
            return stated(inputs, like, constants[module])

        result = pytree.tree_map_only(Tensor, stand_in, output)
        return inputs[0].copy_(result) if in_place else result

    for module in constants:
        module.forward = functools.partial(record, module, module.forward)
    with torch.inference_mode(False), torch.no_grad():  # inference tensors have no version
        own_args, own_kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
        model(*own_args, **own_kwargs)
    for module in constants:
        module.forward = functools.partial(replay, module)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
