"""Describe a graph in terms that ranks can compare."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import collectives
from specfx.ir.graph import (
    arguments_of,
    aten,
    is_number,
    name_of,
    schema_of,
    source_line,
    static_int,
    value_of,
)
from specfx.ir.groups import Group
from specfx.passes.locality import is_reshape

_SAME_SHAPE_EVERYWHERE = ("all_reduce", "reduce_scatter")
_NOT_CONSTANTS = ("device", "size", "pin_memory", "layout", "memory_format")


@dataclass(frozen=True)
class Step:
    """One collective. `width` is None where it may change from call to call, or rank to rank."""

    kind: str
    dtype: str
    width: int | None = field(compare=False)
    source: str | None = field(compare=False)

    def matches(self, other: "Step") -> bool:
        return self == other and (self.width == other.width or None in (self.width, other.width))

    def __str__(self) -> str:
        width = "" if self.width is None else f"{self.width} x "
        return f"{self.kind} of {width}{self.dtype}" + (f" ({self.source})" if self.source else "")


def collective_sequence(graph: Graph, group: Group) -> list[Step]:
    steps = []
    for node in graph.nodes:
        if (kind := collectives.kind_of(node)) and collectives.group_of(node) == group:
            sent, result = value_of((node.all_input_nodes[0], node))
            has_width = kind in _SAME_SHAPE_EVERYWHERE and sent.ndim > 1 and result.ndim > 1
            width = static_int(result.shape[-1]) if has_width else None
            how = arguments_of(node).get("reduce_op", "sum")
            kind += "" if how == "sum" else f" ({how})"
            steps.append(
                Step(kind, str(sent.dtype).removeprefix("torch."), width, source_line(node))
            )
    return steps


def constants_of(node: Node) -> str | None:
    """An op with its constant arguments, in which a rank's number may be hidden.

    None for what cannot change an element's value. Shapes are left out, so that a static and a
    dynamic graph of one model read the same.
    """
    if node.op == "get_attr":
        constant = getattr(node.graph.owning_module, str(node.target))
        return f"constant {constant.tolist()}" if isinstance(constant, torch.Tensor) else None
    is_copy = node.target in (aten.expand.default, aten.clone.default)
    if node.op != "call_function" or is_number(node) or is_reshape(node) or is_copy:
        return None
    arguments = arguments_of(node) if schema_of(node) else dict(enumerate(node.args))
    texts = (_text(value) for name, value in arguments.items() if name not in _NOT_CONSTANTS)
    return f"{name_of(node)}({', '.join(texts)})"


def _text(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_text, argument))}]"
    if isinstance(argument, Node):
        return str(value_of(argument)) if is_number(argument) else "_"
    return str(argument)
