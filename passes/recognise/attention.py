"""PyTorch's attention on a CPU, as transformers calls it for one new token of each sequence."""

import math
from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, static_int, value_of
from specfx.ir.ops.definition import misfit
from specfx.ir.patterns import Bindings, Call, Item, Name, Pattern, rule, tensor, view
from specfx.ir.shapes import is_contiguous


def _heads(name: str) -> Pattern:
    """As they are cached, or after `repeat_kv` has copied each for its group of queries."""
    spread = Call(aten.unsqueeze.default, tensor(name), 2)
    spread = Call(aten.expand.default, spread, Name(f"{name}_spread"))
    copied = Call(aten.clone.default, spread, Name(f"{name}_format"))
    return view(copied | spread, f"{name}_repeated") | tensor(name)


def _constant(value: float) -> Pattern:
    def fits(node: Any) -> bool:
        is_made = getattr(node, "target", None) is aten.scalar_tensor.default
        return is_made and node.args[0] == value

    return Name(f"the constant {value}", fits)


# The kernel's mask is added to the scores, so PyTorch makes one of the booleans that it was given.
_MASK = Call(aten.where.self, tensor("mask"), _constant(0), _constant(-math.inf))
_ATTENTION = Call(
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    *(tensor("query"), _heads("keys"), _heads("values"), 0.0, False),
    *(_MASK | Name("mask", lambda mask: mask is None), Name("scale")),
)
_REPEATED = ("keys_repeated", "values_repeated")


@rule(Item(_ATTENTION.named("call"), 0))
def masked_attention(node: Node, found: Bindings) -> Node | None:
    query, keys, values, mask = value_of([found[n] for n in ("query", "keys", "values", "mask")])
    rows, heads, tokens, depth = query.shape
    if static_int(tokens) != 1 or static_int(depth) is None or keys.ndim != 4:
        return None
    kv_heads, slots = keys.shape[1:3]
    shapes = [(each, (rows, kv_heads, slots, depth)) for each in (keys, values)]
    shapes += [(mask, (rows, 1, 1, slots))]
    shapes += [(value_of(found.get(name)), (rows, heads, slots, depth)) for name in _REPEATED]
    # Each cache's length is a symbol of its own. The kernel compares them in each call.
    fits = not any(misfit(each, *shape) for each, shape in shapes)
    if not (fits and is_contiguous(node) and len(found["call"].users) == 1):
        return None
    seen = found["mask"]
    for _ in range(0 if seen is None else 2):
        seen = insert(node, aten.select.int, seen, 1, 0)
    scale = int(depth) ** -0.5 if found["scale"] is None else found["scale"]
    one = insert(node, aten.select.int, found["query"], 2, 0)
    out = insert(node, ops.masked_attention, one, found["keys"], found["values"], seen, scale)
    return insert(node, aten.unsqueeze.default, out, 2)
