"""vLLM's spellings, as tables for the recogniser and the layout rules. Ops go by their names."""

import math
import operator
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.editing import insert
from specfx.ir.graph import aten, inputs_of, static_int, tensors_among, value_of
from specfx.ir.patterns import Bindings, Call, Cast, Item, Name, rule, tensor
from specfx.ir.shapes import Features, features_of, is_contiguous, is_last_dim, width_of
from specfx.passes.recognise import Rule
from specfx.passes.recognise.copies import copy_after_collective
from specfx.vllm import private

# Ops that treat each token by itself, and how many of their first arguments hold tokens.
BY_ROWS = {
    "vllm_ir::rms_norm": 1,
    "vllm_ir::fused_add_rms_norm": 2,
    "npu::npu_rms_norm": 1,
    "npu::npu_gemma_rms_norm": 1,
    "npu::npu_add_rms_norm": 2,
    "_C_ascend::npu_add_rms_norm_bias": 2,
}
# vllm-ascend's collectives. At each call they decide what to send, and whether to.
CONDITIONAL_COLLECTIVES = (
    "vllm::maybe_pad_and_reduce",
    "vllm::maybe_all_gather_and_maybe_unpad",
    "vllm::maybe_all_reduce_tensor_model_parallel",
    "vllm::maybe_all_reduce_shared_expert",
)


def without_donations(graph: Graph) -> None:
    """In Dynamo's graph. These overloads may overwrite their operands, and need not."""
    for node in graph.nodes:
        op: Any = node.target
        if getattr(op, "__name__", "").endswith(".maybe_inplace"):
            node.target = op.overloadpacket.default


_SUM = Call("vllm::all_reduce", tensor("x"), Name("group"))


def all_reduce(node: Node) -> Node | None:
    theirs = private.tensor_parallel_group()
    for found in _SUM.matches(node):
        if found["group"] == theirs.unique_name and is_contiguous(node):
            return insert(node, collectives.all_reduce, found["x"], theirs.device_group.group_name)
    return None


def view_as_same_dtype(node: Node) -> Node | None:
    """The embedding ends with one, for the sake of FP8."""
    if node.target is not aten.view.dtype:
        return None
    source = node.all_input_nodes[0]
    return source if value_of(source).dtype == value_of(node).dtype else None


_weight = (Cast(tensor("weight")) + 1.0).named("adds_one") | Name("weight")  # the first is Gemma's
_NORMS = {
    ops.rms_norm: Call("vllm_ir::rms_norm", tensor("x"), _weight, Name("eps")),
    ops.add_rms_norm: Call(
        "vllm_ir::fused_add_rms_norm", tensor("x"), tensor("residual"), _weight, Name("eps")
    ),
}


def norm(node: Node) -> Node | None:
    for op, pattern in _NORMS.items():
        for found in pattern.matches(node):
            rows = [found[name] for name in ("x", "residual") if name in found]
            dtype, scale = value_of(rows[0]).dtype, value_of(found.get("adds_one", found["weight"]))
            # vLLM rounds to the scale's dtype before it scales.
            wide = scale is None or scale.dtype == torch.float32
            if _is_dense(node) and (wide or scale.dtype == dtype):
                settings = found["eps"], float("adds_one" in found), not wide
                return insert(node, op, *rows, found["weight"], *settings)
    return None


def _is_dense(node: Node) -> bool:
    return all(
        map(is_contiguous, node.users if isinstance(value_of(node), tuple | list) else [node])
    )


_first, _second, _cos, _sin = map(tensor, ("first", "second", "cos", "sin"))
_halves = [Call(aten.sub.Tensor, _first * _cos, _second * _sin), _second * _cos + _first * _sin]
_turned = Call(aten.cat.default, _halves, Name("dim"))
_ROPE = Call(aten.cat.default, [_turned, tensor("kept")], Name("dim")) | _turned


def rope(node: Node) -> Node | None:
    """vLLM keeps half of the angles, and looks them up in every layer."""
    for found in _ROPE.matches(node):
        if (x := _rotated(node, found)) is not None:
            return insert(node, ops.rope, x, *(_doubled(found[name]) for name in ("cos", "sin")))
    return None


