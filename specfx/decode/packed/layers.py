"""Let a module hold a packed weight, while its own code goes on reading a plain one."""

import copy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.ir.formats import PANEL
from specfx.ir.packing import Packed
from specfx.ir.report import Declined
from specfx.parallel.sharding.layers import become

PACKING = "packed weights"  # in a report

_ELEMENTS_AT_ONCE = 1 << 22  # that eager code widens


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


def packed_weights_of(module: nn.Module) -> dict[str, Packed]:
    packings = ((name, vars(module).get(f"{name}_packing")) for name in module._parameters)
    return {name: Packed(_bytes_of(module, name), *own) for name, own in packings if own}


def note_declined(model: nn.Module, declined: Declined) -> None:
    """For the report of the model's first graph."""
    vars(model)["_specfx_declined"] = (*declined_in_loading(model), declined)


def declined_in_loading(model: nn.Module) -> tuple[Declined, ...]:
    return tuple(vars(model).get("_specfx_declined", ()))


def widened_copy(model: Any) -> Any:
    """The model as transformers would hold it. It shares all tensors that are not packed."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin, plain = copy.deepcopy(model, shared), dict[Tensor, nn.Parameter]()
    for module in (each for each in twin.modules() if isinstance(each, _HoldsPacked)):
        held = {n: p for n, p in module.named_parameters() if hasattr(type(module), n)}
        for name, data in held.items():
            if data not in plain:
                weight = getattr(module, name).to(model.dtype, copy=True)
                plain[data] = nn.Parameter(weight, requires_grad=False)
        module.__class__ = vars(type(module))["_specfx_parts"][0]
        module._parameters.update({name: plain[data] for name, data in held.items()})
    return twin


class FloatLogits(nn.Module):
    """A packed output head, whose results are not rounded to 16 bits."""

    def forward(self, x: Tensor) -> Any:
        return super().forward(x.float())


def keep_logits_in_float32(model: Any) -> None:
    """To round them to bfloat16 would add about a tenth to the error of a model in Q8_0."""
    head = model.get_output_embeddings()
    weight = packed_weights_of(head).get("weight") if isinstance(head, nn.Linear) else None
    if weight and weight.dtype.itemsize == 2 and head.bias is None:
        become(head, FloatLogits, weight_packing=weight._replace(dtype=torch.float32)[1:])


class _HoldsPacked(nn.Module):
    pass


def _bytes_of(module: nn.Module, name: str) -> Any:
    return module._parameters[name]


def _weight(module: nn.Module, name: str) -> Any:
    data, packing = _bytes_of(module, name), getattr(module, f"{name}_packing")
    is_transposed = data.ndim == 4 and getattr(module, "is_transposed", False)  # as in GPT-OSS
    if torch.compiler.is_dynamo_compiling():
        weight = ops.widen(data, *packing)
        return weight.transpose(-2, -1) if is_transposed else weight
    return LazyWeight(Packed(data.detach(), *packing), is_transposed)


@cache
def _role_for(name: str) -> type:
    """Its property hides the parameter of that name."""

    def weight(module: nn.Module) -> Any:
        return _weight(module, name)

    return type("Packed", (_HoldsPacked,), {name: property(weight), "__module__": __name__})


class Reordered(nn.Module):
    """A linear layer whose packed weight has its inputs in another order."""

    input_order: Tensor
    bias: Tensor | None

    @property
    def weight(self) -> Any:
        return _weight(self, "weight").index_select(1, self.input_order.argsort())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.index_select(-1, self.input_order), _weight(self, "weight"), self.bias)


def reorder_inputs(layer: nn.Module, order: Tensor) -> None:
    layer.register_buffer("input_order", order, persistent=False)
    become(layer, Reordered)


def _refuse_saving(*_: Any) -> None:
    raise SpecfxError("a model with packed weights has no state_dict; load it from its files")


class LazyWeight(Tensor):
    """A packed weight in eager code. It has its shape and dtype, and is widened only when read."""

    packed: Packed
    is_transposed: bool

    def __new__(cls, packed: Packed, is_transposed: bool = False) -> "LazyWeight":
        *stack, features, depth = packed.shape
        shape = (*stack, depth, features) if is_transposed else packed.shape
        lazy = Tensor._make_wrapper_subclass(
            cls, shape, dtype=packed.dtype, device=packed.data.device
        )
        lazy.packed, lazy.is_transposed = packed, is_transposed
        return lazy

    def widened(self) -> Tensor:
        weight: Tensor = ops.widen(*self.packed)
        return weight.mT.contiguous() if self.is_transposed else weight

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
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, LazyWeight) or weight.is_meta or weight.is_transposed:
        return None
    data, format, features, dtype = weight.packed
    rows = PANEL * max(1, _ELEMENTS_AT_ONCE // (PANEL * weight.shape[1]))
    results = []
    for first, panels in zip(range(0, features, rows), data.split(rows // PANEL), strict=True):
        part = ops.widen(panels, format, min(rows, features - first), dtype)
        results.append(F.linear(input, part, None if bias is None else bias[first : first + rows]))
    return torch.cat(results, -1)


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor | None:
    if not isinstance(weight, LazyWeight) or weight.is_meta:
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
    return LazyWeight(weight.packed._replace(data=weight.packed.data[index]), weight.is_transposed)


# These need no more than a part of a weight at a time.
_IN_PIECES: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    Tensor.__getitem__: _expert,
}
