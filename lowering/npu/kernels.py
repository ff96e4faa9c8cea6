"""For each op: the function that stands for it on an NPU, and its limits.

`emit` takes the `Rewrite`, the op's node, and its operands by name, as proxies.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.graph import value_of
from specfx.lowering.base import Kernel
from specfx.lowering.npu import across_ranks, attention, dense, experts, limits, sampling, vendor
from specfx.lowering.npu.rewrite import Rewrite

SAMPLERS: dict[Any, Callable[..., Any]] = {
    ops.filter_logits: sampling.filter_logits,
    ops.sample: sampling.sample,
}


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _rewrite, _node, **operands: function(*operands.values())


def _as_aten(op: Any) -> Kernel:
    """For an op that the vendor has only as ATen's, which on an NPU are its own kernels."""
    return Kernel(_plain(ops.DEFINITIONS[op].reference))


def _attention(rewrite: Rewrite, node: Node, query: Any, key: Any, value: Any, **rest: Any) -> Any:
    """The layers of a step share their places in the cache, and their mask."""
    shared, (caches, written, seen) = rewrite.writer.shared, ops.slots_of(rest)
    step = shared(attention.Step, *seen, rest.get("window", 0))
    slots, device = shared(operator.add, *written), value_of(query.node).device
    places = shared(attention.places_in_cache, slots, key.shape[1], device)
    return attention.attend(query, (key, value), caches, places, step, rest["scale"])


def _experts(rewrite: Rewrite, node: Node, first_expert: int, **rest: Any) -> Any:
    return experts.moe_experts(first=None if node in rewrite.hold_all else first_expert, **rest)


def _sampler(_: Rewrite, node: Node, **operands: Any) -> Any:
    return SAMPLERS[node.target](**operands, top_ks=[limits.fixed_top_k(node)])


def _fused(function: Callable[..., Any]) -> Kernel:
    def emit(rewrite: Rewrite, _: Node, group: str, **operands: Any) -> Any:
        return function(**operands, ranks=rewrite.ranks(group, vendor.communicator))

    return Kernel(emit)


KERNELS: dict[Any, Kernel] = {
    ops.linear: _as_aten(ops.linear),
    ops.head_linear: _as_aten(ops.head_linear),
    ops.gated_mlp: Kernel(_plain(dense.gated_mlp), limits.swiglu),
    ops.rms_norm: Kernel(_plain(dense.rms_norm), limits.rms_norm),
    ops.add_rms_norm: Kernel(_plain(dense.add_rms_norm), limits.rms_norm),
    ops.layer_norm: _as_aten(ops.layer_norm),
    ops.add_layer_norm: Kernel(_plain(dense.add_layer_norm)),
    ops.rope: Kernel(_plain(dense.rope), limits.rope),
    ops.interleaved_rope: Kernel(_plain(dense.rope), limits.rope),
    ops.activation: Kernel(_plain(dense.activation)),
    ops.scale: _as_aten(ops.scale),
    ops.soft_cap: _as_aten(ops.soft_cap),
    ops.embedding: _as_aten(ops.embedding),
    ops.widen_rows: Kernel(lambda *_, **__: None, limits.quantised),  # its reader's kernel takes it
    ops.cached_attention: Kernel(_attention, limits.attention),
    ops.block_attention: Kernel(_attention, limits.attention),
    ops.moe_route: Kernel(_plain(experts.moe_route), limits.route),
    ops.moe_experts: Kernel(_experts, limits.experts),
    ops.filter_logits: Kernel(_sampler, limits.sampler),
    ops.sample: Kernel(_sampler, limits.sampler),
    collectives.linear_reduce_scatter: _fused(across_ranks.linear_reduce_scatter),
    collectives.gather_linear: _fused(across_ranks.gather_linear),
    collectives.gather_gated_mlp: _fused(across_ranks.gather_gated_mlp),
}