def _rotated(node: Node, found: Bindings) -> Node | None:
    first, half = features_of(found["first"]), width_of(found["first"]) or 0
    angles = [found["cos"], found["sin"]]
    if not (
        first is not None
        and (first.start, width_of(first.base)) == (0, 2 * half)
        and features_of(found["second"]) == Features(first.base, half, 2 * half)
        and all(width_of(each) == half for each in angles)
        and all(value_of(each).dtype == value_of(node).dtype for each in (first.base, *angles))
        and value_of(first.base).ndim == value_of(node).ndim
        and is_last_dim(found["dim"], node)
        and is_contiguous(node)
    ):
        return None
    if "kept" not in found:
        return first.base
    kept = features_of(found["kept"])
    fits = kept and (kept.start, kept.stop) == (2 * half, width_of(kept.base))
    is_rest = kept and features_of(first.base) == Features(kept.base, 0, 2 * half)
    return kept.base if kept and fits and is_rest else None


_LOOKUP = (
    *(aten.index_select.default, aten.split.Tensor, operator.getitem),
    *(aten.unsqueeze.default, aten._to_copy.default),
)


def _first_alike(lookup: Node) -> Node:
    @cache
    def first(node: Node) -> Node:
        if node.target not in _LOOKUP:
            return node
        arguments: Any = map_arg(node.args, first)
        call, users = (node.target, arguments, node.kwargs), arguments[0].users
        return min([node, *(u for u in users if (u.target, u.args, u.kwargs) == call)])

    return first(lookup)


def _once(op: Any, *arguments: Any, like: Node) -> Node:
    """One call for all layers, and ahead of them, so that nothing stands between their kernels."""
    sources = [*tensors_among(arguments)]
    known = next((u for u in sources[0].users if (u.target, u.args) == (op, arguments)), None)
    last = max([*sources, *inputs_of(like.graph)])
    return known or insert(last.next, op, *arguments, like=like)


def _doubled(angles: Node) -> Node:
    angles = _first_alike(angles)
    return _once(aten.cat.default, [angles, angles], -1, like=angles)


_positions, _query, _key = map(tensor, ("positions", "query", "key"))
_settings = Name("head_size"), tensor("table"), Name("is_neox")
_ROTARY = (
    Item(Call("vllm_ir::rotary_embedding", _positions, tensor("x"), _key, *_settings), 0)
    | Item(Call("vllm_ir::rotary_embedding", _positions, _query, tensor("x"), *_settings), 1)
    | Call("vllm_ir::rotary_embedding_query_only", _positions, tensor("x"), *_settings)
)


@rule(_ROTARY)
def rotary_embedding(node: Node, found: Bindings) -> Node | None:
    """From 0.35 on, one op looks the angles up and turns both the query and the key."""
    x, table, positions = value_of([found[name] for name in ("x", "table", "positions")])
    width, head = static_int(table.shape[-1]), static_int(found["head_size"])
    features = [static_int(size) or 0 for size in x.shape[1:]]
    fits = positions.ndim == 1 and table.dtype == x.dtype and is_contiguous(node)
    if not (fits and width and head and all(features)):
        return None
    once = partial(_once, like=node)
    angles = once(aten.index_select.default, found["table"], 0, found["positions"])
    angles = once(aten.unsqueeze.default, angles, 1)
    cos, sin = (once(aten.slice.Tensor, angles, 2, at, at + width // 2) for at in (0, width // 2))
    heads = insert(node, aten.view.default, found["x"], [-1, math.prod(features) // head, head])
    if found["is_neox"]:
        turned = insert(node, ops.rope, heads, _doubled(cos), _doubled(sin))
    else:
        turned = insert(node, ops.interleaved_rope, heads, cos, sin, width, False)
    return insert(node, aten.view.default, turned, [-1, *features])


SUMS: list[Rule] = [all_reduce, copy_after_collective, view_as_same_dtype]
KERNELS: list[Rule] = [norm, rope, rotary_embedding]
