"""Give kernels the bytes of their packed weights, in the place of the widened matrices."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.ir import ops
from specfx.ir.graph import source_line
from specfx.ir.report import Declined, StageRecord
from specfx.lowering.packed import READS, obstacle


def read_in_place(
    graph: Graph, accepted: Set[Node], refusal_of: Callable[[Node], str | None], record: StageRecord
) -> set[Node]:
    """The widenings that never run. Each moves up to its source, so that layers can be joined."""
    found, last_input = set(), [*graph.find_nodes(op="placeholder")][-1:]
    for widen in (
        n for n in graph.find_nodes(op="call_function", target=ops.widen) if n in accepted
    ):
        if reason := obstacle(widen, READS, refusal_of):
            reason = f"a kernel makes all of the matrix in each call, since {reason}"
            record.declined.append(Declined("widen", reason, source_line(widen)))
        else:
            max([*last_input, *widen.all_input_nodes]).append(widen)
            found.add(widen)
    return found


def pass_bytes(graph: Graph, widenings: Set[Node], twins: Mapping[Any, ops.Op]) -> None:
    for reader in {user for widen in widenings for user in widen.users}:
        packings: list[Any] = []

        def bytes_of(node: Node, packings: list[Any] = packings) -> Any:
            if node not in widenings:
                return node
            packings.append(node.args[1:])
            return node.args[0]

        operands = map_arg(reader.args, bytes_of)
        formats, features, dtypes = map(list, zip(*packings, strict=True))
        reader.target, reader.args = twins[reader.target], (*operands, formats, features, dtypes[0])
    for widen in widenings:
        graph.erase_node(widen)
