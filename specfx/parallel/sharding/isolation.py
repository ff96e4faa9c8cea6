"""Show that a plan is right: no rank needs a feature that another rank computes, but in a sum.

A weightless twin of the whole model runs once. Every feature that this rank would not hold is NaN
in it, so whatever reads one gives itself away.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from specfx.errors import summarise
from specfx.parallel.sharding.edits import Cut, Edit
from specfx.parallel.sharding.layers import RowParallelLinear

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


class _Leak(Exception):
    pass


def find_leak(model: Any, edits: list[Edit]) -> str | None:
    """Why the model would be wrong with these edits, or None. The model itself does not run."""
    twins, by_module = twins_of(model), {id(e.module): e for e in edits if "weight" in e.cuts}
    for name, module in model.named_modules():
        edit, own = by_module.get(id(module)), twins[id(module)]
        if edit and edit.role is RowParallelLinear:
            own.register_forward_pre_hook(partial(_read, name, edit.cuts["weight"]))
        elif any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            own.register_forward_pre_hook(partial(_read, name, None))
        if edit and edit.role is None and not isinstance(module, nn.Conv1d):
            own.register_forward_hook(partial(_hide_others, edit.cuts["weight"]))
    try:
        run_twin(twins[id(model)])
    except _Leak as leak:
        return f"{leak} reads features that other ranks would hold"
    except Exception as error:  # the model's own code
        return f"specfx cannot show that its slices are independent ({summarise(error)})"
    return None


def twins_of(model: Any) -> dict[int, Any]:
    """The twin of each module, by that module's id."""
    twins: dict[int, Any] = {}
    config = copy.deepcopy(model.config, twins)
    config._attn_implementation = config._experts_implementation = "eager"
    _twin_of(model, twins)
    return twins


def run_twin(twin: Any) -> Any:
    without_weights = _WithoutWeights()  # type: ignore[no-untyped-call]
    with torch.no_grad(), torch.device("cpu"), without_weights:
        return twin.forward(input_ids=torch.tensor([[1, 2]]), use_cache=False)


def _twin_of(module: nn.Module, twins: dict[int, Any]) -> Any:
    """The same code and settings, with no hooks, and weights of one number each."""
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update({k: twins.get(id(v), v) for k, v in vars(module).items()})
        for wrapper in ("forward", "_compiled_call_impl"):  # each would call the original
            vars(twin).pop(wrapper, None)
        nn.Module.__init__(twin)
        twin.training = False
        for own, given in (
            (twin._parameters, module._parameters),
            (twin._buffers, module._buffers),
        ):
            own.update({name: _stand_in(tensor) for name, tensor in given.items()})
        twin._modules.update(
            {k: None if v is None else _twin_of(v, twins) for k, v in module._modules.items()}
        )
    return twins[id(module)]


def _stand_in(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.full((), tensor.is_floating_point(), dtype=dtype, device="cpu").expand(
        tensor.shape
    )


class _WithoutWeights(TorchDispatchMode):
    """A product with a stand-in is the mean of each row, which costs nothing and keeps a NaN."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not any(args[-1].stride()):
            rows, weight = args[-2:]
            return rows.mean(-1, keepdim=True).expand(*rows.shape[:-1], weight.shape[-1]).clone()
        return func(*args, **(kwargs or {}))


def _is_held(cut: Cut, features: int) -> Tensor:
    held = torch.zeros(features, dtype=torch.bool)
    for span in cut.ranges:
        held[span.start : span.stop] = True
    return held


def _hide_others(cut: Cut, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.where(_is_held(cut, output.shape[-1]), torch.nan)


def _read(name: str, cut: Cut | None, _: nn.Module, inputs: Any) -> Any:
    """With a cut, the layer reads only those features, and its result is summed."""
    if not inputs or not isinstance(x := inputs[0], Tensor):
        return None
    if cut:
        x = x.where(_is_held(cut, x.shape[-1]), 1)
    if x.isnan().any():
        raise _Leak(name)
    return x, *inputs[1:]
