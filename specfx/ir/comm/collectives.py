"""The ops that work across ranks. Every result is new and contiguous.

They are opaque to tracing, so padding never turns into a guard on the token count. A shard is
[ceil(tokens / ranks), *features]. `token_dims` leading dimensions count as tokens, and `tokens`
gives their sizes back.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.errors import ArgumentError, SpecfxError
from specfx.ir import ops
from specfx.ir.comm.expert_exchange import combine_tokens, dispatch_tokens, gather_together
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import padded, parts_of, rows_per_rank, transport_for
from specfx.ir.ops import Op, register


def _as_rows(x: Tensor, token_dims: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:token_dims]), *x.shape[token_dims:])


def _split_tokens(x: Tensor, token_dims: int, group: str) -> Tensor:
    ranks = Group(group)
    parts = parts_of(_as_rows(x, token_dims), ranks.size)
    return padded(parts[ranks.rank], len(parts[0]))


def _reduce_scatter(x: Tensor, token_dims: int, group: str) -> Tensor:
    ranks = Group(group)
    return transport_for(x, ranks).reduce_scatter(_as_rows(x, token_dims).contiguous(), ranks)


def counted(shard: Tensor, tokens: Sequence[int], ranks: Group) -> int:
    """The number of tokens, if this is a shard of so many."""
    if len(shard) != (rows := rows_per_rank(count := math.prod(tokens), ranks.size)):
        raise ArgumentError(
            f"a shard of {count} tokens over {ranks.size} ranks has {rows} rows, not {len(shard)}"
        )
    return count


def _gather_tokens(shard: Tensor, tokens: Sequence[int], group: str) -> Tensor:
    count = counted(shard, tokens, ranks := Group(group))
    whole = transport_for(shard, ranks).all_gather(shard.contiguous(), count, ranks)
    return whole.view(*tokens, *shard.shape[1:])


def _all_reduce(x: Tensor, group: str) -> Tensor:
    ranks = Group(group)
    rows = _as_rows(x, max(x.ndim - 1, 0)).contiguous()
    return transport_for(x, ranks).all_reduce(rows, ranks).view(x.shape)


def _gather_features(x: Tensor, width: int, group: str) -> Tensor:
    """Join the last dimension, which is dealt out as rows are."""
    size = Group(group).size
    own = F.pad(x, (0, rows_per_rank(width, size) - x.shape[-1]))
    parts = _gather_tokens(own[None], [size], group)
    return parts.movedim(0, -2).flatten(-2)[..., :width].contiguous()


def _linear_reduce_scatter(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    shard: Tensor = reduce_scatter(ops.linear(x, weight, bias), x.ndim - 1, group)
    return shard


def _gather_linear(
    shard: Tensor,
    tokens: Sequence[int],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    group: str,
) -> list[Tensor]:
    whole = gather_tokens(shard, tokens, group)
    return [ops.linear(whole, *operands) for operands in zip(weights, biases, strict=True)]


def _gather_gated_mlp(
    shard: Tensor,
    tokens: Sequence[int],
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: str,
    group: str,
) -> Tensor:
    whole = gather_tokens(shard, tokens, group)
    hidden: Tensor = ops.gated_mlp(whole, gate_weight, gate_bias, up_weight, up_bias, activation)
    return hidden


def _fake_shard(x: Tensor, token_dims: int, group: str) -> Tensor:
    rows = rows_per_rank(math.prod(x.shape[:token_dims]), Group(group).size)
    return x.new_empty((rows, *x.shape[token_dims:]))


def _fake_whole(shard: Tensor, tokens: Sequence[int], *_: Any) -> Tensor:
    return shard.new_empty((*tokens, *shard.shape[1:]))


def _untraced(function: Op) -> Op:
    """Where Dynamo gives up on a model's frame, it would go on to trace an op's own Python."""
    untraced: Op = torch.compiler.disable(function)
    return untraced


split_tokens = register(_split_tokens, _fake_shard)
reduce_scatter = register(_reduce_scatter, _fake_shard)
gather_tokens = register(_untraced(_gather_tokens), _fake_whole)
all_reduce = register(_untraced(_all_reduce), lambda x, _: x.new_empty(x.shape))
gather_features = register(
    _untraced(_gather_features), lambda x, width, _: x.new_empty((*x.shape[:-1], width))
)
# These only call other ops, so each is its own fake.
linear_reduce_scatter = register(_linear_reduce_scatter, _linear_reduce_scatter)
gather_linear = register(_gather_linear, _gather_linear)
gather_gated_mlp = register(_gather_gated_mlp, _gather_gated_mlp)


def _no_gradient(*_: Any) -> Any:
    raise SpecfxError("specfx's collectives are for inference, and have no gradients")


for _op in (split_tokens, reduce_scatter, gather_tokens, all_reduce, gather_features):
    torch.library.register_autograd(_op, _no_gradient)  # type: ignore[arg-type]

functional = torch.ops._c10d_functional
wait = functional.wait_tensor.default

# What each op sends. Any other op of torch's functional collectives goes by its own name.
KINDS: dict[Any, str] = {
    all_reduce: "all_reduce",
    functional.all_reduce.default: "all_reduce",
    reduce_scatter: "reduce_scatter",
    linear_reduce_scatter: "reduce_scatter",
    functional.reduce_scatter_tensor.default: "reduce_scatter",
    gather_tokens: "all_gather",
    gather_linear: "all_gather",
    gather_gated_mlp: "all_gather",
    gather_features: "all_gather",
    gather_together: "all_gather",
    functional.all_gather_into_tensor.default: "all_gather",
    dispatch_tokens: "all_to_all",
    combine_tokens: "all_to_all",
    functional.all_to_all_single.default: "all_to_all",
}


def kind_of(node: torch.fx.Node) -> str | None:
    """Which collective a node runs, if any."""
    op: Any = node.target
    if op not in KINDS and getattr(op, "namespace", None) == "_c10d_functional" and op is not wait:
        return str(op.__name__).partition(".")[0]
    return KINDS.get(op)


def group_of(node: torch.fx.Node) -> Group | None:
    """The group of a collective or a split."""
    if kind_of(node) is None and node.target is not split_tokens:
        return None
    name = [*node.args, *node.kwargs.values()][-1]
    return Group(name) if isinstance(name, str) else None


def is_sum(node: torch.fx.Node) -> bool:
    """Whether a node is an all-reduce that adds."""
    is_functional = node.target is functional.all_reduce.default
    return node.target is all_reduce or (is_functional and node.args[1] == "sum")
