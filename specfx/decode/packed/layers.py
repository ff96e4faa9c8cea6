"""Let a module hold a packed weight, while its own code goes on reading a plain one."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.ir.formats import PANEL
from specfx.parallel.layers import become

_ELEMENTS_AT_ONCE = 1 << 22  # that eager code widens


class Packed(NamedTuple):
    """The operands of `widen`."""

    data: Tensor
    format: str
    features: int
    dtype: torch.dtype


def hold_packed(model: nn.Module, weights: dict[Tensor, Packed]) -> None:
    """Put each packed weight in the place of its parameter. Tied weights stay tied."""
    held = {old: nn.Parameter(new.data, requires_grad=False) for old, new in weights.items()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old in weights:
                module._parameters[name] = held[old]
                become(module, _role_for(name), **{f"{name}_packing": weights[old][1:]})
                module.register_state_dict_pre_hook(_refuse_saving)


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(module, _HoldsPacked) for module in model.modules())


class _HoldsPacked(nn.Module):
    pass


@cache
def _role_for(name: str) -> type:
    """Its property hides the parameter of that name."""
    packing = f"{name}_packing"

    def weight(module: nn.Module) -> Any:
        data: Any = module._parameters[name]
        if torch.compiler.is_dynamo_compiling():
            return ops.widen(data, *getattr(module, packing))
        return LazyWeight(Packed(data.detach(), *getattr(module, packing)))

    return type("Packed", (_HoldsPacked,), {name: property(weight), "__module__": __name__})


def _refuse_saving(*_: Any) -> None:
    raise SpecfxError("a model with packed weights has no state_dict; load it from its files")


class LazyWeight(Tensor):
    """A packed weight in eager code. It has its shape and dtype, and is widened only when read."""

    packed: Packed

    def __new__(cls, packed: Packed) -> "LazyWeight":
        shape = ops.widen(packed.data.to("meta"), *packed[1:]).shape
        lazy = Tensor._make_wrapper_subclass(
            cls, shape, dtype=packed.dtype, device=packed.data.device
        )
        lazy.packed = packed
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_PIECES and (result := _IN_PIECES[func](*args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise SpecfxError("a packed weight cannot be changed")
        args, kwargs = tree_map_only(cls, lambda w: ops.widen(*w.packed), (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, LazyWeight):
        return None
    data, format, features, dtype = weight.packed
    rows = PANEL * max(1, _ELEMENTS_AT_ONCE // (PANEL * weight.shape[1]))
    results = []
    for first, panels in zip(range(0, features, rows), data.split(rows // PANEL), strict=True):
        part = ops.widen(panels, format, min(rows, features - first), dtype)
        results.append(F.linear(input, part, None if bias is None else bias[first : first + rows]))
    return torch.cat(results, -1)


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor | None:
    if not isinstance(weight, LazyWeight):
        return None
    data, format, features, dtype = weight.packed
    if ((input < 0) | (input >= features)).any():
        raise IndexError("an index is out of range for its table")
    panels, places = (input // PANEL).unique(return_inverse=True)
    table = ops.widen(data[panels], format, len(panels) * PANEL, dtype)
    return F.embedding(places * PANEL + input % PANEL, table)


def _expert(weight: Tensor, index: Any) -> Tensor | None:
    is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
    if not (isinstance(weight, LazyWeight) and weight.ndim == 3 and is_one):
        return None
    return LazyWeight(weight.packed._replace(data=weight.packed.data[index]))


# These need no more than a part of a weight at a time.
_IN_PIECES: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    Tensor.__getitem__: _expert,
}
