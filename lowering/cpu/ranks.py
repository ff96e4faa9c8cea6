"""Choose the collectives that become kernels of the plan, and join sums with their norms."""

import operator
from collections.abc import Set

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import TABLES, combine_tokens, gather_together
from specfx.ir.comm.groups import Group
from specfx.ir.comm.sharing import NOT_SHARDED
from specfx.ir.comm.transport import uses_channel
from specfx.ir.editing import insert, insert_typed, replace
from specfx.ir.graph import (
    arguments_of,
    aten,
    main_device,
    name_of,
    operands_of,
    source_line,
    tensors_among,
    value_of,
)
from specfx.ir.ops.definition import DTYPES, INDEX, why_unreadable
from specfx.ir.report import Declined, PassRecord
from specfx.lowering.cpu.abi import MAX_DIMS
from specfx.lowering.cpu.collectives import PLANS, WITH_SUM

_SUMS = collectives.all_reduce, collectives.reduce_scatter


def can_join_the_plan(
    graph: Graph, group: Group | None, cause: str | None, record: PassRecord
) -> bool:
    """Whether the group's collectives become kernels. `cause` is why they could not."""
    if group is None or cause == NOT_SHARDED:  # only a sharded model's collectives have kernels
        return False
    if cause and uses_channel(group) and any(node.target in PLANS for node in graph.nodes):
        record.declined.append(Declined("collectives in the plan", f"{cause}, so Python runs them"))
    return not cause and (not group.is_fake or main_device(graph).type == "meta")


def read_tokens_in_place(graph: Graph, group: Group, record: PassRecord) -> None:
    """Turn each dispatch and its combine into a gather and a reduce-scatter, with the same bits.

    In shared memory a rank writes its tokens once for all, so sorting them would only add a round.
    """
    for combine in graph.find_nodes(op="call_function", target=combine_tokens):
        if collectives.group_of(combine) != group:
            continue
        layer, places, count = operands_of(combine, ("results", "places", "count"))
        shards = operands_of(places.args[0], TABLES)
        whole = insert(places.args[0], gather_together, shards, count, group.name)
        tables = {name: insert(layer, operator.getitem, whole, i) for i, name in enumerate(TABLES)}
        results = insert(layer, ops.moe_experts, *(arguments_of(layer) | tables).values())
        scatter = collectives.reduce_scatter, (results, 1, group.name)
        replace(combine, insert_typed(combine, value_of(combine), *scatter))
        record.fusions.append("a dispatch that is read in place")


def accepted(graph: Graph, group: Group, device: str, record: PassRecord) -> list[Node]:
    """The collectives and splits that get a kernel."""
    nodes = []
    for node in (n for n in graph.nodes if n.target in PLANS and collectives.group_of(n) == group):
        if reason := _refusal(node, device):
            reason = f"Python runs it: {reason}"
            record.declined.append(Declined(name_of(node), reason, source_line(node)))
        else:
            nodes.append(node)
    record.changed.update(map(name_of, nodes))
    return nodes


def _refusal(node: Node, device: str) -> str | None:
    dtypes = DTYPES if node.target in _SUMS else (*DTYPES, *INDEX)
    for tensor in value_of(tensors_among(node.args)):
        if reason := why_unreadable(tensor, dtypes, device):
            return reason
        if tensor.ndim >= MAX_DIMS:
            return f"the kernel takes 1 to {MAX_DIMS - 1} dimensions"
    return None


def fuse_with_norms(kernels: Set[Node]) -> set[Node]:
    """The kernels, after each sum has been joined with the add and the norm that alone read it."""
    result = set(kernels)
    for total in sorted(node for node in kernels if node.target in _SUMS):
        term, token_dims = total, arguments_of(total).get("token_dims")
        while (norm := _only_user(term)) and norm.target is aten.view.default:
            term = norm
        if not (norm and norm in result and norm.target in WITH_SUM) or token_dims == 0:
            continue
        x, residual, *rest = arguments_of(norm).values()
        if (x is term) != (residual is term) and _can_wait(total, norm):
            other, group = residual if x is term else x, total.args[-1]
            arguments = total.args[0], other, *rest, token_dims or 0, group
            replace(
                norm, fused := insert_typed(norm, value_of(norm), WITH_SUM[norm.target], arguments)
            )
            result -= {norm, total}
            result.add(fused)
    return result


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _can_wait(total: Node, until: Node) -> bool:
    """Collectives keep their order, since another rank may run them as the model wrote them."""
    node = total.next
    while node is not until and not (collectives.kind_of(node) or node.is_impure()):
        node = node.next
    return node is until
