"""Questions about the nodes of an ATen graph. None of them adds a guard."""

import operator
import os
import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# Views that are defined by sizes and strides alone, whatever the storage's offset or dtype.
_VIEWS = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.dim,
    aten.unsqueeze.default,
    aten.expand.default,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.alias.default,
    aten.detach.default,
}


def value_of(argument: Any) -> Any:
    """An argument with each node replaced by its fake tensor or symbolic number."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def static_int(number: Any) -> int | None:
    """The value of a size, stride or index, if it is the same in every call."""
    if isinstance(number, Node):
        number = value_of(number)
    if isinstance(number, torch.SymInt):
        expression = number.node.expr
        return int(expression) if expression.is_number else None
    return number if isinstance(number, int) else None


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def schema_of(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def is_plain_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_plain_view(node.all_input_nodes[0])
    return node.target in _VIEWS


def source_line(node: Node) -> str | None:
    """The innermost line outside torch that made this node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return ":".join((outside or frames)[-1]) if frames else None
