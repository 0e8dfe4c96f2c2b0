"""Takes modules whose Lipschitz constant is given out of a trace."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device)


@torch.library.custom_op("frame_kernels::stated", mutates_args=())
def stated(inputs: list[Tensor], output: Tensor, constant: float) -> Tensor:
    """Stands in a graph for one output of such a module, whose value on the example it has."""
    return output.clone()


stated.register_fake(lambda inputs, output, constant: torch.empty_like(output))


def stand_in(constants: Mapping[nn.Module, float], run: Callable[[], object]) -> None:
    """Learns these modules' outputs from `run`, and then replaces their forward.

    Within a rehearsal, in which `run` makes the inputs require a gradient, and nothing else does.
    """
    outputs: dict[nn.Module, list[tuple[Any, bool]]] = {module: [] for module in constants}
    views: list[tuple[nn.Module, Tensor, int]] = []

    def record(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = _tensors(module, (args, kwargs))
        versions = [x._version for x in inputs]
        _check_keeps_nothing(module)
        output = forward(*args, **kwargs)
        _check_keeps_nothing(module)
        changed = [x for x, version in zip(inputs, versions, strict=True) if x._version != version]
        if any(x is not output or x is not inputs[0] for x in changed):
            raise _refusal(module, "changes its input")
        for y in [] if changed else _tensors(module, output):
            if any(y.untyped_storage() is x.untyped_storage() for x in inputs):
                views.append((module, y, y._version))
        kept = pytree.tree_map_only(Tensor, lambda y: y.detach().clone(), output)
        outputs[module].append((kept, bool(changed)))
        return output

    def replay(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs, (output, in_place) = _tensors(module, (args, kwargs)), outputs[module].pop(0)
        result = pytree.tree_map_only(
            Tensor, lambda y: stated(inputs, y, constants[module]), output
        )
        return inputs[0].copy_(result) if in_place else result

    for module in constants:
        module.forward = functools.partial(record, module, module.forward)
    with torch.inference_mode(False), torch.enable_grad():
        run()
    for module, view, version in views:
        if view._version != version:
            raise _refusal(module, "returns a view of its input, which is later written")
    for module in constants:
        module.forward = functools.partial(replay, module)


def _tensors(module: nn.Module, tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    for leaf in leaves:
        if not isinstance(leaf, _PLAIN):
            raise _refusal(module, f"takes or returns a {type(leaf).__name__}")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _check_keeps_nothing(module: nn.Module) -> None:
    held = pytree.tree_leaves([vars(part) for part in module.modules()])
    if any(isinstance(x, Tensor) and x.grad_fn for x in held):
        raise _refusal(module, "holds a tensor that depends on the input")


def _refusal(module: nn.Module, what: str) -> ValueError:
    return ValueError(
        f"{type(module).__name__} {what}, which its constant would not cover; give a constant for "
        "a module that holds it."
    )
