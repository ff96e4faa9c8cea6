"""Undo the functionalization of cache writes, which copies the whole cache at each one."""

from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.graph import aten, is_number, source_line
from specfx.ir.report import Declined, StageRecord
from specfx.passes.editing import insert


def restore_cache_writes(graph: Graph) -> StageRecord:
    """Call each wrapped op directly on the graph's inputs. After this pass, node order matters."""
    record = StageRecord("in place")
    for node in list(graph.nodes):
        if (
            node.target is torch.ops.higher_order.auto_functionalized_v2
            and node.args[0] in ops.NAMES
        ):
            name = ops.NAMES[node.args[0]]
            if reason := _obstacle(node):
                record.declined.append(
                    Declined(name, f"copies its cache: {reason}", source_line(node))
                )
            else:
                _unwrap(node)
                record.changed[name] += 1
    return record


def _is_write_back(user: Node, base: Node) -> bool:
    return user.target is aten.copy_.default and user.args[0] is base


def _obstacle(node: Any) -> str | None:
    bases = node.kwargs["_all_bases"]
    # A view of a base has keys beyond its index, such as _<argument>_size.
    if any(
        key.startswith("_") and not key.endswith(("_base_index", "_bases")) for key in node.kwargs
    ):
        return "the cache is a view of another tensor"
    for base in bases:
        if base.op != "placeholder" or not any(_is_write_back(user, base) for user in base.users):
            return "the cache is not an input of the graph"
        readers = [
            user for user in base.users if user is not node and not _is_write_back(user, base)
        ]
        if any(base is argument for argument in node.kwargs.values()) or any(
            getattr(user.target, "is_view", False) or (user > node and not is_number(user))
            for user in readers
        ):
            return "its earlier contents may be read after the write"
    return None


def _unwrap(node: Any) -> None:
    op, bases = node.args[0], node.kwargs["_all_bases"]
    arguments = [
        node.kwargs[name] if name in node.kwargs else bases[node.kwargs[f"_{name}_base_index"]]
        for name in (formal.name for formal in op._schema.arguments)
    ]
    # The wrapper returns the op's one result, then each base's new value.
    results = [insert(node, op, *arguments), *bases]
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
    for base in bases:
        for user in list(base.users):
            if _is_write_back(user, base) and user.args[1] is base:
                user.replace_all_uses_with(base)
                node.graph.erase_node(user)
