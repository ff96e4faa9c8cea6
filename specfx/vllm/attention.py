"""Raise vLLM's attention on a CPU to `paged_attention`, so that a step is one native call.

vLLM's op finds its cache through the forward context. Here one call ahead of all layers does that.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import count
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.backend.dynamo.aot import making_fakes
from specfx.ir import ops
from specfx.ir.editing import insert, insert_typed
from specfx.ir.graph import aten, name_of, source_line, value_of
from specfx.ir.report import Declined
from specfx.vllm import private

_ATTEND, _UPDATE = "vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"
_PARTS = 5  # of a layer's state: pages, slots, places, table and sinks


def _states_of(names: str) -> list[Tensor]:
    """What these layers attend to in this step."""
    places_of, states = cache(_places), list[Tensor]()
    for name in names.split():
        step, layer, pages, slots = private.attention_context(name)
        if step is None:
            states += _idle(layer)
            continue
        is_causal = step.causal if step.dynamic_causal is None else step.dynamic_causal
        places = places_of(step.query_start_loc, step.seq_lens, is_causal)
        slots = places[:0, 0] if slots is None else slots
        sinks = slots if layer.impl.sinks is None else layer.impl.sinks  # no result can be None
        states += pages, slots, places, step.block_table, sinks
    return states


def _idle(layer: Any) -> list[Tensor]:
    """While vLLM measures its memory, no token has a place, and there is no cache yet."""
    pages = torch.empty(0, layer.num_kv_heads, 1, 2 * layer.head_size, dtype=layer.dtype)
    slots, places = (torch.empty(shape, dtype=torch.int64) for shape in ([0], [0, 3]))
    table, sinks = torch.empty(0, 0, dtype=torch.int32), torch.empty(layer.num_heads)
    return [pages, slots, places, table, sinks]


def _places(query_starts: Tensor, lengths: Tensor, is_causal: Tensor | bool) -> Tensor:
    """A sequence's queries are its last tokens."""
    rows = torch.repeat_interleave(query_starts.diff().long())
    positions = torch.arange(len(rows)) + (lengths - query_starts[1:])[rows]
    is_causal = torch.as_tensor(is_causal, dtype=torch.bool).expand(len(lengths))
    return torch.stack([rows, positions, (positions + 1).where(is_causal[rows], lengths[rows])], 1)


states_of = ops.register(_states_of, lambda names: [])  # its node is given its fake values


def raise_to_pages(graph: Graph, config: Any) -> list[Declined]:
    calls, declined = dict[Node, Any](), []
    for node in (node for node in graph.nodes if name_of(node) == _ATTEND):
        layer = private.layer_named(value_of(node.kwargs["layer_name"]), config)
        if reason := private.why_own_attention(layer, config) or _obstacle(node):
            reason = f"vLLM's own kernel runs, since {reason}"
            declined.append(Declined("paged_attention", reason, source_line(node)))
        else:
            calls[node] = layer
    if calls:
        start = next(node for node in graph.nodes if node.op != "placeholder")
        with making_fakes():
            idle = [part for layer in calls.values() for part in _idle(layer)]
        names = " ".join(layer.layer_name for layer in calls.values())
        states = insert_typed(start, idle, states_of, (names,), like=min(calls))
        for first, (node, layer) in zip(count(0, _PARTS), calls.items()):
            own = range(first, first + _PARTS)
            _replace(node, layer, [insert(start, getitem, states, at, like=node) for at in own])
    return declined


def _obstacle(call: Any) -> str | None:
    (out, *scales), query = value_of(call.kwargs["_all_bases"]), value_of(call.kwargs["query"])
    kinds = {(each.dtype, math.prod(map(int, each.shape[1:]))) for each in (out, query)}
    if scales or call.kwargs.get("output_scale") is not None or len(kinds) > 1:
        return "its result is not of the query's size and dtype"
    update = call.kwargs.get("kv_cache_dummy_dep")
    is_its_own = update is None or (name_of(update), len(update.users)) == (_UPDATE, 1)
    return None if is_its_own else "the model writes the cache in a way of its own"


def _replace(call: Any, layer: Any, state: Sequence[Node]) -> None:
    update, impl = call.kwargs.get("kv_cache_dummy_dep"), layer.impl
    *cache, sinks = state
    out = insert(
        call,
        ops.paged_attention,
        call.kwargs["query"],
        *(update.args[:2] if update else (None, None)),  # else it reads an earlier layer's pages
        *cache,
        *(impl.scale, max(impl.sliding_window, 0), float(impl.logits_soft_cap)),
        None if impl.sinks is None else sinks,
    )
    (base,) = call.kwargs["_all_bases"]
    out = insert(call, aten.view.default, out, [-1, *map(int, value_of(base).shape[1:])])
    for item in list(call.users):
        item.replace_all_uses_with(out)
        call.graph.erase_node(item)
    for node in (call, update, base):
        if node is not None and not node.users:
            call.graph.erase_node(node)
