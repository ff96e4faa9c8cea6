"""Let kernels read packed weights as they are, so that `widen` itself never runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.formats import FORMATS
from specfx.ir.graph import operands_of, static_int, tensors_among
from specfx.lowering.cpu.abi import MAX_SCALARS, Call

# The operands that each op's kernel can read packed. It takes all of them so, or none.
_READS = {
    ops.linear: ("weight",),
    ops.gated_mlp: ("gate_weight", "up_weight"),
    ops.embedding: ("weight",),
    ops.moe_experts: ("gate_up", "down"),
}


def limit(packed: Tensor, **_: Any) -> str | None:
    is_dense = static_int(packed.stride(-1)) == 1 and (
        static_int(packed.shape[-2]) == 1 or static_int(packed.stride(-2) - packed.shape[-1]) == 0
    )
    return None if is_dense else "the records of a panel must be contiguous"


def move_to_users(graph: Graph) -> None:
    """Give each reader a `widen` of its own just before it, so that no segment ends between."""
    for widen in graph.find_nodes(op="call_function", target=ops.widen):
        if all(user.target in _READS for user in widen.users):
            for user in list(widen.users):
                with graph.inserting_before(user):
                    user.replace_input_with(widen, graph.node_copy(widen))
            graph.erase_node(widen)


def obstacle(widen: Node, refusal_of: Callable[[Node], str | None]) -> str | None:
    """Why the matrix must be made after all, or None. `refusal_of` judges a node by itself."""
    if len(widen.users) != 1 or (user := next(iter(widen.users))).target not in _READS:
        return "only projections, embeddings and experts read packed weights"
    weights = operands_of(user, _READS[user.target])
    if widen not in weights or any(each.target is not ops.widen for each in weights):
        return "the op that reads it also has a weight that is not packed"
    if sum(each in weights for each in tensors_among(user.args)) > len(weights):
        return "it is also an input of the op that reads it"
    return next(filter(None, map(refusal_of, (user, *weights))), None)


class Planner:
    """Turns each call that would read a widened weight to the packed one."""

    def __init__(self) -> None:
        self._packed: dict[torch.UntypedStorage, tuple[Tensor, int]] = {}

    def note(self, widened: Tensor, packed: Tensor, format: str) -> None:
        self._packed[widened.untyped_storage()] = packed, list(FORMATS).index(format)

    def __call__(self, call: Call) -> Call:
        operands, formats = list(call.others), []
        for place, operand in enumerate(operands):
            if operand is not None and (found := self._packed.get(operand.untyped_storage())):
                operands[place] = found[0]
                formats.append(found[1])
        if not formats:
            return call
        scalars, table = [*call.scalars], call.others[0]
        if call.function == "embedding" and table is not None:
            scalars = [len(table)]  # a packed one does not show where its last panel ends
        scalars += [0] * (MAX_SCALARS - len(scalars) - len(formats)) + formats[::-1]
        return Call(f"{call.function}_packed", call.first, operands, scalars)
