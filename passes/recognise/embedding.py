"""The lookup of a table's rows by their ids."""

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, value_of
from specfx.ir.patterns import Bindings, Call, Name, rule, tensor
from specfx.ir.shapes import is_contiguous


# Its other arguments concern gradients.
@rule(Call(aten.embedding.default, tensor("weight"), tensor("ids"), *map(Name, "abc")))
def embedding(node: Node, found: Bindings) -> Node | None:
    weight, ids = value_of((found["weight"], found["ids"]))
    is_usual = weight.is_floating_point() and ids.dtype == torch.int64 and ids.ndim > 0
    if is_usual and is_contiguous(node):
        return insert(node, ops.embedding, found["weight"], found["ids"])
    return None
