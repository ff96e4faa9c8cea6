"""Pick the tokens whose logits are wanted as early as possible.

A model runs its last layer for a whole prompt, and then keeps one row. After that layer's attention
every row is computed by itself, so the others need not be. A pick costs a CPU plan next to nothing,
where on an accelerator it would be one more launch in every step.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import insert, insert_typed, replace
from specfx.ir.graph import (
    aten,
    mutates,
    operands_of,
    size_as_traced,
    static_int,
    tensors_among,
    value_of,
)
from specfx.ir.shapes import same_shape, same_size
from specfx.lowering import pointwise
from specfx.lowering.cpu.glue import picks_rows

_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default

Tail = dict[Node, list[Node]]  # from the last node to the first, with the rows that each one reads


def pick_early(graph: Graph, device: str) -> None:
    for pick in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        tail = _tail_before(pick) if _keeps_tokens(pick, device) else {}
        sources = dict.fromkeys(n for rows in tail.values() for n in rows if n not in tail)
        if any(map(_multiplies, tail)) and pointwise.are_readable(value_of([*sources]), device):
            _move_before(pick, tail, [*sources])


def _keeps_tokens(pick: Node, device: str) -> bool:
    """With more ids than tokens it is a lookup in a table."""
    x, (*_, ids) = value_of(pick.args)
    if x.ndim != 3 or not picks_rows(pick, device):
        return False
    kept, tokens = size_as_traced(ids.shape[0]), size_as_traced(x.shape[1])
    return kept is not None and tokens is not None and kept < tokens


def _tail_before(pick: Node) -> Tail:
    """The nodes that work row by row, and for nothing but the pick."""
    tokens = value_of(pick.args[0]).shape[1]
    reads: Tail = {pick: tensors_among(pick.args[0])}
    node = pick.prev
    while node.op != "root" and not mutates(node):
        is_only_rows = all(node in reads.get(user, ()) for user in node.users)
        rows = _rows_of(node) if node.users and is_only_rows else []
        is_no_weight = all(rows.count(each) == node.args.count(each) for each in rows)
        if (
            rows
            and is_no_weight
            and all(_has_a_row_each(value, tokens) for value in value_of([node, *rows]))
        ):
            reads[node] = rows
        node = node.prev
    del reads[pick]
    # Of a call that is not among them, a result is picked as it is.
    return {n: rows for n, rows in reads.items() if not _is_result(n) or rows[0] in reads}


def _is_result(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target in ops.DEFINITIONS


def _rows_of(node: Node) -> list[Node]:
    """The operands that have a row for each of its result's. Empty if it mixes rows."""
    if definition := ops.DEFINITIONS.get(node.target):
        is_by_rows = set(definition.across) <= {-1}
        return tensors_among(operands_of(node, definition.rows)) if is_by_rows else []
    if _is_result(node):
        return node.all_input_nodes
    if _is_reshape(node):
        return tensors_among(node.args[0])
    return tensors_among(node.args) if node.target in (aten.add.Tensor, aten.mul.Tensor) else []


def _is_reshape(node: Node) -> bool:
    if node.target not in _RESHAPES:
        return False
    new, old = value_of((node, node.args[0]))
    return same_shape(new.shape[-1:], old.shape[-1:])


def _has_a_row_each(value: Any, tokens: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_has_a_row_each(each, tokens) for each in value)
    is_one_sequence = value.ndim == 2 or (value.ndim == 3 and static_int(value.shape[0]) == 1)
    return is_one_sequence and same_size(value.shape[-2], tokens)


def _multiplies(node: Node) -> bool:
    return node.target in ops.DEFINITIONS and bool(ops.DEFINITIONS[node.target].weights)


def _move_before(pick: Node, tail: Tail, sources: list[Node]) -> None:
    """Make the tail anew where the pick is, on matrices of the picked rows."""
    x, ids = tensors_among(pick.args)

    def picked(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(picked, value))
        return value.new_empty((value_of(ids).shape[0], value.shape[-1]))

    twins: dict[Node, Node] = {}
    for source in sources:
        flat = insert(pick, aten.select.int, source, 0, 0) if value_of(source).ndim > 2 else source
        value = picked(value_of(source))
        twins[source] = insert_typed(pick, value, aten.index.Tensor, (flat, [ids]))
    for node, rows in reversed(tail.items()):
        if _is_reshape(node):
            twins[node] = twins[rows[0]]
            continue
        op: Any = node.target
        operands: Any = node.args
        args = tuple(twins[each] if each in rows else each for each in operands)
        twins[node] = insert_typed(pick, picked(value_of(node)), op, args, {**node.kwargs}, node)
    replace(pick, insert_typed(pick, value_of(pick), aten.unsqueeze.default, (twins[x], 0)))
