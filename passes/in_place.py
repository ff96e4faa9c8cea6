"""Undo the functionalization of ops that write, which copies a whole cache or result at each."""

from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import insert, insert_typed, replace_results
from specfx.ir.graph import (
    aten,
    is_number,
    is_view,
    mutates,
    name_of,
    reachable,
    source_line,
    value_of,
)
from specfx.ir.report import Declined, PassRecord

# It returns the op's one result, then each base's new value.
WRAPPER = torch.ops.higher_order.auto_functionalized_v2
_FRESH = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)


def restore_cache_writes(graph: Graph) -> PassRecord:
    """Call each wrapped op directly on the graph's inputs. After this pass, node order matters."""
    record = PassRecord("in_place")
    for node in list(graph.nodes):
        if node.target is WRAPPER and node.args[0] in ops.DEFINITIONS:
            name = name_of(node)
            if reason := _obstacle(node):
                reason = f"copies its cache: {reason}"
                record.declined.append(Declined(name, reason, source_line(node)))
            else:
                _unwrap(node)
                record.changed[name] += 1
    return record


def restore_slot_writes(graph: Graph, record: PassRecord) -> None:
    """The same for `index_copy_`, with which transformers fills a static cache."""
    copies = graph.find_nodes(op="call_function", target=aten.index_copy.default)
    if not (writes := [node for node in copies if _may_write_in_place(node)]):
        return
    _compute_places_first(graph, min(writes))
    for node in writes:
        cache = node.all_input_nodes[0]
        write = insert_typed(node, value_of(cache), aten.index_copy_.default, node.args)
        replace_results(node, cache, hand_over=lambda *_: None)
        for user in [user for user in cache.users if _is_write_back(user, cache)]:
            replace_results(user, cache, hand_over=lambda *_: None)
        record.changed[name_of(write)] += 1


def _may_write_in_place(node: Node) -> bool:
    """If all else that reads the cache reads the result, and nobody gets that as a copy."""
    cache = node.all_input_nodes[0]
    others = [user for user in cache.users if user is not node and not is_number(user)]
    is_written_back = [(user.target, user.args) for user in others] == [
        (aten.copy_.default, (cache, node))
    ]
    views = reachable([node], lambda each: filter(is_view, each.users))
    is_returned = any(user.op == "output" for view in views for user in view.users)
    is_its_own_source = node.args.count(cache) > 1
    return cache.op == "placeholder" and is_written_back and not (is_returned or is_its_own_source)


def _compute_places_first(graph: Graph, first_write: Node) -> None:
    """Each layer counts its own length. After a write, those sums would each end a native call."""
    later = (node for node in graph.nodes if node > first_write)
    for node in [*takewhile(lambda node: not mutates(node), later)]:
        value = value_of(node) if node.op == "call_function" else None
        is_a_place = isinstance(value, torch.Tensor) and not value.is_floating_point()
        is_ready = all(source < first_write for source in node.all_input_nodes)
        if is_a_place and is_ready and not node.is_impure():
            first_write.prepend(node)


def write_to_fresh_tensors(graph: Graph) -> None:
    """Call another library's op directly where all that it writes to was made for it alone."""
    for node in graph.find_nodes(op="call_function", target=WRAPPER):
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
