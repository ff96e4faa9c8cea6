"""Undo the functionalization of ops that write, which copies a whole cache or result at each."""

from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import insert, replace_results
from specfx.ir.graph import aten, is_number, name_of, source_line
from specfx.ir.report import Declined, StageRecord

# It returns the op's one result, then each base's new value.
_WRAPPER = torch.ops.higher_order.auto_functionalized_v2
_FRESH = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)


def restore_cache_writes(graph: Graph) -> StageRecord:
    """Call each wrapped op directly on the graph's inputs. After this pass, node order matters."""
    record = StageRecord("in_place")
    for node in list(graph.nodes):
        if node.target is _WRAPPER and node.args[0] in ops.DEFINITIONS:
            name = name_of(node)
            if reason := _obstacle(node):
                reason = f"copies its cache: {reason}"
                record.declined.append(Declined(name, reason, source_line(node)))
            else:
                _unwrap(node)
                record.changed[name] += 1
    return record


def write_to_fresh_tensors(graph: Graph) -> None:
    """Call another library's op directly where all that it writes to was made for it alone."""
    for node in graph.find_nodes(op="call_function", target=_WRAPPER):
        op, bases = node.args[0], node.kwargs["_all_bases"]
        is_alone = (all(u is node or is_number(u) for u in base.users) for base in bases)
        is_fresh = all(base.target in _FRESH for base in bases) and all(is_alone)
        is_plain = not any(key.endswith(("_length", "_slice_dim")) for key in node.kwargs)
        if is_fresh and is_plain and not op._schema.returns:
            with graph.inserting_before(node):
                call = graph.call_function(op, (), _arguments(node))
            call.meta = {**node.meta, "val": None}
            replace_results(node, [None, *bases])


def _arguments(node: Any) -> dict[str, Any]:
    """Those that the wrapped op was given."""
    names = (formal.name for formal in node.args[0]._schema.arguments)
    given = (name for name in names if name in node.kwargs or f"_{name}_base_index" in node.kwargs)
    return {name: _argument(node, name) for name in given}


def _argument(node: Any, name: str) -> Any:
    if name in node.kwargs or (index := node.kwargs[f"_{name}_base_index"]) is None:
        return node.kwargs.get(name)
    base = node.kwargs["_all_bases"][index]
    if f"_{name}_size" not in node.kwargs:
        return base
    layout = (node.kwargs[f"_{name}_{part}"] for part in ("size", "stride", "storage_offset"))
    return node.graph.call_function(torch.as_strided, (base, *layout))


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
        readers = [u for u in base.users if u is not node and not _is_write_back(u, base)]
        if any(base is argument for argument in node.kwargs.values()) or any(
            getattr(user.target, "is_view", False) or (user > node and not is_number(user))
            for user in readers
        ):
            return "its earlier contents may be read after the write"
    return None


def _unwrap(node: Any) -> None:
    op, bases = node.args[0], node.kwargs["_all_bases"]
    replace_results(node, [insert(node, op, *_arguments(node).values()), *bases])
    for base in bases:
        for user in list(base.users):
            if _is_write_back(user, base) and user.args[1] is base:
                replace_results(user, base)
