"""A model in eval mode as a graph of ATen operations, none of which writes in place."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils import _pytree as pytree

from frame_kernels.core.modules import PARALLEL, PARALLEL_WRAPPED, WRAPPED
from frame_kernels.core.validation import is_sharded
from frame_kernels.model.example import arguments_of
from frame_kernels.model.rehearsal import rehearsal
from frame_kernels.model.stated import stand_in


class _OnCopies(nn.Module):
    """Export cannot follow a model that writes its own input."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
        return self.model(*args, **kwargs)


def unwrapped(model: nn.Module) -> nn.Module:
    for name in [*WRAPPED, *[PARALLEL_WRAPPED] * isinstance(model, PARALLEL)]:
        if (inner := model._modules.get(name)) is not None:
            if model._forward_hooks or model._forward_pre_hooks:
                raise ValueError(
                    f"the {type(model).__name__} around the model has a forward hook, which cannot "
                    "be traced there; register it on the model inside."
                )
            return unwrapped(inner)
    return model


def graph_of(
    model: nn.Module, example: Any, constants: Mapping[nn.Module, float]
) -> tuple[fx.GraphModule, list[Any]]:
    """The graph for the example's shapes, and its inputs. `constants`' modules become `stated`."""
    if any(map(is_sharded, model.parameters())):
        raise ValueError("the model is sharded; load its full state dict into a plain copy.")
    # Copies, or export would take a tensor that is passed twice for one input.
    inputs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), arguments_of(example))
    outer = _OnCopies(model)
    with rehearsal(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of attributes that forward assigns, which are restored
        for steps in model.modules():
            if isinstance(steps, ParametrizationList):  # whose loops and writes export may refuse
                steps.forward = steps().detach  # type: ignore[method-assign]
        if constants:
            stand_in(constants, lambda: outer(*pytree.tree_map_only(Tensor, _watched, inputs)))
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # a failure prints its partial graph
                program = torch.export.export(outer, inputs, strict=False)
                graph = program.run_decompositions({}).module(check_guards=False)
        except Exception as error:  # the model's own code runs here, and can raise anything
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise ValueError(
                f"torch.export cannot trace the model on this example ({type(error).__name__}: "
                f"{cause}). If one module is the cause, give its bound in constants."
            ) from error
    return graph, pytree.tree_leaves(inputs)


def place_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module that made `node`."""
    name, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ".".join(x for x in name.split(".")[1:] if x not in WRAPPED), kind.rpartition(".")[2]


def _watched(x: Tensor) -> Tensor:
    return x.clone().requires_grad_(x.is_floating_point())
