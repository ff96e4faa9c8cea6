"""Give kernels the bytes of their packed weights, in the place of the widened matrices."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from specfx.ir import ops
from specfx.ir.graph import arguments_of, inputs_of, name_of, source_line
from specfx.ir.report import Declined, PassRecord
from specfx.lowering.packed import READS, obstacle, widenings_in


def read_in_place(
    graph: Graph, accepted: Set[Node], refusal_of: Callable[[Node], str | None], record: PassRecord
) -> set[Node]:
    """The widenings that never run. Each moves up to its source, so that layers can be joined."""
    found, last_input = set(), inputs_of(graph)[-1:]
    for widen in (each for each in widenings_in(graph) if each in accepted):
        if reason := obstacle(widen, READS, refusal_of):
            reason = f"a kernel makes all of the matrix in each call, since {reason}"
            record.declined.append(Declined(name_of(widen), reason, source_line(widen)))
        else:
            max([*last_input, *widen.all_input_nodes]).append(widen)
            found.add(widen)
    return found


def pass_bytes(graph: Graph, widenings: Set[Node], twins: Mapping[Any, ops.Op]) -> None:
    for reader in {user for widen in widenings for user in widen.users}:
        own: list[Any] = [each for each in tree_leaves(reader.args) if each in widenings]
        packed = [each.args for each in own if each.target is ops.widen]
        factors = [x for each in own if each.target is ops.widen_rows for x in each.args[1:3]]
        rest = [each[1] for each in packed], [each[2] for each in packed], factors, own[0].args[-1]
        given = tuple(arguments_of(reader).values())  # with any defaults
        operands = map_arg(given, lambda node: node.args[0] if node in widenings else node)
        reader.target, reader.args = twins[reader.target], (*operands, *rest)
    for widen in widenings:
        graph.erase_node(widen)
